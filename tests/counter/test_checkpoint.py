"""Saving, resuming, and refusing what is unsound."""

from pathlib import Path

import pytest
import torch
from counter.models import Net, optimizer_for, snapshot, train
from judging import assert_same_bits
from torch import nn

from logitless import counter
from logitless.counter import checkpoint
from logitless.files import read_header, write_tensors

FIXTURE = Path(__file__).parents[1] / "fixtures" / "counter.safetensors"


def run(seed=0):
    optimizer = optimizer_for(model := Net(seed))
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)


def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    model, optimizer, scheduler = run()
    train(model, optimizer, range(3), scheduler)
    counter.save(tmp_path / "run", model, optimizer, {"scheduler": scheduler.state_dict()})
    train(model, optimizer, range(3, 6), scheduler)

    resumed, optimizer, scheduler = run(seed=1)
    scheduler.load_state_dict(counter.load(tmp_path / "run", resumed, optimizer)["scheduler"])
    assert_same_bits(snapshot(train(resumed, optimizer, range(3, 6), scheduler)), snapshot(model))


def test_extra_comes_back_as_it_was(tmp_path):
    model, optimizer, _ = run()
    extra = {"scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(), "$tensor": "é"}
    with pytest.raises(TypeError, match=r"extra\['odd'\]\[0\] is a set"):
        counter.save(tmp_path / "run", model, extra={"odd": [set()]})
    assert not list(tmp_path.iterdir())
    counter.save(tmp_path / "run", model, extra=extra | {"draws": torch.get_rng_state()})
    found = counter.load(tmp_path / "run", model)
    assert torch.equal(found.pop("draws"), torch.get_rng_state()) and found == extra


def test_tied_weights_are_stored_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(9, 4), counter.CounterLinear(4, 4), nn.Linear(4, 9, bias=False))
        model[2].weight = model[0].weight
        return model.append(model[1])

    counter.save(tmp_path / "tied", first := tied())
    counter.load(tmp_path / "tied", second := tied())
    assert_same_bits(snapshot(first), snapshot(second))
    assert checkpoint.describe(read_header(tmp_path / "tied"))["dense weights"] == 40


def test_the_first_version_of_the_format():
    optimizer = counter.CounterOptimizer(layer := counter.CounterLinear(5, 2))
    assert counter.load(FIXTURE, layer, optimizer) == {"step": 1}
    assert layer.weight.tolist() == [[0, 0.25, -0.25, 0, 0.25], [-0.5, 0.5, 0, 0, 0.5]]
    assert optimizer.param_groups[0]["lr"] == 0.125 and optimizer.state[layer.bias]["step"] == 1
    header = read_header(FIXTURE)
    assert checkpoint.holds_counters(header)
    assert checkpoint.describe(header).items() >= {"counter weights": 10, "ticks": "11"}.items()


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("codes", 0, 63, "holds code 63"),
        ("codes", -1, 0, "padding"),
        ("scale", 0, 0, "scale"),
        ("moment", 0, torch.nan, "moment"),
        ("layout", 0, 2, "version 1"),
        ("layout", 1, 12, "12 ticks do not fit"),
        ("layout", 2, 40, "codes is"),
    ],
)
def test_an_unsound_state_is_refused_and_nothing_changes(tmp_path, name, place, value, message):
    counter.save(path := tmp_path / "run", Net(seed=1))
    tensors = read_header(path).tensors()
    tensors[f"model.experts.down.{name}"].view(-1)[place] = value
    write_tensors(path, tensors, checkpoint.FORMAT)
    before = snapshot(model := Net())
    for refuser in (lambda: counter.load(path, model), lambda: checkpoint.describe(read_header(path))):
        with pytest.raises(ValueError, match=f"experts.down: .*{message}"):
            refuser()
    assert_same_bits(snapshot(model), before)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict({key.removeprefix("model."): x for key, x in tensors.items()})


def test_a_checkpoint_of_something_else_is_refused(tmp_path):
    model, optimizer, _ = run()
    counter.save(bare := tmp_path / "bare", Net(seed=1))
    counter.save(whole := tmp_path / "whole", Net(seed=1), optimizer)
    (cut := tmp_path / "cut").write_bytes(whole.read_bytes()[:-9])
    for arguments, message in [
        ((bare, Net(ticks=8)), "with 11 ticks"),
        ((bare, model.experts), "lacks tensors"),
        ((bare, model, optimizer), "without an optimizer"),
        ((whole, model, counter.CounterOptimizer(model.experts)), "other groups"),
        ((cut, model), "truncated"),
    ]:
        with pytest.raises(ValueError, match=message):
            counter.load(*arguments)
    assert_same_bits(snapshot(model), snapshot(Net()))
