"""What each of three CPU ranks does for `test_sharded.py`. Run with a folder, it leaves verdicts there."""

import datetime
import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from judging import assert_faithful, outcome
from problems import DIM, TOKENS, VOCAB, adapted, batched, biased, class_weighted, ignoring, masked, peaked
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import logitless
from logitless.loss import reference
from logitless.loss.record import record_engines

RANKS = 3
UNEVEN = (300, 1, VOCAB - 301)
BY_ENTRY = ("weight", "bias", "up", "class_weight")


def own_rows(problem, sizes, group=None):
    rank = dist.get_rank(group)
    mine = {name: problem[name].split(sizes)[rank] for name in BY_ENTRY if name in problem}
    return problem | mine | {"group": group or dist.group.WORLD}


def from_every_rank(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def check(problem, op="cross_entropy", sizes=UNEVEN, group=None, **backward):
    """The ranks agree to the bit, and together they give what one process would."""
    mine = outcome(getattr(logitless, f"linear_{op}"), own_rows(problem, sizes, group), **backward)
    everyone = from_every_rank(mine, group)
    for name in mine.keys() - BY_ENTRY:
        assert all(torch.equal(theirs[name], mine[name]) for theirs in everyone), name
    whole = mine | {name: torch.cat([theirs[name] for theirs in everyone]) for name in mine.keys() & BY_ENTRY}
    assert_faithful(whole, problem, mathematics=getattr(reference, op), **backward)
    return whole


def cross_entropy_over_uneven_shards():
    for reduction in ("mean", "sum", "none"):
        check(ignoring(peaked()) | {"reduction": reduction})


def float32_equals_one_process():
    problem = ignoring(peaked(dtype=torch.float32))
    mine = outcome(logitless.linear_cross_entropy, own_rows(problem, UNEVEN))
    alone = outcome(logitless.linear_cross_entropy, problem)
    alone["weight"] = alone["weight"].split(UNEVEN)[dist.get_rank()]
    torch.testing.assert_close(mine, alone, rtol=1e-5, atol=1e-7)


def cross_entropy_with_all_options():
    problem = adapted(batched(class_weighted(biased(ignoring(peaked()))), 3))
    check(problem | {"logit_scale": 0.8, "softcap": 12.0, "shift": 1, "label_smoothing": 0.1, "z_loss": 0.01})


def log_probs_with_all_options():
    problem = adapted(batched(biased(ignoring(peaked())), 3)) | {"logit_scale": 0.8, "softcap": 12.0}
    check(problem | {"shift": 1, "temperature": 0.7, "entropy": True}, "log_probs")


def a_tie_across_ranks_goes_to_the_lowest_id():
    problem = peaked()
    problem["weight"][550:] = problem["weight"][:550]
    result = logitless.linear_log_probs(**own_rows(problem, (550, 275, 275)))
    assert (result.argmax < 550).all()


def masked_entries():
    check(masked(peaked()) | {"entropy": True}, "log_probs", sizes=(300, 300, 500))


def a_rank_whose_entries_are_all_masked():
    check(masked(peaked()) | {"entropy": True}, "log_probs", sizes=(256, 256, VOCAB - 512))


def a_frozen_head():
    check(peaked(), frozen=["weight"])


def every_label_ignored():
    for op in ("cross_entropy", "log_probs"):
        assert not check(ignoring(peaked(), slice(None)), op)["weight"].any()


def every_label_on_one_rank():
    problem = peaked()
    check(problem | {"labels": problem["labels"] % UNEVEN[0]})


def a_group_of_some_ranks():
    group = dist.new_group([1, 2])
    if dist.get_rank():
        check(peaked(), sizes=(700, VOCAB - 700), group=group)


def the_triton_kernels():
    import interpreter

    with interpreter.serving_cpu(), record_engines() as engines:
        check(ignoring(peaked(60)) | {"entropy": True}, "log_probs")
    assert engines == ["dense"]


def an_unknown_label_is_an_error_on_every_rank():
    problem = peaked()
    problem["labels"][3] = VOCAB
    with pytest.raises(ValueError, match=f"outside the vocabulary of {VOCAB}"):
        logitless.linear_cross_entropy(**own_rows(problem, UNEVEN))


def an_empty_shard_is_an_error_on_every_rank():
    with pytest.raises(ValueError, match="at least one row"):
        logitless.linear_cross_entropy(**own_rows(peaked(), (600, 0, VOCAB - 600)))


def _distributed(tensor, placement):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    return distribute_tensor(tensor, init_device_mesh("cpu", (RANKS,)), [placement])


def a_dtensor_weight():
    from torch.distributed.tensor import Shard

    problem = biased(ignoring(peaked()))  # three does not divide its vocabulary
    spread = {name: _distributed(problem[name], Shard(0)) for name in ("weight", "bias")}
    for op in ("cross_entropy", "log_probs"):
        ours = outcome(getattr(logitless, f"linear_{op}"), problem | spread)
        whole = ours | {name: ours[name].full_tensor() for name in spread}
        assert ours["weight"].placements == (Shard(0),)
        assert_faithful(whole, problem, mathematics=getattr(reference, op))


def other_dtensors_are_refused_by_name():
    from torch.distributed.tensor import Shard

    problem = peaked()
    for name, placement in (("weight", Shard(1)), ("hidden", Shard(0))):
        with pytest.raises(TypeError, match="DTensor"):
            logitless.linear_cross_entropy(**problem | {name: _distributed(problem[name], placement)})


class Traffic(TorchDispatchMode):
    """The number of elements in the largest tensor of each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if "c10d" in op.namespace:
            self.sizes.append(max(x.numel() for x in tree_leaves(arguments) if torch.is_tensor(x)))
        return op(*arguments, **(keywords or {}))


def only_statistics_and_the_hidden_gradient_cross_ranks():
    problem = class_weighted(biased(peaked(vocab=9000))) | {"label_smoothing": 0.1}
    with Traffic() as traffic:
        outcome(logitless.linear_cross_entropy, own_rows(problem, 3000))
    *statistics, hidden_gradient = sorted(traffic.sizes)
    assert hidden_gradient == TOKENS * DIM and sum(statistics) <= 10 * TOKENS


CASES = [
    cross_entropy_over_uneven_shards,
    float32_equals_one_process,
    cross_entropy_with_all_options,
    log_probs_with_all_options,
    a_tie_across_ranks_goes_to_the_lowest_id,
    masked_entries,
    a_rank_whose_entries_are_all_masked,
    a_frozen_head,
    every_label_ignored,
    every_label_on_one_rank,
    a_group_of_some_ranks,
    the_triton_kernels,
    an_unknown_label_is_an_error_on_every_rank,
    an_empty_shard_is_an_error_on_every_rank,
    a_dtensor_weight,
    other_dtensors_are_refused_by_name,
    only_statistics_and_the_hidden_gradient_cross_ranks,
]


def run_rank(folder, rank):
    # The timeout turns a hang into a failure.
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, RANKS, rank)
    failures = {}
    for case in CASES:
        try:
            case()
            failures[case.__name__] = ""
        except (Exception, pytest.fail.Exception):
            failures[case.__name__] = traceback.format_exc()
        dist.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(
        partial(run_rank, Path(sys.argv[1])), nprocs=RANKS, start_method="fork"
    )
