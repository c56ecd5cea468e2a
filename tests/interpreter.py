"""Makes Triton's interpreter compute what a GPU does, where it differs. It uses private names.

The interpreter holds bfloat16 as raw 16-bit integers, and multiplies, adds and truncates those as they are.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import pkgutil
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

import logitless
from logitless import head
from logitless.kernels import support


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _as_float32(handle):
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle(np.left_shift(handle.data.astype(np.uint32), 16).view(np.float32), tl.float32)


@functools.cache
def repair():
    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    stock_binary, stock_patch = InterpreterBuilder.binary_op, interpreter._patch_lang_tensor
    stock_to_tensor = TritonSemantic.to_tensor

    def cast(builder, source, dtype):
        source = _as_float32(source)
        if dtype.scalar != tl.bfloat16:
            return stock_cast(builder, source, dtype)
        wide = np.array(source.data, dtype=np.float32)
        bits = wide.view(np.uint32)
        nearest = np.where(np.isnan(wide), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return TensorHandle(nearest.astype(np.uint16), tl.bfloat16)

    def dot(builder, a, b, total, *options):
        # NumPy has no fast product for integers or float16; float64 holds int8 sums exactly.
        wide = np.float64 if a.data.dtype == np.int8 else np.float32
        if total.data.dtype not in (np.int32, np.float32):
            return stock_dot(builder, a, b, total, *options)
        product = _as_float32(a).data.astype(wide) @ _as_float32(b).data.astype(wide)
        return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    def binary(builder, *arguments):
        # A comparison keeps its operands' type, so broadcasting a scalar one makes a mask of integers.
        result = stock_binary(builder, *arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def to_tensor(semantic, value, *options, **keywords):
        # Only here does `constant - tensor` come wrapped as a constant, which Triton 3.9 refuses.
        value = value.value if isinstance(value, tl.constexpr) else value
        return stock_to_tensor(semantic, value, *options, **keywords)

    def patch_tensor(tensor, scope):
        stock_patch(tensor, scope)
        # Scalars are one-element arrays, which NumPy 2.4 refuses as loop bounds.
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    InterpreterBuilder.binary_op, interpreter._patch_lang_tensor = binary, patch_tensor
    TritonSemantic.to_tensor = to_tensor
    _hasten()
    _remember_types()
    _free_arguments_promptly()


def _hasten():
    """Drop two chores that take half of the interpreter's time and change no result."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    stock_run, stock_call, prepared = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run(kernel, *arguments, **keywords):
        prepared.clear()
        return stock_run(kernel, *arguments, **keywords)

    def call(function, *arguments, **keywords):
        # Stock patches the language again for every device function; once a module and launch is enough.
        if function.fn.__module__ in prepared:
            return function.rewrite()(*arguments, **keywords)
        prepared.add(function.fn.__module__)
        return stock_call(function, *arguments, **keywords)

    InterpretedFunction.run, InterpretedFunction.__call__ = run, call


def _remember_types():
    """Every operation builds the same few types and shapes anew, in a third of the remaining time."""
    stock_block, stock_tensor, stock_numpy = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *map(int, shape))) not in blocks:
            stock_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            stock_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = stock_numpy(type)
        return numpy_types[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_type


def _free_arguments_promptly():
    """A launch leaves its tensors in a reference cycle, which would count towards peak memory."""
    stock_run = InterpretedFunction.run

    def run(*arguments, **keywords):
        gc.disable()  # so that the cycle stays in the youngest generation, which is quick to collect
        try:
            return stock_run(*arguments, **keywords)
        finally:
            gc.collect(0)
            gc.enable()

    InterpretedFunction.run = run


def _widened(tensor):
    tensor = tensor.detach()
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy().astype(np.float32)
    return _as_float32(TensorHandle(tensor.view(torch.uint16).numpy(), tl.bfloat16)).data


def unrounded_product(a, b, add_to=None, out=None):
    """`logitless.head.product32` as CUDA computes it. NumPy holds the copies that CUDA would not make."""
    with np.errstate(all="ignore"):  # a GPU overflows in silence
        product = torch.from_numpy(_widened(a) @ _widened(b))
    if out is not None:
        return out.copy_(product)
    return product.clone() if add_to is None else add_to.add_(product)


@contextlib.contextmanager
def serving_cpu():
    """Let the Triton engines take CPU tensors."""
    repair()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(support, "DEVICE_TYPES", {*support.DEVICE_TYPES, "cpu"}))
        for module in (head, *op_modules()):
            if hasattr(module, "product32"):
                stack.enter_context(mock.patch.object(module, "product32", unrounded_product))
        yield


@functools.cache
def op_modules():
    """Every module that may hold or launch a kernel."""
    names = [found.name for found in pkgutil.walk_packages(logitless.__path__, "logitless.")]
    others = ("__main__", "bench", "cli", "head", "integrations")
    return [importlib.import_module(name) for name in names if name.split(".")[1] not in others]
