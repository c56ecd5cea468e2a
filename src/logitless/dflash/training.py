"""A training run. Each step is a function of the recipe and its number, so a checkpoint resumes exactly."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from logitless.dflash.config import DrafterConfig
from logitless.dflash.drafter import Drafter
from logitless.dflash.objective import Outcome, block_loss, draw_anchors
from logitless.dflash.target import Model, Texts
from logitless.files import Format, Header, read_header, write_tensors

TRAINING = Format("logitless-dflash-training", 1)
STATE_NAME = "training.state"
_WARM_UP = 0.04
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Recipe:
    text: str  # a hash of it
    sequences: int
    prompt_tokens: int
    new_tokens: int
    temperature: tuple[float, ...]
    steps: int
    batch_size: int
    anchors: int
    learning_rate: float
    seed: int

    def rate(self, step: int) -> float:
        warm = math.ceil(_WARM_UP * self.steps)
        if step < warm:
            return self.learning_rate * (step + 1) / warm
        return self.learning_rate * (1 + math.cos(math.pi * (step - warm) / (self.steps - warm))) / 2


class Training:
    def __init__(self, model: Model, config: DrafterConfig, recipe: Recipe, texts: Texts) -> None:
        self.device = model.target.weight.device
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(recipe.seed)
            self.drafter = Drafter(config).to(self.device)
        self.steps_done = 0
        self._model, self._recipe, self._texts = model, recipe, Texts(*(t.to(self.device) for t in texts))
        parameters = list(self.drafter.parameters())
        self._optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0, fused=True)
        for parameter in parameters:  # made now, so that a checkpoint always has the same tensors
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self._optimizer.state[parameter] = moments | {"step": parameter.new_zeros(())}

    def step(self) -> Outcome:
        recipe, target = self._recipe, self._model.target
        epoch, place = divmod(self.steps_done, recipe.sequences // recipe.batch_size)
        order = torch.randperm(recipe.sequences, generator=self._generator(2 * epoch), device=self.device)
        chosen = order[place * recipe.batch_size :][: recipe.batch_size]
        texts = Texts(*(part[chosen] for part in self._texts))
        generator = self._generator(2 * self.steps_done + 1)
        starts = draw_anchors(texts, recipe.prompt_tokens, recipe.anchors, generator)
        taps = self._model.taps(texts.tokens, self.drafter.config.target_layer_ids)
        with torch.autocast(self.device.type, torch.bfloat16, target.drafting_dtype == torch.bfloat16):
            outcome = block_loss(self.drafter, target, texts, taps, starts)
        self._optimizer.zero_grad()
        outcome.loss.backward()
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        self._optimizer.param_groups[0]["lr"] = recipe.rate(self.steps_done)
        self._optimizer.step()
        self.steps_done += 1
        return Outcome(outcome.loss.detach(), outcome.kept)

    def _generator(self, stream: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(hash((self._recipe.seed, stream)))

    def check_finite(self) -> None:
        if not torch.nn.utils.get_total_norm(self.drafter.parameters()).isfinite():
            raise ValueError(f"training diverged by step {self.steps_done}: lower the learning rate")

    def save(self, path: Path) -> None:
        self.check_finite()
        details = {"step": self.steps_done, "settings": _settings(self.drafter.config, self._recipe)}
        write_tensors(path, self._tensors(), TRAINING, details)

    @classmethod
    def resumed(cls, model: Model, config: DrafterConfig, recipe: Recipe, path: Path) -> Self:
        header = read_header(path)
        step, stored = progress_of(header)
        for name, value in _settings(config, recipe).items():
            if stored.get(name) != value:
                raise ValueError(f"{path} was trained with {name} {stored.get(name)}, not {value}")
        tokens = torch.zeros(recipe.sequences, recipe.prompt_tokens + recipe.new_tokens, dtype=torch.int64)
        training = cls(model, config, recipe, Texts(tokens, tokens.new_zeros(recipe.sequences)))
        tensors = training._tensors()
        header.expect(tensors)
        for name, tensor in header.tensors().items():
            tensors[name].copy_(tensor)
        training.steps_done = step
        return training

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"texts.{name}": tensor for name, tensor in self._texts._asdict().items()}
        for name, parameter in self.drafter.named_parameters():
            tensors[name] = parameter.detach()
            tensors |= {f"{name}.{kind}": value for kind, value in self._optimizer.state[parameter].items()}
        return tensors


def progress_of(header: Header) -> tuple[int, dict[str, Any]]:
    """The steps that a checkpoint has taken, and its settings."""
    TRAINING.check(header.path, header.format, header.version)
    step, settings = header.details.get("step"), header.details.get("settings")
    if type(step) is not int or not isinstance(settings, dict):
        raise ValueError(f"{header.path} does not say its step and settings")
    return step, settings


def _settings(config: DrafterConfig, recipe: Recipe) -> dict[str, Any]:
    """As they read back from JSON."""
    settings = asdict(recipe) | asdict(config)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def spread_taps(depth: int, count: int) -> tuple[int, ...]:
    """The customary layers for a new drafter to tap. A shallow target's reach as far as they can."""
    first, last = (1, depth - 3) if depth >= 4 * count else (0, depth - 2)
    return tuple(sorted({round(first + index * (last - first) / (count - 1)) for index in range(count)}))
