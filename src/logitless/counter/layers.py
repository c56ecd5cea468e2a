"""The linear layer and the stack of experts."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from logitless.counter import codes
from logitless.counter.codes import GAIN, MAX_TICKS
from logitless.counter.matrix import CounterMatrix
from logitless.counter.products import Feed, multiply, product
from logitless.counter.reference import ACTIVATIONS
from logitless.counter.routing import Activate, Activation, Spread, route

Device = torch.device | str | None


def random_matrix(
    shape: tuple[int, ...], ticks: int, gain: float, device: Device, dtype: torch.dtype | None
) -> CounterMatrix:
    """Its values and its stream of draws follow `torch.manual_seed`."""
    state = codes.blank(shape, ticks, int(torch.randint(2**31, (), device="cpu")), device)
    if not 0 < gain < float("inf"):
        raise ValueError(f"gain must be positive, not {gain}")
    if not state.codes.is_meta:
        codes.randomize(state, gain / state.width**0.5)
    return CounterMatrix(state, dtype)


def _tokens(name: str, x: Tensor, handle: Tensor) -> Tensor:
    """An input as rows, in the dtype in which its products run."""
    if x.shape[-1:] != handle.shape[-1:]:
        raise ValueError(f"{name} is {list(x.shape)} but the layer takes a width of {handle.shape[-1]}")
    if x.device != handle.device:
        raise ValueError(f"{name} is on {x.device} but the layer is on {handle.device}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must be floating point, not {x.dtype}")
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _as_rows(x)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])  # even an idle reshape is an autograd node


class CounterLinear(nn.Module):
    """`nn.Linear` with counter weights. `dtype` is that of the bias and of the weights' gradient."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        ticks: int = MAX_TICKS,
        gain: float = GAIN,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        matrix = random_matrix((out_features, in_features), ticks, gain, device, dtype)
        self.assemble(matrix, nn.Parameter(matrix.handle.new_zeros(out_features)) if bias else None)

    def assemble(self, matrix: CounterMatrix, bias: nn.Parameter | None) -> None:
        """Initialize from parts that exist."""
        super().__init__()
        self.out_features, self.in_features = matrix.handle.shape
        self.matrix, self.bias = matrix, bias

    def forward(self, input: Tensor) -> Tensor:
        matrix, bias = self.matrix, self.bias
        output = product(matrix, Feed(), None, _tokens("the input", input, matrix.handle))
        output = output if bias is None else output + bias.to(output.dtype)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)

    @property
    def weight(self) -> Tensor:
        """A differentiable dense copy, for code that reads the weight. Writing to it changes nothing."""
        return _Visible.apply(self.matrix.handle, self.matrix)


class _Visible(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, matrix: CounterMatrix) -> Tensor:
        return matrix.dense()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class DenseMatrix(nn.Module):
    """An ordinary parameter in the place of a `CounterMatrix`."""

    def __init__(self, weight: Tensor, trained: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, trained)

    @property
    def handle(self) -> Tensor:
        return self.weight

    @property
    def revision(self) -> int:
        return 0 if self.weight.is_inference() else self.weight._version

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)

    def traced_product(self, rows: Tensor, ends: Tensor | None) -> Tensor:
        return multiply(rows, self.dense(rows.dtype).mT, ends)


Matrix = TypeVar("Matrix", CounterMatrix, DenseMatrix)


class Experts(nn.Module, Generic[Matrix]):
    """Experts that compute `down(activation(up(x)))`, from two stacks of either kind of weights.

    A gated `up` holds the gate's rows and then the linear half's. An activation that is a function, not a
    name, gets all of `up`'s output and does its own gating. It must have no parameters and draw no noise.
    """

    activation: Activation
    up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None

    def __init__(
        self,
        up: Matrix,
        down: Matrix,
        activation: Activation = "silu",
        up_bias: nn.Parameter | None = None,
        down_bias: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        if not callable(activation) and activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be a function or one of {list(ACTIVATIONS)}, not {activation!r}"
            )
        if isinstance(activation, nn.Module) and list(activation.parameters()):
            raise ValueError("the activation must have no parameters")
        self.up: Matrix = up
        self.down: Matrix = down
        self.activation, self.up_bias, self.down_bias = activation, up_bias, down_bias
        self.num_experts, self.gated = len(up.handle), up.handle.shape[1] != down.handle.shape[2]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each token's weighted sum over its experts. The index and the weights are `[..., k]`."""
        tokens = _tokens("hidden_states", hidden_states, self.up.handle)
        _check_choices(hidden_states, top_k_index, top_k_weights)
        choices = _as_rows(top_k_index)
        routing, weights = route(choices, self.num_experts, tokens), top_k_weights.flatten()

        before = product(self.up, Spread(routing), routing.ends, tokens)
        if self.up_bias is not None:
            before = before + embedding(choices.flatten()[routing.order], self.up_bias).to(before.dtype)
        feed = Activate(routing, self.activation, self.gated)
        output = product(self.down, feed, routing.ends, before, weights)
        if self.down_bias is not None:
            output = output + (embedding(choices, self.down_bias) * weights.view(*choices.shape, 1)).sum(1)
        output = output.to(hidden_states.dtype)
        return output if hidden_states.ndim == 2 else output.view(hidden_states.shape)


def _check_choices(hidden_states: Tensor, index: Tensor, weights: Tensor) -> None:
    if index.ndim == 0 or index.shape[:-1] != hidden_states.shape[:-1] or index.shape[-1] == 0:
        raise ValueError(f"top_k_index is {list(index.shape)}, not [..., k] for {list(hidden_states.shape)}")
    if weights.shape != index.shape:
        raise ValueError(f"top_k_weights is {list(weights.shape)} but top_k_index is {list(index.shape)}")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"top_k_index must be int32 or int64, not {index.dtype}")
    if not weights.is_floating_point():
        raise TypeError(f"top_k_weights must be floating point, not {weights.dtype}")
    for name, given in (("top_k_index", index), ("top_k_weights", weights)):
        if given.device != hidden_states.device:
            raise ValueError(f"{name} is on {given.device} but hidden_states is on {hidden_states.device}")


class CounterExperts(Experts[CounterMatrix]):
    """A stack of experts with counter weights. `dtype` is that of the biases and of the weights' gradient."""

    def __init__(
        self,
        num_experts: int,
        dim: int,
        hidden_dim: int,
        *,
        gated: bool = True,
        activation: Activation = "silu",
        bias: bool = False,
        ticks: int = MAX_TICKS,
        gain: float = GAIN,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shapes = (num_experts, hidden_dim * (1 + gated), dim), (num_experts, dim, hidden_dim)
        up, down = (random_matrix(shape, ticks, gain, device, dtype) for shape in shapes)
        biases = [
            nn.Parameter(torch.zeros(shape[:2], device=device, dtype=dtype)) for shape in shapes if bias
        ]
        super().__init__(up, down, activation, *biases)
