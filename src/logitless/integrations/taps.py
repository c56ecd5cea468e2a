"""A transformers model as a drafter's target."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from logitless.decode.graphs import decoding_mode
from logitless.dflash.target import Sizes, Target, Texts

_BLOCK = 16


def target_of(model: Any) -> Target:
    """The tensors that a drafter borrows. They are the model's own, not copies."""
    head = model.get_output_embeddings()
    bias = None if head.bias is None else head.bias.detach()
    depth = model.config.get_text_config().num_hidden_layers
    return Target(model.get_input_embeddings().weight.detach(), head.weight.detach(), bias, depth)


def sizes_of(config: Any) -> Sizes:
    text = config.get_text_config()
    return Sizes(text.num_hidden_layers, text.hidden_size, text.vocab_size)


def position_limit(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


class TappedModel:
    """A causal language model in evaluation mode, as a `dflash.target.Model`."""

    def __init__(self, model: Any) -> None:
        self.target, self._model = target_of(model), model

    @torch.no_grad()
    def taps(self, tokens: Tensor, layers: Sequence[int]) -> Tensor:
        states = self._model.base_model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        if len(states) != self.target.depth + 1 or states[1].shape[:-1] != tokens.shape:
            raise ValueError(f"{type(self._model).__name__} has no single residual stream to tap")
        return torch.cat([states[layer + 1] for layer in layers], 2)  # entry 0 is the embedding

    def decoding_taps(self, tokens: Tensor, layers: Sequence[int]) -> Tensor:
        """The same as speculative decoding gets them: some from a prompt, the rest a block at a time."""
        from logitless.integrations.decoding.plan import Plan, Unservable

        batch, length = tokens.shape
        with decoding_mode(tokens.device):
            try:
                body = Plan(self._model).body_maker(graph=False, taps=layers)(batch, length, None)
            except Unservable:
                return self.taps(tokens, layers)
            given = (length - 1) % _BLOCK + 1
            passes = [body.prefill(tokens[:, :given], tokens.new_full((batch,), given))]
            for at in range(given, length, _BLOCK):
                passes.append(body.extend(tokens[:, at : at + _BLOCK], tokens.new_full((batch,), at)))
        return torch.cat([cast(Tensor, passed.taps) for passed in passes], 1)

    @torch.no_grad()
    def greedy_tokens(self, tokens: Tensor) -> Tensor:
        return self._model(tokens, use_cache=False).logits.argmax(2)

    def continued(self, prompts: Tensor, count: int, temperature: float) -> Texts:
        from logitless.integrations.patching import patch

        patch(self._model)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        tokens = self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=count,
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,
            return_dict_in_generate=False,
            pad_token_id=0,
            **sampling,
        )
        given, stops = prompts.shape[1], self._model.generation_config.eos_token_id
        stopping = torch.isin(tokens[:, given:], tokens.new_tensor([] if stops is None else stops))
        lengths = given + (stopping.cumsum(1) == stopping).sum(1)  # up to the first stop, inclusive
        return Texts(F.pad(tokens, (0, given + count - tokens.shape[1])), lengths)
