"""`sample`: a token from each row of logits."""

from torch import Tensor

from logitless.head import DTYPES, check_tensor
from logitless.sampling.operations import draw_from_logits
from logitless.sampling.options import Real, Sampled, Whole, checked_options


def sample(
    logits: Tensor,
    *,
    temperature: Real = 1.0,
    top_k: Whole = 0,
    top_p: Real = 1.0,
    min_p: Real = 0.0,
    seed: Whole | None = None,
    step: Whole = 0,
    stats: bool = False,
) -> Sampled:
    """Draw a token from each row of `[..., vocab]` logits, with no host sync.

    The filters apply in the order below, with transformers' meanings. Each option is a number or one value
    a row. Ties go to the lowest id.

    Args:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep exactly this many of the largest logits. 0 keeps all.
        top_p: Keep the fewest of those whose share of their mass reaches this.
        min_p: Keep what is at least this share as likely as the likeliest token.
        seed: One seed gives each row a stream by its position; a seed a row ignores position.
            None follows `torch.manual_seed`.
        step: With the seed, selects the noise. Advance it for each new token.
        stats: Also give the token's log-probability and the entropy, in float32, of the softmax at
            `temperature` (at 1 for a greedy row) before any filter.

    Returns:
        `(tokens, ok, argmax, log_probs, entropy)`. `ok` is false for a row with NaN or +inf, with nothing
        but -inf, or with a tensor option out of range; its token is in range but means nothing.
    """
    check_tensor("logits", logits)
    if logits.dtype not in DTYPES:
        raise TypeError(f"logits must be bfloat16, float16 or float32, not {logits.dtype}")
    shape = logits.shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"logits must be [..., vocab], not {tuple(shape)}")
    options = checked_options(shape[:-1], logits.device, temperature, top_k, top_p, min_p, seed, step)
    if len(shape) == 2:
        return draw_from_logits(logits, options, stats)
    return draw_from_logits(logits.detach().reshape(-1, shape[-1]), options, stats).shaped(shape[:-1])
