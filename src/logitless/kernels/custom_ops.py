"""How a call enters a compiled graph whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def custom_op(
    name: str, fake: Callable[..., Any], schema: str | None = None, tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """`torch.library.custom_op` without its checks around each call, which outlast a draw or a small loss."""

    def define(function: Callable[..., Any]) -> Any:
        qualified = f"logitless::{name}"
        signature = schema or torch.library.infer_schema(function, mutates_args=())
        torch.library.define(qualified, signature, tags=tags)
        torch.library.impl(qualified, "default", function)
        torch.library.register_fake(qualified, fake)
        return getattr(torch.ops.logitless, name).default

    return define
