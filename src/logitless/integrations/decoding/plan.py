"""A model that has passed its trial, and the engines made for it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitless.decode.body import Body
from logitless.decode.engine import BodyMaker, Engine
from logitless.decode.graphs import decoding_mode
from logitless.integrations.adapters import head_layers
from logitless.integrations.decoding.body import ModuleBody
from logitless.integrations.decoding.layout import fixed_rotary_span, learned_positions
from logitless.integrations.decoding.obstacles import model_obstacle
from logitless.integrations.decoding.trial import Unservable, learn_layout
from logitless.integrations.fused_body import Fusion
from logitless.sampling import PackedHead


class Plan:
    """Valid while the model's `Fingerprint` holds. Make engines in `decoding_mode`. Raises `Unservable`.

    Attributes:
        notes: Each faster part that the last engine went without, with the reason.
    """

    def __init__(self, model: Any, autocast: torch.dtype | None = None) -> None:
        if obstacle := model_obstacle(model):
            raise Unservable(obstacle)
        self.model, self.device = model, model.device
        with decoding_mode(self.device):
            self.layout = learn_layout(model, autocast)
        self.vocab = self.layout.tail.width
        self.rotary_span, self.positions = fixed_rotary_span(model), learned_positions(model)
        self.notes: dict[str, str | None] = {}

    def engine(self, *, graph: bool = True, bits: int | None = None) -> Engine:
        make_body, make_head = self.body_maker(graph=graph), partial(self.head, bits=bits)
        return Engine(make_body, make_head, vocab=self.vocab, device=self.device, graph=graph)

    def body_maker(self, *, graph: bool, taps: Sequence[int] = ()) -> BodyMaker:
        """For one engine, as its bodies share what is slow to make, and so must take turns."""
        modules, fusion = (
            ModuleBody(self.model, self.layout, taps=taps, graph=graph),
            Fusion(self.model, taps),
        )

        def make(batch: int, capacity: int, smaller: Body | None) -> Body:
            body = modules.sized(batch, capacity, smaller)
            if self.layout.autocast is not None:
                self.notes["fused layers"] = "autocast casts the weights"
                return body
            fused, self.notes["fused layers"] = fusion.accelerated(body)
            return fused

        return make

    def head(self, like: Tensor, rows: int, *, bits: int | None = None) -> PackedHead:
        """Without a packed copy, if there is no memory to spare for one."""
        layer, tail = head_layers(self.model)[-1], self.layout.tail
        weight = layer.weight.detach()[: tail.width]
        bias: Tensor | None = None if layer.bias is None else layer.bias.detach()[: tail.width]
        extra = PackedHead.extra_bytes(weight, rows=rows) if bits is None else 0
        short = extra > 0 and 2 * extra > free_bytes(self.device)
        self.notes["packed head"] = "there is too little free memory" if short else None
        bits = 16 if short else bits
        return PackedHead(
            weight,
            bits=bits,
            bias=bias,
            logit_scale=tail.logit_scale,
            softcap=tail.softcap,
            like=like,
            rows=rows,
        )


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
