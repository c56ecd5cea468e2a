"""The drafter: a small transformer that sees earlier text only through a target's layer outputs."""

import copy
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitless.dflash.config import DrafterConfig, Visibility
from logitless.dflash.layers import Layer, Norm, Projection, Rotation, Selector
from logitless.dflash.target import Target

KeysAndValues = Sequence[tuple[Tensor, Tensor]]  # for each layer, `[batch, key heads, positions, head width]`


class Drafter(nn.Module):
    """A DFlash or DFlash 2 drafter. It has no embedding table or head: it borrows its target's."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        dim, rank = config.hidden_size, config.selector_rank
        self.config = config
        self.source = "the drafter"  # what errors call it
        self.fc = Projection(len(config.target_layer_ids) * dim, dim)
        self.hidden_norm, self.norm = Norm(dim, config.rms_norm_eps), Norm(dim, config.rms_norm_eps)
        self.layers: Sequence[Layer] = nn.ModuleList(  # type: ignore[assignment]
            Layer(config) for _ in range(config.num_hidden_layers)
        )
        self.candidate_selector = Selector(config.vocab_size, dim, rank) if rank else None

    @staticmethod
    def from_pretrained(name: str | PathLike[str], *, device: torch.device | str = "cpu") -> "Drafter":
        """Read a folder in the published layout, a repository of the Hugging Face Hub, or a sidecar."""
        from logitless.dflash.storage import open_drafter

        return open_drafter(name).load(device)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors` in the published layout."""
        from logitless.dflash.storage import save_checkpoint

        save_checkpoint(self, Path(folder))

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def projections(self) -> Iterator[tuple[str, Projection]]:
        return ((name, module) for name, module in self.named_modules() if isinstance(module, Projection))

    def converted(self, device: torch.device, dtype: torch.dtype) -> "Drafter":
        """A frozen copy, which shares the tensors that need no conversion."""
        tensors = {id(p): nn.Parameter(p.detach().to(device, dtype), False) for p in self.parameters()}
        return copy.deepcopy(self, tensors | {id(buffer): buffer.to(device) for buffer in self.buffers()})

    def beside(self, target: Target) -> "Drafter":
        """A frozen copy on the target's device, in a safe dtype. A drafter for another model is refused."""
        target.check(self.config, self.source)
        return self.converted(target.weight.device, target.drafting_dtype)

    def features(self, taps: Tensor) -> Tensor:
        """What every layer reads of `[batch, rows, taps * dim]` outputs of the target."""
        return self.hidden_norm(self.fc(taps.to(self.dtype)))

    def keys_and_values(self, taps: Tensor, positions: Tensor) -> KeysAndValues:
        features, rotate = self.features(taps), Rotation.at(positions, self.config)
        return [layer.self_attn.keys_and_values(features, rotate) for layer in self.layers]

    def forward(self, context: KeysAndValues, embedding: Tensor, anchors: Tensor, starts: Tensor) -> Tensor:
        """The normed rows `[batch, blocks, block size, dim]`. Row j > 0 predicts position `start + j`.

        Each block opens with its token of `anchors` at its position of `starts`, both `[batch, blocks]`.
        It sees the context before that position, and itself.
        """
        config = self.config
        tokens = F.pad(anchors[..., None], (0, config.block_size - 1), value=config.mask_token_id)
        rows = F.embedding(tokens, embedding).to(self.dtype) * config.input_embedding_scale
        positions = (starts[..., None] + torch.arange(config.block_size, device=starts.device)).flatten(1)
        rotate = Rotation.at(positions, config)
        rules = [config.visibility(index) for index in range(len(self.layers))]
        masks = {rule: _visible(starts, positions, context[0][0].shape[2], rule) for rule in set(rules)}
        for layer, seen, rule in zip(self.layers, context, rules, strict=True):
            rows = layer(rows, rotate, seen, masks[rule])
        return self.norm(rows)


def _visible(starts: Tensor, positions: Tensor, slots: int, rule: Visibility) -> Tensor:
    """`[batch, rows, slots + rows]`: which of the context's keys, and then the blocks', each row sees."""
    batch, rows = positions.shape
    context = torch.arange(slots, device=starts.device)
    blocks = torch.arange(rows, device=starts.device) // (rows // starts.shape[1])
    own = (blocks[:, None] == blocks).expand(batch, -1, -1)
    visible = torch.cat([context < starts[:, blocks, None], own], 2)
    queries, keys = positions[..., None], torch.cat([context.expand(batch, -1), positions], 1)[:, None]
    if rule.causal:
        visible &= keys <= queries
    if rule.window:
        visible &= (keys > queries - rule.window) & (keys < queries + rule.window)
    return visible
