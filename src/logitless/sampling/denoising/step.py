"""`denoise`, and the choice of its route."""

import torch
from torch import Tensor

from logitless.head import Head, checked_head
from logitless.kernels.custom_ops import custom_op
from logitless.kernels.support import on_device
from logitless.sampling.denoising import portable
from logitless.sampling.denoising.result import Denoised
from logitless.sampling.denoising.selftest import obstacle
from logitless.sampling.layout import Codes
from logitless.sampling.operations import contiguous, joined_codes, kernels, split_codes
from logitless.sampling.options import Options, Real, Whole, checked_options
from logitless.sampling.packed_head import PackedHead

METHODS = ("auto", "dense", "screened")


def denoise(
    hidden: Tensor,
    weight: Tensor | PackedHead,
    *,
    temperature: Real,
    seed: Whole | None = None,
    step: Whole = 0,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    method: str = "auto",
) -> Denoised:
    """One step of a diffusion model's head, for `[..., dim]` hidden states. No gradient, and no host sync.

    Args:
        weight: `[vocab, dim]`, or a `PackedHead`, which brings its own bias, scale and cap.
        temperature: A number, one value a sequence, or one a position; 0 gives the limit of falling
            temperatures. `seed` and `step` are as in `sample`.
        method: "screened" needs a `PackedHead`, and uses its copy if that has 8 bits. It finishes exactly the
            entries that could be drawn and a weighted sample of the rest, all of them where its error budget
            calls for that. "auto" does so for bfloat16.

    Returns:
        `(tokens, argmax, entropy, soft_embeddings)`: the draw and the argmax that `sample` gives from the
        float32 logits, the float32 entropy in nats, and `softmax(logits / temperature) @ weight`. A row with
        NaN or +inf has NaN for the last two.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    packed = None
    if isinstance(weight, PackedHead):
        head, rows = weight.head, weight.rows_of(hidden)
        if (
            (bias is not None and not (head.bias is not None and bias.is_set_to(head.bias)))
            or logit_scale not in (1, head.scale)
            or softcap not in (None, head.softcap)
        ):
            raise ValueError(
                "give bias, logit_scale and softcap to the PackedHead, whose own differ from these"
            )
        # Six bits leave too many rivals, and float16's rounding too small an error budget, for a gain.
        if weight.bits == 8 and (method == "screened" or (method == "auto" and rows.dtype == torch.bfloat16)):
            packed = weight.current_codes()
    elif method == "screened":
        raise ValueError('method="screened" needs a PackedHead in place of weight')
    else:
        rows, head = checked_head(hidden, weight, bias, logit_scale, softcap)
        head = head._replace(weight=head.weight.detach(), bias=None if bias is None else bias.detach())
        rows = rows.detach().reshape(-1, head.dim).contiguous()
    shape = hidden.shape[:-1]
    options = checked_options(shape, hidden.device, temperature, 0, 1.0, 0.0, seed, step)
    if torch.compiler.is_compiling():
        result = _op(rows, *head[:4], *split_codes(packed), *options.split())
    else:
        result = _routed(head, packed, rows, options)
    if len(shape) == 1:
        return Denoised(*result)
    return Denoised(*[x.view(*shape, *x.shape[1:]) if shape else x[0] for x in result])


def _routed(head: Head, packed: Codes | None, hidden: Tensor, options: Options) -> Denoised:
    if len(hidden) == 0 or obstacle(head, 16 if packed is None else packed.bits, hidden.shape[0]):
        return portable.denoise(head, hidden, options)
    with on_device(hidden.device):
        return kernels("denoising.engine").denoise(contiguous(head), packed, hidden, options)


@custom_op("denoise", lambda hidden, *_: list(Denoised.unwritten(hidden)))
def _op(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    packed: list[Tensor],
    bits: int,
    options: list[Tensor | None],
    reals: list[float],
    wholes: list[int],
) -> list[Tensor]:
    head, own = Head(weight, bias, scale, softcap), Options.joined(options, reals, wholes)
    return list(_routed(head, joined_codes(packed, bits), hidden, own))
