"""The loop that reads steps late, on scripted steps that emit several tokens a sequence."""

import random
from unittest import mock

import pytest
import torch
from machine import DEVICE

from logitless.decode import graphs
from logitless.decode.engine import FAILED, RUNNING, STOPPED
from logitless.decode.loop import columns
from logitless.decode.sizes import bucket


class Script:
    """Emits each sequence's text in random pieces, overwriting one state as a graph does."""

    def __init__(self, texts, most, chance, ending=STOPPED):
        self.texts, self.most, self.chance, self.ending = texts, most, chance, ending
        self.emitted, self.steps = [0] * len(texts), 0
        self.state = torch.zeros(2 + most, len(texts), dtype=torch.int64, device=DEVICE)

    def advance(self):
        self.steps += 1
        for row, text in enumerate(self.texts):
            piece = text[self.emitted[row] :][: self.chance.randint(1, self.most)]
            self.emitted[row] += len(piece)
            status = self.ending if self.emitted[row] == len(text) else RUNNING
            padded = piece + [-1] * (self.most - len(piece))
            self.state[:, row] = torch.tensor([row + self.emitted[row], status, *padded])
        return self.state


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_gets_its_own_tokens_up_to_its_end_or_the_budget(seed):
    chance = random.Random(seed)
    texts = [chance.sample(range(100), chance.randint(1, 20)) for _ in range(chance.randint(1, 4))]
    budget, ahead = chance.randint(1, 25), chance.randint(1, 3)
    script = Script(texts, chance.choice([1, 4]), chance)
    taken = list(columns(script.advance, list(range(len(texts))), budget, ahead))
    count = min(budget, max(map(len, texts)))
    assert taken == [[text[i] if i < len(text) else None for text in texts] for i in range(count)]
    assert script.steps <= min(budget, count + ahead - 1)


def test_a_failed_sequence_raises_before_its_token_is_given():
    script = Script([[5, 6, 7, 8], [1, 2]], 1, random.Random(0), ending=FAILED)
    taken = columns(script.advance, [0, 1], 9)
    assert next(taken) == [5, 1]
    with pytest.raises(RuntimeError, match="sequence 1"):
        next(taken)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_a_capture_without_memory_is_tried_again_and_then_given_up(error):
    short = error("CUDA error: out of memory")
    with mock.patch.object(graphs, "_capture", side_effect=[short, "replay", short, short]):
        assert graphs.capture(print, None) == "replay"
        with pytest.raises(graphs.CaptureError, match="too little free memory"):
            graphs.capture(print, None)


def test_few_buckets_cover_every_length_with_little_waste():
    sizes = {size: bucket(size, 32) for size in range(1, 32769)}
    assert all(size <= rounded <= max(size + 31, size * 1.25) for size, rounded in sizes.items())
    assert len(set(sizes.values())) == 36


def test_the_pools_of_dropped_graphs_are_given_back_now_and_then():
    with mock.patch.object(graphs, "_capture"), mock.patch.object(torch.cuda, "empty_cache") as sweep:
        for _ in range(32):
            graphs.capture(print, graphs.capture(print, None))
    assert sweep.call_count == 2
