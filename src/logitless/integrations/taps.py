"""A transformers model as a drafter's target."""

from typing import Any

from logitless.dflash.target import Target


def target_of(model: Any) -> Target:
    """The tensors that a drafter borrows. They are the model's own, not copies."""
    head = model.get_output_embeddings()
    bias = None if head.bias is None else head.bias.detach()
    depth = model.config.get_text_config().num_hidden_layers
    return Target(model.get_input_embeddings().weight.detach(), head.weight.detach(), bias, depth)
