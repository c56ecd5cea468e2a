"""The optimizer: the counter update for counter weights, and AdamW for every other parameter."""

import math
import warnings
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim.optimizer import ParamsT, register_optimizer_step_pre_hook

from logitless.counter.guards import SpentGradient, check_replicas, refuse_several_processes
from logitless.counter.matrix import CounterMatrix, matrix_of
from logitless.counter.paths import update
from logitless.counter.reference import Rule

_NORM_DTYPES = {torch.float16: torch.float32}  # the norm of finite values must not overflow
_LARGE = 2**24  # weights, from which a norm of its own is faster than a shared launch


class CounterOptimizer(torch.optim.Optimizer):
    """Trains a whole model, given the model, its parameters or groups of them.

    `lr` to `bias_correction` are the counter weights' options. Other parameters get fused AdamW with
    `dense_lr`, `betas`, `dense_eps` and `weight_decay`. Each group is split by kind, and an option that it
    names itself holds for both parts.

    With `in_backward`, each layer is updated as soon as its gradient exists, and that gradient is freed.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor | None = None,
        *,
        scale_lr: float = 2e-4,
        beta: float = 0.99,
        eps: float = 1e-8,
        bias_correction: bool = True,
        dense_lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        dense_eps: float = 1e-8,
        weight_decay: float = 0.01,
        in_backward: bool = False,
        capturable: bool = False,
    ) -> None:
        self.in_backward = in_backward
        self._adamw = torch.optim.AdamW(
            [{"params": []}], dense_lr, betas, dense_eps, weight_decay, capturable=capturable, fused=True
        )
        self._group_of: dict[CounterMatrix, int] = {}
        self._faults: dict[torch.device, Tensor] = {}
        self._tally = _Tally()
        self._replicas_checked = False
        _watch_other_optimizers()
        if in_backward:
            refuse_several_processes()
        defaults = self._adamw.defaults | {"lr": lr, "scale_lr": scale_lr, "beta": beta, "eps": eps}
        defaults["bias_correction"] = bias_correction
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, defaults)

    @property
    def nonfinite_steps(self) -> int:
        """How many steps have met a non-finite gradient. Reading it waits for the device."""
        return self._tally.count()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("a group's parameters must be in a list, since the order of a set varies")
        kinds: dict[bool, list[Any]] = {True: [], False: []}
        for entry in [given] if isinstance(given, Tensor) else given:
            kinds[_matrix_in(entry) is not None].append(entry)
        for counter, entries in kinds.items():
            if entries:
                own = self.defaults if counter else self.defaults | self._adamw.defaults
                group: dict[str, Any] = own | param_group | {"params": entries, "counter": counter}
                matrices = list(filter(None, map(_matrix_in, entries)))
                if group["lr"] is None:
                    group["lr"] = _usual_rate(matrices)
                _check_options(group)
                super().add_param_group(group)
                for matrix in matrices:
                    self._group_of[matrix], matrix.owner = len(self.param_groups) - 1, weakref.ref(self)

    def receive(self, matrix: CounterMatrix) -> None:
        """Called in backward, once a matrix's gradient is whole."""
        if self.in_backward:
            refuse_several_processes()
            self._update(matrix, None)
            matrix.handle.grad = SpentGradient(matrix.handle)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update everything that has a gradient, or nothing if any gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._release_spent()
        self._check_replicas()
        if (skip := self._any_fault()) is None:
            return loss
        for matrix in self._group_of:
            if matrix.handle.grad is not None:
                self._update(matrix, skip.to(matrix.codes.device))
        # Loading a state replaces both of these, so they are lent anew each time.
        self._adamw.param_groups = [group for group in self.param_groups if not group["counter"]]
        self._adamw.state, self._adamw.found_inf = self.state, skip  # type: ignore[attr-defined]
        # Inside its wrapper, since hooks and the profiler have already seen this step.
        type(self._adamw).step.__wrapped__(self._adamw)  # type: ignore[attr-defined]
        self._tally.add(skip, self.in_backward)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._release_spent()
        super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a CounterOptimizer is tied to its layers and cannot be copied: use its state_dict()")

    def _any_fault(self) -> Tensor | None:
        """1.0 if a gradient of this step is not finite, and otherwise 0.0. None if there is no gradient."""
        norms = []  # a norm is finite only if every row's sum of squares is
        for group in self.param_groups:
            together = []
            for x in (p.grad for p in group["params"] if p.grad is not None):
                if group["counter"] and (x.numel() > _LARGE or x.dtype in _NORM_DTYPES):
                    norms.append(vector_norm(x, dtype=_NORM_DTYPES.get(x.dtype)))
                else:
                    together.append(x)
            norms += torch._foreach_norm(together) if together else []
        marks = []  # each is zero if all is well
        if norms:
            marks.append(torch.stack([x.to(norms[0].device) for x in norms]).mul_(0).sum(dtype=torch.float32))
        if self.in_backward:
            marks += self._faults.values()
            self._faults = {}
        return sum((x.to(marks[0].device) for x in marks[1:]), marks[0]).float().ne_(0) if marks else None

    def _check_replicas(self) -> None:
        """Once, and only under a DDP that does not itself make the ranks agree."""
        if not self._replicas_checked:
            wrappers = [wrapper for matrix in self._group_of if (wrapper := matrix.wrapper())]
            if wrappers and not wrappers[0].broadcast_buffers:
                check_replicas([matrix.state for matrix in self._group_of], wrappers[0].process_group)
            self._replicas_checked = True

    def _release_spent(self) -> None:
        for matrix in self._group_of:
            if isinstance(matrix.handle.grad, SpentGradient):
                matrix.handle.grad = None

    def _update(self, matrix: CounterMatrix, skip: Tensor | None) -> None:
        group, gradient = self.param_groups[self._group_of[matrix]], matrix.handle.grad
        assert gradient is not None
        if gradient.device not in self._faults:
            self._faults[gradient.device] = gradient.new_zeros((), dtype=torch.int32)
        lr = group["lr"].to(gradient.device) if isinstance(group["lr"], Tensor) else group["lr"]
        rule = Rule(lr, group["scale_lr"], group["beta"], group["eps"], group["bias_correction"])
        update(matrix.state, gradient, rule, faults=self._faults[gradient.device], skip=skip)
        matrix.changed()


