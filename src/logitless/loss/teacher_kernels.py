"""A divergence's row-wise steps in Triton, on the two heads' raw float32 products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitless.head import Head, aligned_spans, product32
from logitless.kernels.launch import kernel
from logitless.kernels.product import through_cap, to_logits
from logitless.kernels.softmax import LOWEST, NOTHING, advance
from logitless.kernels.tiles import ceil_div, round_up, tiles_for
from logitless.loss import job
from logitless.loss.dense_kernels import rescale
from logitless.loss.job import Tokens
from logitless.loss.teacher_blocks import TeacherBlocks, student_share
from logitless.loss.token_kernels import COUNTED, LSE, STAT_COLUMNS

_DIVERGENCE, _TEACHER_LSE = tl.constexpr(job.DIVERGENCE), tl.constexpr(job.TEACHER_LSE)
_MEAN_LOG_RATIO = tl.constexpr(job.MEAN_LOG_RATIO)
_PADDING = tl.constexpr(64)  # of each row
_FORWARD, _REVERSE, _MIXED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _logits(side: tl.tuple, t: tl.tensor, v: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    products, bias, scale, softcap = side
    padded = tl.cdiv(vocab, _PADDING) * _PADDING
    logits = to_logits(
        tl.load(products + t * padded + v, v < padded, 0.0), tl.minimum(v, vocab - 1), bias, scale, softcap
    )
    return tl.where(v < vocab, logits, NOTHING)


@triton.jit
def _log_mixture(student: tl.tensor, teacher: tl.tensor, beta: tl.tensor) -> tl.tensor:
    # Exact where the two agree, so that a student equal to its teacher gets zero.
    top = tl.maximum(tl.maximum(student, teacher), LOWEST)
    lower = tl.where(student < teacher, 1 - beta, beta)
    return top + tl.log(1 - lower * (1 - tl.exp(tl.minimum(student, teacher) - top)))


@triton.jit
def _weighted_gap(weight: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a == NOTHING, 0.0, weight * (a - b))


@kernel("ignore_index")
def _compare(
    student: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    teacher: tl.tensor,
    teacher_bias: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    vocab: tl.tensor,
    beta: tl.tensor,
    stats: tl.tensor,
    labels: tl.tensor,
    ignore_index: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    t, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    student, teacher = (
        (student, bias, scale, softcap),
        (teacher, teacher_bias, teacher_scale, teacher_softcap),
    )
    q_top, p_top = tl.full((), LOWEST, tl.float32), tl.full((), LOWEST, tl.float32)
    q_total, p_total, gaps = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for start in range(0, vocab, BLOCK):
        q = _logits(student, t, start + k, vocab)
        p = _logits(teacher, t, start + k, vocab)
        q_top, q_exps, q_decay = advance(q, q_top)
        p_top, p_exps, p_decay = advance(p, p_top)
        q_total, p_total = q_total * q_decay + q_exps, p_total * p_decay + p_exps
        if KIND == _FORWARD:
            gaps = gaps * p_decay + _weighted_gap(p_exps, p, q)
        elif KIND == _REVERSE:
            gaps = gaps * q_decay + _weighted_gap(q_exps, q, p)
    q_sum, p_sum = tl.sum(q_total), tl.sum(p_total)
    q_lse, p_lse = q_top + tl.log(q_sum), p_top + tl.log(p_sum)
    lse_gap = (q_top - p_top) + (tl.log(q_sum) - tl.log(p_sum))
    if KIND == _FORWARD:
        mean_log_ratio = tl.sum(gaps) / p_sum + lse_gap
        value = mean_log_ratio
    elif KIND == _REVERSE:
        mean_log_ratio = tl.sum(gaps) / q_sum - lse_gap
        value = mean_log_ratio
    else:
        teacher_gaps = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, vocab, BLOCK):
            q = _logits(student, t, start + k, vocab) - q_lse
            p = _logits(teacher, t, start + k, vocab) - p_lse
            mixture = _log_mixture(q, p, beta)
            gaps += _weighted_gap(tl.exp(q), q, mixture)
            teacher_gaps += _weighted_gap(tl.exp(p), p, mixture)
        mean_log_ratio = tl.sum(gaps)
        value = beta * tl.sum(teacher_gaps) + (1 - beta) * mean_log_ratio

    column = tl.arange(0, 16)
    row = tl.where(column == _DIVERGENCE, tl.where(value < 0, 0.0, value), (column == COUNTED).to(tl.float32))
    row = tl.where(column == LSE, q_lse, tl.where(column == _TEACHER_LSE, p_lse, row))
    row = tl.where(column == _MEAN_LOG_RATIO, mean_log_ratio, row)
    row = tl.where(tl.load(labels + t) == ignore_index, 0.0, row)
    tl.store(stats + t * STAT_COLUMNS + column, row, column < STAT_COLUMNS)


@kernel("rate_stride")
def _gradient(
    student: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    teacher: tl.tensor,
    teacher_bias: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    vocab: tl.tensor,
    beta: tl.tensor,
    stats: tl.tensor,
    rates: tl.tensor,
    rate_stride: tl.tensor,
    share: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(vocab, BLOCK)
    t, v = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row = stats + t * STAT_COLUMNS
    logits = _logits((student, bias, scale, softcap), t, v, vocab)
    p = _logits((teacher, teacher_bias, teacher_scale, teacher_softcap), t, v, vocab)
    q, p = logits - tl.load(row + LSE), p - tl.load(row + _TEACHER_LSE)
    if KIND == _FORWARD:
        gradient = tl.exp(q) - tl.exp(p)
    else:
        mixture = p if KIND == _REVERSE else _log_mixture(q, p, beta)
        gradient = _weighted_gap(tl.exp(q), q, mixture + tl.load(row + _MEAN_LOG_RATIO))
    gradient = through_cap(gradient, logits, softcap) * (tl.load(rates + t * rate_stride) * share * scale)
    gradient = tl.where(tl.load(row + COUNTED) > 0, gradient, 0.0)
    tl.store(out + t * out_stride + v, gradient.to(out.dtype.element_ty), v < out_stride)


def _raw(head: Head, hidden: Tensor) -> Tensor:
    out = hidden.new_empty(len(hidden), round_up(head.vocab, _PADDING.value), dtype=torch.float32)
    for span in aligned_spans(head.vocab):
        product32(hidden, head.weight[span].T, out=out[:, span])
    return out


def _shared_arguments(head: Head, student: Tensor, teacher: Tensor, beta: float) -> tuple[object, ...]:
    assert head.teacher is not None
    return (student, *head[1:4], teacher, *head.teacher[1:4], head.vocab, beta)


def _constants(beta: float, block: int) -> dict[str, int]:
    kind = {0: _FORWARD, 1: _REVERSE}.get(beta, _MIXED)  # type: ignore[call-overload]
    # Fusing a multiplication into one side's subtraction would make equal logits differ.
    return {"KIND": kind.value, "BLOCK": block, "num_warps": 8, "enable_fp_fusion": False}


def _summarize(head: Head, student: Tensor, teacher: Tensor, tokens: Tokens, beta: float) -> Tensor:
    stats = student.new_empty(len(student), job.STAT_COLUMNS)
    _compare[(len(stats),)](
        *(*_shared_arguments(head, student, teacher, beta), stats, tokens.labels, tokens.ignore_index),
        **_constants(beta, 2048),
    )
    return stats


def _differentiate(
    head: Head, student: Tensor, teacher: Tensor, beta: float, stats: Tensor, rate: Tensor
) -> Tensor:
    out = head.weight.new_empty(len(student), round_up(head.vocab, _PADDING.value))
    block = min(tiles_for(out.device).row_elements // 4, 8192)
    _gradient[(len(out) * ceil_div(head.vocab, block),)](
        *(*_shared_arguments(head, student, teacher, beta), stats),
        *(rate, rate.stride(0), student_share(beta), out, out.shape[1]),
        **_constants(beta, block),
    )
    return out[:, : head.vocab]


BLOCKS = TeacherBlocks("dense", 10, _raw, _summarize, _differentiate, rescale)
