"""The two loops that serve a request, and its outputs in transformers' form."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from logitless.decode.body import Body
from logitless.decode.engine import FAILED, STATUS, Engine
from logitless.decode.loop import no_token_error
from logitless.integrations.decoding.request import Request


class Generated(NamedTuple):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None


def follow(request: Request, columns: Iterator[list[int | None]]) -> Generated:
    """Take the tokens of steps that run ahead. Sequences are independent, so criteria can be asked late."""
    input_ids = request.input_ids
    is_done = _criteria_asker(request) if request.criteria else None
    ended = [False] * len(input_ids)
    taken = []
    for column in columns:
        tokens = [
            request.pad if token is None or (done and request.pad is not None) else token
            for token, done in zip(column, ended, strict=True)
        ]
        taken.append(tokens)
        if request.streamer is not None:
            request.streamer.put(torch.tensor(tokens, device="cpu"))
        if is_done is not None:
            signs = zip(ended, is_done(tokens), tokens, strict=True)
            ended = [before or now or token in request.rules.stop for before, now, token in signs]
            if all(ended):
                break
    return Generated(torch.cat([input_ids, torch.tensor(taken, device=input_ids.device).T], 1))


def _criteria_asker(request: Request) -> Callable[[list[Any]], list[bool]]:
    """On a stream of its own, so that reading the answer does not wait for the steps in flight."""
    sequences = request.input_ids
    stream = torch.cuda.Stream(sequences.device) if sequences.is_cuda else None
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(sequences.device))

    def ask(tokens: list[Any]) -> list[bool]:
        nonlocal sequences
        with torch.cuda.stream(stream):
            sequences = torch.cat([sequences, torch.tensor(tokens, device=sequences.device)[:, None]], 1)
            return request.criteria(sequences, None).tolist()

    return ask


def watch(request: Request, engine: Engine) -> Generated:
    """Show every step's logits to the processors, as transformers' own loop does."""
    config, sequences = request.config, request.input_ids
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    ended = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    for _ in range(request.budget):
        raw = engine.look().to(sequences.device)
        if logits is not None:
            logits += (raw.clone(),)  # a processor may work in place
        processed = request.processors(sequences, raw)
        tokens = engine.choose(processed.to(engine.device)).to(sequences.device)
        if scores is not None:
            scores += (_filtered(request, sequences, processed, tokens, ended),)
        if request.pad is not None:
            tokens = tokens.masked_fill(ended, request.pad)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        ended = ended | request.criteria(sequences, scores)
        if request.pad is not None:
            engine.stop(ended.to(engine.device))
        if FAILED in (status := engine.state[STATUS].tolist()):
            raise no_token_error(status.index(FAILED))
        if request.streamer is not None:
            request.streamer.put(tokens.cpu())
        if ended.all():
            break
    return Generated(sequences, scores, logits)


def _filtered(request: Request, sequences: Tensor, scores: Tensor, tokens: Tensor, ended: Tensor) -> Tensor:
    """transformers' filters may settle a tie at their edge the other way, but a drawn token was possible."""
    if not request.filters:
        return scores
    drawn, filtered = tokens[:, None], request.filters(sequences, scores)
    own = scores.gather(1, drawn) / request.rules.temperature
    return filtered.scatter(1, drawn, filtered.gather(1, drawn).where(ended[:, None], own))


def as_output(model: Any, request: Request, generated: Generated, body: Body, counts: list[int]) -> Any:
    if not request.config.return_dict_in_generate:
        return generated.sequences
    device = body.keys[0].device
    pads = request.input_ids.shape[1] - torch.tensor(counts, device=device)
    slots = (torch.arange(generated.sequences.shape[1] - 1, device=device) - pads[:, None]).clamp_(min=0)
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    for layer, pair in enumerate(zip(body.keys, body.values, strict=True)):
        cache.update(*(stored.take_along_dim(slots[:, None, :, None], 2) for stored in pair), layer)
    name = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
    return GenerateDecoderOnlyOutput(**generated._asdict(), **{name: cache})
