"""Makes Triton's interpreter compute what a GPU does, where it differs. It uses private names.

The interpreter holds bfloat16 as raw 16-bit integers, and multiplies, adds and truncates those as they are.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _as_float32(handle):
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle(np.left_shift(handle.data.astype(np.uint32), 16).view(np.float32), tl.float32)


def repair():
    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    stock_patch = interpreter._patch_lang_tensor

    def cast(builder, source, dtype):
        source = _as_float32(source)
        if dtype.scalar != tl.bfloat16:
            return stock_cast(builder, source, dtype)
        nearest = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
        return TensorHandle(nearest.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder, a, b, total, *options):
        # NumPy has no fast product for integers or float16; float64 holds int8 sums exactly.
        wide = np.float64 if a.data.dtype == np.int8 else np.float32
        if total.data.dtype not in (np.int32, np.float32):
            return stock_dot(builder, a, b, total, *options)
        product = _as_float32(a).data.astype(wide) @ _as_float32(b).data.astype(wide)
        return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    def patch_tensor(tensor, scope):
        stock_patch(tensor, scope)
        # Scalars are one-element arrays, which NumPy 2.4 refuses as loop bounds.
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    interpreter._patch_lang_tensor = patch_tensor


def unrounded_product(a, b, add_to=None):
    """`logitless.head.product32` as CUDA computes it."""
    product = a.float() @ b.float()
    return product if add_to is None else add_to.add_(product)
