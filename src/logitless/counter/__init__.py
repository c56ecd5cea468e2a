"""Ternary layers trained in six bits a weight, optimizer state included."""

from logitless.counter.checkpoint import load, save
from logitless.counter.conversion import Conversion, convert, to_dense
from logitless.counter.layers import CounterExperts, CounterLinear
from logitless.counter.optimizer import CounterOptimizer

__all__ = [
    "Conversion",
    "CounterExperts",
    "CounterLinear",
    "CounterOptimizer",
    "convert",
    "load",
    "save",
    "to_dense",
]