@cache
def _watch_other_optimizers() -> None:
    """Their steps would train nothing, and fused ones on a CPU would write past the end of a handle."""

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        foreign = not isinstance(optimizer, CounterOptimizer)
        if foreign and any(matrix_of(p) and p.grad is not None for p in parameters):
            raise RuntimeError(
                f"{type(optimizer).__name__} holds counter weights, which it cannot train: step their "
                "CounterOptimizer instead, and give that to a Trainer as optimizers=(optimizer, None)"
            )

    register_optimizer_step_pre_hook(check)


def _matrix_in(entry: Tensor | tuple[str, Tensor]) -> CounterMatrix | None:
    return matrix_of(entry[1] if isinstance(entry, tuple) else entry)


def _usual_rate(matrices: list[CounterMatrix]) -> float:
    """The best rate measured falls with the rows' width, as AdamW's does."""
    weights, rows = sum(x.handle.numel() for x in matrices), sum(x.scale.numel() for x in matrices)
    return min(0.01, 1.44 * rows / weights)


def _check_options(group: dict[str, Any]) -> None:
    for name in ("lr", "scale_lr"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {group[name]}")
    if not 0 <= group["beta"] < 1:
        raise ValueError(f"beta must be at least 0 and below 1, not {group['beta']}")
    if group["counter"] and not 1e-20 <= group["eps"] < math.inf:
        raise ValueError(f"eps must be finite and at least 1e-20, not {group['eps']}")


class _Tally:
    """Counts bad steps on the device. A GPU's are reported once its count has reached the host."""

    def __init__(self) -> None:
        self._counts: tuple[Tensor, Tensor] | None = None  # on the device, and its copy on the host
        self._reported = 0

    def count(self) -> int:
        return 0 if self._counts is None else int(self._counts[0])

    def add(self, bad: Tensor, in_backward: bool) -> None:
        if self._counts is None:
            copy = bad.new_zeros((), device="cpu")
            self._counts = torch.zeros_like(bad), copy.pin_memory() if bad.is_cuda else copy
        total, copy = self._counts
        total.add_(bad.to(total.device))
        if not (total.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._report(int(copy.copy_(total, non_blocking=total.is_cuda)), in_backward)

    def _report(self, count: int, in_backward: bool) -> None:
        if count > self._reported:
            self._reported = count
            spared = (
                "its rows and all dense parameters were left alone" if in_backward else "its step was skipped"
            )
            message = f"logitless: a gradient was not finite, so {spared} ({count} so far)"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
