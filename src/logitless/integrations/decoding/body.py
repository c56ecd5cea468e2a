"""A `Body` that runs any transformers model's own modules over our cache."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from logitless.decode.body import Body, Passed
from logitless.decode.graphs import RECORDING, CaptureError, Recorder, Replay
from logitless.decode.sizes import bucket
from logitless.integrations.adapters import head_layers
from logitless.integrations.decoding import layout as shapes
from logitless.integrations.decoding.attention import GROUPED
from logitless.integrations.decoding.cache import SlotCache, slot_masks
from logitless.integrations.decoding.layout import Layout
from logitless.integrations.decoding.shortcuts import shorten
from logitless.integrations.decoding.twin import twin_of
from logitless.kernels.support import on_device

# cuDNN builds a plan for every new shape, which takes longer than a prompt does.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HOST_BOUND_TOKENS = 4096  # a prefill of up to this many is bound by its launches


class _ReachedHead(Exception):
    """Carries the hidden states out of the model's forward pass."""


def _leave_at_head(dtype: torch.dtype, hidden: Tensor) -> None:
    raise _ReachedHead(hidden.to(dtype))  # which differs only under autocast


def _groups_on_device(weight: Tensor) -> bool:
    """Elsewhere PyTorch's grouped product reads the groups' sizes on the host."""
    major = torch.cuda.get_device_capability(weight.device)[0]
    return weight.dtype is torch.bfloat16 and major in (9, 10) and torch.version.hip is None


class ModuleBody:
    """See `Body`. It has no cache until it is `sized`."""

    capacity: int
    keys: list[Tensor]
    values: list[Tensor]
    _prompts: dict[int, Tensor]  # by width, what its graph reads
    _prefills: dict[int, Replay[Passed]]

    def __init__(self, model: Any, layout: Layout, *, taps: Sequence[int] = (), graph: bool = False) -> None:
        twins = twin_of(model)
        self._twin = twins[model]
        shorten(twins.values())
        head = twins[head_layers(model)[-1]]
        vars(head)["forward"] = partial(_leave_at_head, head.weight.dtype)
        self._layout, on_gpu = layout, layout.keys[0].is_cuda
        for rotary in shapes.changing_rotaries(self._twin):  # callers stay within `fixed_rotary_span`
            rotary.rope_type, rotary.inv_freq = "default", rotary.original_inv_freq
        self._taps, self._tapped = taps, dict[int, Tensor]()
        for layer in taps:
            twins[shapes.decoder_layers(model)[layer]].register_forward_hook(
                partial(_tap, self._tapped, layer)
            )
        self._cache_argument = shapes.cache_argument(model)
        self._windows = shapes.windows_of(model)
        self._positions = shapes.learned_positions(model) or 2**62

        self._config = config = self._twin.config.get_text_config(decoder=True)
        attention, experts = config._attn_implementation, config._experts_implementation
        if attention == "sdpa" and model._supports_attention_backend:
            attention = GROUPED
        grouping_waits = experts == "grouped_mm" and on_gpu and not _groups_on_device(head.weight)
        self._for_prompts = attention, experts
        self._for_steps = (
            attention if attention in (GROUPED, "sdpa") else "eager",  # no other takes our masks
            "batched_mm" if grouping_waits else experts,  # which copies each chosen expert
        )
        self._graph = graph and attention == GROUPED and on_gpu
        self._recorder = Recorder()

    def sized(self, batch: int, capacity: int, smaller: Body | None = None) -> "ModuleBody":
        """A body on the same modules. `smaller` hands over its cache a layer at a time, to spare memory."""
        body = copy.copy(self)
        body.capacity, body._prompts, body._prefills = capacity, {}, {}
        if smaller is None:
            body.keys, body.values = (
                [x.new_empty(batch, x.shape[1], capacity, x.shape[3]) for x in examples]
                for examples in (self._layout.keys, self._layout.values)
            )
        else:
            body.keys, body.values = smaller.keys, smaller.values
            for tensors in (body.keys, body.values):
                for layer in range(len(tensors)):
                    tensors[layer] = F.pad(tensors[layer], (0, 0, 0, capacity - tensors[layer].shape[2]))
        return body

    def prefill(self, tokens: Tensor, lengths: Tensor) -> Passed:
        batch, rows = tokens.shape
        torch._foreach_zero_(self.keys + self.values)  # a mask does not hide an earlier text's NaN
        if not tokens.is_cuda or batch * rows > _HOST_BOUND_TOKENS:
            return self._prefill(tokens)
        width = max(rows, min(bucket(rows, 32), self._positions, self.capacity))
        passed = self._short_prefill(F.pad(tokens, (0, width - rows)))
        return Passed(*(x if x is None else x[:, :rows].clone() for x in passed))  # type: ignore[arg-type]

    def extend(self, tokens: Tensor, lengths: Tensor) -> Passed:
        positions = lengths[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        span = int(positions.max()) + 1 if tokens.is_cpu else self.capacity
        masks = slot_masks(self._windows, positions, span, self.keys[0].dtype)
        cache = SlotCache(self.keys, self.values, positions, span)
        if tokens.shape[1] > 1:  # the last drafts of a block may lie past the model's positions
            positions = positions.clamp(max=self._positions - 1)
        return self._pass(tokens, positions, cache, masks, self._for_steps)

    def _short_prefill(self, tokens: Tensor) -> Passed:
        """Recorded when its width comes up a second time."""
        width = tokens.shape[1]
        read = self._prompts.setdefault(width, tokens)
        if read is tokens or not self._graph:
            return self._prefill(tokens)
        if width not in self._prefills:
            try:
                self._prefills[width] = self._recorder.record(partial(self._prefill, read))
            except CaptureError:
                self._graph = False
                return self._prefill(tokens)
        read.copy_(tokens)
        return self._prefills[width]()

    def _prefill(self, tokens: Tensor) -> Passed:
        """Padding comes last, so the model's own causal masks hide it."""
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self._pass(tokens, positions, SlotCache(self.keys, self.values), None, self._for_prompts)

    def _pass(
        self, tokens: Tensor, positions: Tensor, cache: SlotCache, masks: Any, kernels: tuple[str, str]
    ) -> Passed:
        self._config._attn_implementation_internal, self._config._experts_implementation_internal = kernels
        inputs = {"attention_mask": masks, "position_ids": positions, self._cache_argument: cache}
        with shapes.autocasting(tokens.device, self._layout.autocast), ExitStack() as settings:
            if tokens.is_cuda:
                settings.enter_context(on_device(tokens.device))
                settings.enter_context(RECORDING)  # the choice of backends belongs to the process
                settings.enter_context(sdpa_kernel(_BACKENDS))
            try:
                self._twin.forward(input_ids=tokens, use_cache=True, **inputs)
            except _ReachedHead as reached:
                taps = [self._tapped[layer] for layer in self._taps]
                return Passed(reached.args[0], torch.cat(taps, -1) if taps else None)
            finally:
                self._tapped.clear()
        raise RuntimeError("the model's forward pass does not call its head")


def _tap(tapped: dict[int, Tensor], layer: int, module: Any, inputs: Any, output: Any) -> None:
    tapped[layer] = output[0] if isinstance(output, tuple) else output
