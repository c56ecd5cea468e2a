"""A round of speculative decoding, beside a plain step and the `dflash` package's round."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor

from logitless.bench.timing import median_ms, synchronize
from logitless.decode.graphs import capture, decoding_mode
from logitless.dflash import Drafter, DrafterConfig, speculation
from logitless.dflash.storage import packed
from logitless.dflash.training import spread_taps
from logitless.integrations import patch
from logitless.integrations.model_patch import patch_of
from logitless.integrations.taps import target_of

_DRAFTER_LAYERS, _MASK_TOKEN = 5, 151669
_SHARPNESS = 4  # on the queries, so that a block's rows draft different tokens


@torch.no_grad()
def drafter_like(model: Any, block_size: int) -> Drafter:
    """Random, with the model's own layer shape, as the published ones have. Shrinks the mask's embedding."""
    target, depth = model.config, model.config.num_hidden_layers
    layers = min(_DRAFTER_LAYERS, depth - 1)
    shared = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    config = DrafterConfig(
        **{name: getattr(target, name) for name in shared},
        num_hidden_layers=layers,
        num_target_layers=depth,
        target_layer_ids=spread_taps(depth, layers),
        mask_token_id=min(_MASK_TOKEN, target.vocab_size - 1),
        rope_theta=1e6,
        block_size=block_size,
    )
    with model.device, torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        drafter = Drafter(config).beside(target_of(model))
        model.get_input_embeddings().weight[config.mask_token_id].normal_(std=0.02)
    for layer in drafter.layers:
        layer.self_attn.q_norm.weight.fill_(_SHARPNESS)
    return drafter


class Ours:
    """`generate` of a patched copy of the model, which shares its weights."""

    def __init__(self, model: Any, drafter: Drafter | None, bits: int = 16) -> None:
        self.model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        if drafter is not None and bits < 16:
            drafter = packed(drafter, target_of(model), bits)
        self.report = patch(self.model, drafter=drafter)

    def __call__(self, ids: Tensor, count: int, spare: int, options: Mapping[str, Any]) -> float:
        """Times `count` rounds or steps. `spare` tokens follow, as rounds differ near the length limit."""
        stamps, report = _Stamps(), self.report
        # A random drafter would soon be dropped. What a round launches does not depend on what it accepts.
        with mock.patch.object(speculation, "round_cost", return_value=1.0):
            self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=1 + count + spare,
                streamer=stamps,
                **options,
            )
        if refusals := report.stock_generations + report.undrafted_generations:
            raise ValueError(f"no round can be timed, because {next(iter(refusals))}")
        return stamps.median_gap_ms(count)

    def stages(self, seconds: float) -> tuple[dict[str, float], float]:
        """Milliseconds for each stage of the last call's round alone, and a block's distinct tokens."""
        kept = cast(Any, patch_of(self.model)).kept
        engine = kept.borrow(kept.plan)
        lengths, _, anchors = engine.state
        with decoding_mode(engine.device):
            rows = engine.context.block(anchors, lengths)
            read = engine.draft(rows)[0]
            passed = engine.body.extend(read, lengths)
            stages = {
                "drafter's layers": partial(engine.context.block, anchors, lengths),
                "drafter's head": partial(engine.draft, rows),
                "target's layers": partial(engine.body.extend, read, lengths),
                "context": partial(engine.context.add, passed.taps, lengths),
                "target's head": partial(engine.verify, read, passed.hidden),
            }
            runs: dict[str, Callable[[], object]] = {
                name: capture(stage, None) if engine.graph else stage for name, stage in stages.items()
            }
            times = median_ms(runs, engine.device, seconds)
        kept.keep(kept.plan, engine)
        return times, statistics.mean(len(set(block)) for block in read.tolist())


class Peer:
    """The `dflash` package's own loop, for one prompt, over the same weights."""

    def __init__(self, model: Any, drafter: Drafter) -> None:
        from dflash.model import DFlashDraftModel  # type: ignore[import-untyped]
        from transformers import Qwen3Config

        with model.device:
            theirs = DFlashDraftModel._from_config(
                Qwen3Config(**drafter.config.published()), dtype=model.dtype
            )
        theirs.load_state_dict({k: v.to(model.dtype) for k, v in drafter.state_dict().items()}, assign=True)
        self._drafter, self._model = theirs.eval(), model

    def __call__(self, ids: Tensor, count: int, spare: int, options: Mapping[str, Any]) -> float:
        from dflash.model import dflash_generate

        def stamp(*_: object) -> None:
            synchronize(ids.device)  # as the loop itself is about to
            stamps.put()

        stamps = _Stamps()
        tokens = 1 + count + spare
        filters = {name: value for name, value in options.items() if name != "do_sample"}
        with self._model.register_forward_hook(stamp):
            stamp()
            dflash_generate(
                self._drafter, self._model, ids, tokens, None, float(options["do_sample"]), **filters
            )
        return stamps.median_gap_ms(count)


class _Stamps:
    """A streamer that notes when it is called."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, *_: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def median_gap_ms(self, count: int) -> float:
        """Of `count` rounds or steps after the first token."""
        return 1e3 * statistics.median(
            after - before for before, after in pairwise(self.times[1 : count + 2])
        )
