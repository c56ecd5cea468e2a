"""The optimizer: the counter update for counter weights, and AdamW for every other parameter."""

import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.optimizer import ParamsT

from logitless.counter.guards import SpentGradient, check_replicas, refuse_several_processes
from logitless.counter.matrix import CounterMatrix, matrix_of
from logitless.counter.paths import update
from logitless.counter.reference import Rule


class CounterOptimizer(torch.optim.Optimizer):
    """Trains a whole model, given the model, its parameters or groups of them.

    `lr`, `scale_lr`, `beta` and `eps` are the counter weights'. Other parameters get fused AdamW with
    `dense_lr`, `betas`, `dense_eps` and `weight_decay`. Each group is split by kind, and an option that it
    names itself holds for both parts.

    With `in_backward`, each layer is updated as soon as its gradient exists, and that gradient is freed.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 3e-3,
        *,
        scale_lr: float = 2e-4,
        beta: float = 0.9,
        eps: float = 1e-8,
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
        if in_backward:
            refuse_several_processes()
        defaults = self._adamw.defaults | {"lr": lr, "scale_lr": scale_lr, "beta": beta, "eps": eps}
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
            kinds[matrix_of(entry[1] if isinstance(entry, tuple) else entry) is not None].append(entry)
        for counter, entries in kinds.items():
            if entries:
                own = self.defaults if counter else self.defaults | self._adamw.defaults
                group: dict[str, Any] = own | param_group | {"params": entries, "counter": counter}
                _check_options(group)
                super().add_param_group(group)
                for matrix in filter(None, map(matrix_of, group["params"])):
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
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        # A norm is finite only if every row's sum of squares is.
        faults = [get_total_norm(gradients) * 0] if gradients else []
        if self.in_backward:
            faults += self._faults.values()
        if not faults:
            return loss
        skip = sum((fault.to(faults[0].device) for fault in faults[1:]), faults[0]).ne(0).float()

        for matrix in self._group_of:
            if matrix.handle.grad is not None:
                self._update(matrix, skip.to(matrix.codes.device))
        # Loading a state replaces both of these, so they are lent anew each time.
        self._adamw.param_groups = [group for group in self.param_groups if not group["counter"]]
        self._adamw.state, self._adamw.found_inf = self.state, skip  # type: ignore[attr-defined]
        self._adamw.step()

        if self.in_backward:
            for fault in self._faults.values():
                fault.zero_()
        self._tally.add(skip, self.in_backward)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._release_spent()
        super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a CounterOptimizer is tied to its layers and cannot be copied: use its state_dict()")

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
        rule = Rule(lr, group["scale_lr"], group["beta"], group["eps"])
        update(matrix.state, gradient.detach(), rule, faults=self._faults[gradient.device], skip=skip)
        matrix.changed()


def _check_options(group: dict[str, Any]) -> None:
    for name in ("lr", "scale_lr"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {group[name]}")
    if not 0 <= group["beta"] < 1:
        raise ValueError(f"beta must be at least 0 and below 1, not {group['beta']}")
    if group["counter"] and not 1e-20 <= group["eps"] < math.inf:
        raise ValueError(f"eps must be finite and at least 1e-20, not {group['eps']}")


class _Tally:
    """Counts bad steps on the device. A GPU's are reported a step late, so that no step waits for itself."""

    def __init__(self) -> None:
        self._total: Tensor | None = None
        self._on_its_way: tuple[Tensor, torch.cuda.Event] | None = None
        self._reported = 0

    def count(self) -> int:
        return 0 if self._total is None else int(self._total)

    def add(self, bad: Tensor, in_backward: bool) -> None:
        self._total = bad.clone() if self._total is None else self._total.add_(bad.to(self._total.device))
        if not self._total.is_cuda:
            self._report(self.count(), in_backward)
        elif not torch.cuda.is_current_stream_capturing():
            earlier, copy = self._on_its_way, self._total.to("cpu", non_blocking=True)
            self._on_its_way = copy, torch.cuda.current_stream(self._total.device).record_event()
            if earlier is not None:
                earlier[1].synchronize()
                self._report(int(earlier[0]), in_backward)

    def _report(self, count: int, in_backward: bool) -> None:
        if count > self._reported:
            self._reported = count
            spared = (
                "its rows and all dense parameters were left alone" if in_backward else "its step was skipped"
            )
            message = f"logitless: a gradient was not finite, so {spared} ({count} so far)"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
