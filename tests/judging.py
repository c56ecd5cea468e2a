"""Running an op forward and backward, and holding the outcome to the accuracy contract."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from problems import normal

import logitless
from logitless.loss import dense, reference
from logitless.loss.record import record_engines
from logitless.verify.rule import SCREENED_GRADIENT_ERROR, compare

DIFFERENTIABLE = ("hidden", "weight", "bias", "features", "up")
_ENGINE_OPTIONS = ("method", "workspace_mib")
_LABEL_OPTIONS = ("labels", "ignore_index", "shift", "entropy")


def on_engines(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


def method_of(engine):
    return {"method": "screened" if engine == "screened" else "dense"}


@contextlib.contextmanager
def poisoned_buffers():
    """Fill each new buffer with NaN or a huge integer, so that reading one unwritten shows."""

    def poisoning(allocate):
        def poisoned(*arguments, **keywords):
            buffer = allocate(*arguments, **keywords)
            if buffer.is_floating_point():
                buffer.data.fill_(torch.nan)
            elif buffer.dtype != torch.bool:
                buffer.data.fill_(min(torch.iinfo(buffer.dtype).max, 2**30))
            return buffer

        return poisoned

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


@contextlib.contextmanager
def dense_routes():
    """Collect the dense engine's steps. None means that the screened engine served both passes."""
    steps = []

    def noting(name, step):
        def noted(*arguments, **keywords):
            if not threading.current_thread().name.startswith("ThreadPool"):  # as a self-test's is
                steps.append(name)
            return step(*arguments, **keywords)

        return noted

    with contextlib.ExitStack() as stack:
        for name in ("whole", "early", "recomputed", "sweep"):
            stack.enter_context(
                mock.patch.object(dense, f"_{name}", noting(name, getattr(dense, f"_{name}")))
            )
        yield steps


def trainable(problem, frozen=()):
    """The problem with fresh leaves in place of the tensors that take a gradient."""
    names = [name for name in DIFFERENTIABLE if name in problem and name not in frozen]
    return problem | {name: problem[name].detach().requires_grad_() for name in names}


def call(op, problem):
    """The op's results by name. A problem lists the two halves of `low_rank` as `features` and `up`."""
    arguments = dict(problem)
    if "up" in arguments:
        arguments["low_rank"] = arguments.pop("features"), arguments.pop("up")
    result = op(**arguments)
    named = result._asdict() if isinstance(result, tuple) else {"loss": result}
    return {name: value for name, value in named.items() if value is not None}


def outcome(op, problem, *, upstream=None, frozen=()):
    """The results, and each input's gradient under that input's name.

    `upstream` maps results to their gradients. By default each token of each result has a random one.
    """
    problem = trainable(problem, frozen)
    results = call(op, problem)
    if upstream is None:
        upstream = {
            name: normal(*value.shape, seed=20 + index) if value.ndim else torch.full_like(value, 0.7)
            for index, (name, value) in enumerate(results.items())
            if value.is_floating_point()
        }
    leaves = {name: problem[name] for name in DIFFERENTIABLE if name in problem and name not in frozen}
    gradients = torch.autograd.grad(
        [results[name] for name in upstream],
        list(leaves.values()),
        [gradient.to(results[name].dtype) for name, gradient in upstream.items()],
    )
    return {name: value.detach() for name, value in results.items()} | dict(
        zip(leaves, gradients, strict=True)
    )


def cast(problem, dtype):
    def floating(value):
        return torch.is_tensor(value) and value.is_floating_point()

    return {name: value.to(dtype) if floating(value) else value for name, value in problem.items()}


def assert_passes(name, *tensors, limit=None):
    comparison = compare(*tensors, limit=limit)
    assert comparison.passed, f"{name}: {comparison}"


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def assert_faithful(ours, problem, *, screened=False, mathematics=reference.cross_entropy, **backward):
    """Judge an outcome against the reference in float64, by what the reference makes of the same dtypes."""
    stock_problem = {name: value for name, value in problem.items() if name not in _ENGINE_OPTIONS}
    true_problem = cast(stock_problem, torch.float64)
    stock, truth = (outcome(mathematics, p, **backward) for p in (stock_problem, true_problem))
    assert ours.keys() == truth.keys()
    for name, result in ours.items():
        assert result.dtype == stock[name].dtype, name
        limit = SCREENED_GRADIENT_ERROR if screened and name in DIFFERENTIABLE else None
        if result.ndim == 0 and name == "loss":
            # Stock's errors may cancel in one number by luck, so it is held to their size per token.
            each = [call(mathematics, p | {"reduction": "none"})[name] for p in (stock_problem, true_problem)]
            limit = compare(each[0], *each).bound
        if name == "argmax":
            _assert_likeliest(result, stock[name], truth[name], true_problem)
        else:
            assert_passes(name, result, stock[name], truth[name], limit=limit)


def _assert_likeliest(ours, stock, truth, problem):
    """An argmax may differ from the truth only between logits that stock's rounding could swap."""
    assert torch.equal(ours < 0, truth < 0)
    arguments = {name: value for name, value in problem.items() if name not in _LABEL_OPTIONS}
    logits = call(reference.logits, arguments)["loss"][..., : ours.shape[-1], :]
    chosen, by_stock, best = (logits.gather(-1, ids.clamp(min=0)[..., None]) for ids in (ours, stock, truth))
    assert (best - chosen <= (2**-7 * best.abs()).maximum(best - by_stock)).all()
    assert (ours != truth).sum() <= 2 + 2 * (stock != truth).sum()


def check(engine, problem, *, op="cross_entropy", served_by=None, **backward):
    """Run `linear_<op>` on an engine, see that it served and was accurate, and return the outcome."""
    with record_engines() as engines, poisoned_buffers():
        ours = outcome(getattr(logitless, f"linear_{op}"), method_of(engine) | problem, **backward)
    assert engines == [served_by or engine]
    screened = engines == ["screened"]
    assert_faithful(ours, problem, screened=screened, mathematics=getattr(reference, op), **backward)
    return ours
