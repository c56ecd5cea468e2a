"""`PackedHead`: the full head's tokens, from a low-bit copy of it."""

import torch
from torch import Tensor

from logitless.head import check_tensor, checked_head
from logitless.kernels.support import on_device
from logitless.sampling import layout
from logitless.sampling.bits import cheapest_bits, default_bits
from logitless.sampling.operations import draw_from_hidden, exact_logits
from logitless.sampling.options import Real, Sampled, Whole, checked_options
from logitless.sampling.penalties import checked_penalties
from logitless.sampling.selftest import packing_obstacle


class PackedHead:
    """A `[vocab, dim]` head with a 6- or 8-bit copy that screens the vocabulary.

    A rigorous bound picks the entries to rescore from `weight`, so a token is always the one that `sample`
    gives from this head's float32 `logits`. The head keeps `weight` and `bias` by reference.

    Args:
        bits: 6, 8, or 16 for no copy. None takes what reads least for `like`, which costs one host sync.
            Without `like` it takes 6, or 8 for more than 32 `rows`. It makes no copy of a small head, or when
            the memory is not free. Nor is there one where Triton does not serve, as on a CPU or in float32.
        like: Typical hidden states, `[..., dim]`. They tighten the bound, and never change a token.
        rows: How many rows a call will usually have.

    Attributes:
        bits: The width of the copy that was made.
    """

    def __init__(
        self,
        weight: Tensor,
        *,
        bits: int | None = None,
        bias: Tensor | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        like: Tensor | None = None,
        rows: int = 1,
    ) -> None:
        check_tensor("weight", weight)
        head = checked_head(weight, weight, bias, logit_scale, softcap)[1]
        self.head = head._replace(weight=head.weight.detach(), bias=None if bias is None else bias.detach())
        if rows < 1:
            raise ValueError(f"rows must be at least 1, not {rows}")
        self.bits, self.codes = default_bits(self.head.weight, bits, rows), None
        if bits is None and self.bits < 16 and like is not None and like.numel():
            self.bits = cheapest_bits(self.head, self.rows_of(like.to(head.weight.dtype), "like"), rows)
        if self.bits < 16 and packing_obstacle(self.head.weight, self.bits) is None:
            try:
                self.codes = layout.allocate(self.head.weight, self.bits)
            except torch.OutOfMemoryError:
                if bits is not None:
                    raise
        self.bits = 16 if self.codes is None else self.bits
        for tensor in (*self.head[:2], *(self.codes or ())):
            if isinstance(tensor, Tensor):  # or compiled graphs would copy it on every call
                tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
        self._frugal = bits is None
        self._packed_version: int | None = None
        self._reframe(like)
        self.repack()

    @staticmethod
    def extra_bytes(weight: Tensor, bits: int | None = None, rows: int = 1) -> int:
        """The memory that the copy takes, if there is no `like`."""
        bits = default_bits(weight, bits, rows)
        return 0 if bits == 16 else layout.size(weight, bits)

    def repack(self, like: Tensor | None = None) -> None:
        """Refresh the copy in place, so that captured graphs stay valid.

        Call it after the weight changes. A call outside a graph notices most in-place changes by itself,
        but not those made through `.data` or in inference mode.
        """
        if like is not None:
            self._reframe(like)
        if self.codes is not None:
            from logitless.sampling.packed.codes import code_head

            with on_device(self.head.weight.device):
                code_head(self.head.weight.contiguous(), self.codes)
            self._packed_version = self._version()

    def logits(
        self,
        hidden: Tensor,
        *,
        suppress: Tensor | None = None,
        seen: Tensor | None = None,
        repetition_penalty: float = 1.0,
    ) -> Tensor:
        """The float32 logits that `sample` chooses from, bit for bit. They come from the full head."""
        rows = self.rows_of(hidden)
        penalties = checked_penalties(hidden, self.head.vocab, suppress, seen, repetition_penalty)
        return exact_logits(self.head, rows, penalties).view(*hidden.shape[:-1], self.head.vocab)

    def sample(
        self,
        hidden: Tensor,
        *,
        temperature: Real = 1.0,
        top_k: Whole = 0,
        top_p: Real = 1.0,
        min_p: Real = 0.0,
        seed: Whole | None = None,
        step: Whole = 0,
        stats: bool = False,
        suppress: Tensor | None = None,
        seen: Tensor | None = None,
        repetition_penalty: float = 1.0,
    ) -> Sampled:
        """`logitless.sample` from `[..., dim]` hidden states.

        `stats`, and top-p without top-k, need every logit, and so read the full head.

        Args:
            suppress: Bool `[vocab]` or `[..., vocab]`, true for ids that are never chosen.
            seen: Bool `[..., vocab]`, true for ids that `repetition_penalty` applies to.
            repetition_penalty: Divides their positive logits and multiplies their negative ones.
        """
        rows, shape = self.rows_of(hidden), hidden.shape[:-1]
        options = checked_options(shape, hidden.device, temperature, top_k, top_p, min_p, seed, step)
        penalties = checked_penalties(hidden, self.head.vocab, suppress, seen, repetition_penalty)
        codes = self.current_codes()
        return draw_from_hidden(self.head, codes, self._frugal, rows, penalties, options, stats).shaped(shape)

    def current_codes(self) -> layout.Codes | None:
        if (
            self.codes is not None
            and not torch.compiler.is_compiling()
            and self._packed_version != self._version()
        ):
            self.repack()
        return self.codes

    def rows_of(self, hidden: Tensor, name: str = "hidden") -> Tensor:
        """Checked hidden states, as contiguous `[rows, dim]` in the head's dtype."""
        head, weight = self.head, self.head.weight
        if not isinstance(hidden, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(hidden).__name__}")
        if hidden.device != weight.device:
            raise ValueError(f"{name} is on {hidden.device} but the head is on {weight.device}")
        if hidden.ndim == 0 or hidden.shape[-1] != head.dim:
            raise ValueError(f"{name} must be [..., {head.dim}] like the head, not {tuple(hidden.shape)}")
        if hidden.dtype != weight.dtype and not torch.is_autocast_enabled(weight.device.type):
            raise TypeError(
                f"{name} is {hidden.dtype} but the head is {weight.dtype}; cast one, or use autocast"
            )
        if hidden.ndim != 2 or hidden.dtype != weight.dtype or hidden.requires_grad:
            hidden = hidden.detach().reshape(-1, head.dim).to(weight.dtype)
        return hidden.contiguous()

    def _version(self) -> int | None:
        return None if self.head.weight.is_inference() else self.head.weight._version

    def _reframe(self, like: Tensor | None) -> None:
        rows = None if like is None else self.rows_of(like.to(self.head.weight.dtype), "like")
        if self.codes is not None:
            self.codes.frame.copy_(layout.frame_for(self.head.weight, rows))
