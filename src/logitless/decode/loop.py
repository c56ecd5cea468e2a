"""Running steps ahead of the host, which reads their tokens and stop flags a little later."""

from collections import deque
from collections.abc import Callable, Iterator

from torch import Tensor

from logitless.decode.engine import FAILED, LENGTHS, RUNNING, STATUS, TOKENS

AHEAD = 2  # steps in flight; all but one are wasted after the last stop token


def columns(
    advance: Callable[[], Tensor],
    lengths: list[int],
    budget: int,
    ahead: int = AHEAD,
    *,
    most: int = 1,
    observe: Callable[[list[list[int]]], None] = lambda state: None,
) -> Iterator[list[int | None]]:
    """Yield the next token of every sequence, None once it has stopped, until all have or `budget` times.

    Args:
        advance: Launches a step and gives its state. A running sequence gains as many tokens as its length
            grows by, at least one; a stop token is the last of them.
        lengths: The state's lengths before the first step.
        most: The most tokens that a step gives a sequence. None is launched that the budget may not need.
        observe: Is shown each state that has arrived.
    """
    waiting: list[deque[int]] = [deque() for _ in lengths]
    running = set(range(len(lengths)))
    in_flight: deque[Callable[[], list[list[int]]]] = deque()
    while budget and (running or any(waiting)):
        if all(waiting[row] for row in running):
            budget -= 1
            yield [tokens.popleft() if tokens else None for tokens in waiting]
            continue
        while len(in_flight) < min(ahead, -(-budget // most)):
            in_flight.append(_fetch(advance()))
        observe(state := in_flight.popleft()())
        for row in sorted(running):
            if state[STATUS][row] == FAILED:
                raise no_token_error(row)
            gained = state[LENGTHS][row] - lengths[row]
            waiting[row].extend(tokens[row] for tokens in state[TOKENS : TOKENS + gained])
            if state[STATUS][row] != RUNNING:
                running.remove(row)
        lengths = state[LENGTHS]


def no_token_error(row: int) -> RuntimeError:
    return RuntimeError(
        f"no token can be chosen for sequence {row}: its logits hold NaN or +inf, or are all -inf"
    )


def _fetch(state: Tensor) -> Callable[[], list[list[int]]]:
    if not state.is_cuda:
        return state.to("cpu", copy=True).tolist
    from logitless.kernels.launch import fetch

    return fetch(state)
