"""One of two ranks, which start from different weights and use different experts."""

import pytest
import torch
from counter.models import DIM, Net, optimizer_for, snapshot
from judging import assert_same_bits
from problems import normal
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from logitless.counter.selftest import compare_codes


def loss_of(model, rank, part):
    return model(normal(8, DIM, seed=2 * part + rank), torch.tensor([[0, 1 + rank]] * 8)).square().mean()


def main():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}):
        model, alone = Net(seed=rank), Net(seed=0)
        wrapped, optimizer, single = (
            DistributedDataParallel(model, **options),
            *map(optimizer_for, (model, alone)),
        )
        for step in range(3):
            with wrapped.no_sync():
                loss_of(wrapped, rank, 0).backward()
            loss_of(wrapped, rank, 1).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                (sum(loss_of(alone, r, part) for r in (0, 1) for part in (0, 1)) / 2).backward()
                single.step()
                assert compare_codes(model.experts.up.state, alone.experts.up.state).passed
                torch.testing.assert_close(
                    model.experts.up.moment, alone.experts.up.moment, rtol=1e-4, atol=0
                )
            for name, tensor in snapshot(model).items():
                distributed.all_gather(both := [torch.empty_like(tensor) for _ in range(2)], tensor)
                assert_same_bits(*({name: x} for x in both))
        assert model.experts.up.steps.amax(1).tolist() == [3, 3, 3, 0]

    step_without_broadcasts(rank, seed=0)
    with pytest.raises(RuntimeError, match="the ranks hold different counter weights"):
        step_without_broadcasts(rank, seed=rank)
    with pytest.raises(RuntimeError, match="several processes"):
        optimizer_for(Net(), in_backward=True)
    with pytest.raises(RuntimeError, match="FSDP"):
        loss_of(fully_shard(Net()), rank, 0)
    print("agreed")
    distributed.destroy_process_group()


def step_without_broadcasts(rank, seed):
    optimizer = optimizer_for(model := Net(seed))
    wrapped = DistributedDataParallel(model, broadcast_buffers=False)
    loss_of(wrapped, rank, 0).backward()
    optimizer.step()


if __name__ == "__main__":
    main()
