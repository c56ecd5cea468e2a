"""Train a drafter on the target's own continuations of a text."""

import argparse
import hashlib
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from logitless.bench.text import read_text
from logitless.cli.dflash.options import add_count, check_positions, prompts_from
from logitless.cli.loading import load_model, load_tokenizer
from logitless.cli.options import add_device, at_least, chosen_device
from logitless.dflash import DrafterConfig
from logitless.dflash.storage import CONFIG_NAME, WEIGHTS_NAME
from logitless.dflash.target import Model, Target, Texts
from logitless.dflash.training import STATE_NAME, Recipe, Training, spread_taps
from logitless.integrations.taps import TappedModel

_REPORT_EVERY = 20  # steps. Reading a loss waits for the device.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", required=True, help="UTF-8 text to draw prompts from")
    add("--out", type=Path, default=Path("drafter"), metavar="FOLDER", help="(default: %(default)s)")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, with the same options")
    add_count(parser, "--save-every", 500, "steps between checkpoints")
    add_device(parser)

    data = parser.add_argument_group("data")
    add_count(data, "--sequences", 8192, "continuations to make")
    add_count(data, "--prompt-tokens", 32, "tokens of the text that open each", least=2)
    add_count(data, "--new-tokens", 224, "tokens that the target adds", least=2)
    add_count(data, "--generation-batch", 256, "continuations made at once")
    data.add_argument(
        "--temperature",
        type=at_least(0, float),
        nargs="+",
        default=[0.0],
        metavar="T",
        help="of the continuations, which are shared evenly among several (default: 0, greedy)",
    )

    shape = parser.add_argument_group("drafter")
    add_count(shape, "--layers", 2, "depth")
    add_count(shape, "--block", 8, "rows of a block, anchor included", least=2)
    add_count(shape, "--selector-rank", 64, "0 gives the first DFlash, with no selector or convolutions", 0)
    shape.add_argument("--mlp-width", type=at_least(1), metavar="N", help="(default: 3 times the width)")
    shape.add_argument("--taps", type=int, nargs="+", metavar="LAYER", help="(default: spread evenly)")

    steps = parser.add_argument_group("optimizer")
    add_count(steps, "--steps", 2000, "AdamW steps")
    add_count(steps, "--batch-size", 32, "continuations in a step")
    add_count(steps, "--anchors", 64, "blocks drawn from each")
    add_count(steps, "--seed", 0, "of the prompts, weights and draws", least=0)
    steps.add_argument(
        "--learning-rate", type=at_least(0, float), default=1e-3, metavar="R", help="(default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    device, text, state = chosen_device(args.device), read_text(args.text), args.out / STATE_NAME
    _check_request(args, state)
    given: dict[str, Any] = vars(args) | {"text": hashlib.sha256(text.encode()).hexdigest()[:16]}
    given["temperature"] = tuple(args.temperature)
    recipe = Recipe(**{field.name: given[field.name] for field in fields(Recipe)})
    tokenizer = load_tokenizer(args.target)
    prompts = prompts_from(text, tokenizer, args.sequences, args.prompt_tokens, args.seed)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = TappedModel(load_model(args.target, dtype, device))
    config = _config(args, model.target, tokenizer)
    try:
        if args.resume:
            training = Training.resumed(model, config, recipe, state)
        else:
            args.out.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before the long part
            training = Training(model, config, recipe, _continuations(model, prompts.to(device), args))
            training.save(state)
        _train(training, args, state)
    except KeyboardInterrupt:
        print(f"Interrupted.{' --resume goes on from the last checkpoint.' if state.exists() else ''}")
        return 130
    training.check_finite()
    training.drafter.converted(torch.device("cpu"), torch.bfloat16).save_pretrained(args.out)
    state.unlink()
    print(f"Wrote {args.out}: {sum(p.numel() for p in training.drafter.parameters()):,} parameters")
    return 0


def _check_request(args: argparse.Namespace, state: Path) -> None:
    if args.resume and not state.is_file():
        raise ValueError(f"there is nothing to resume: {state} does not exist")
    if not args.resume and state.exists():
        raise ValueError(f"{args.out} holds an unfinished run: pass --resume, or another --out")
    if not args.resume and any((args.out / name).exists() for name in (CONFIG_NAME, WEIGHTS_NAME)):
        raise ValueError(f"{args.out} already holds a model: pass another --out")
    if args.sequences < max(args.batch_size, len(args.temperature)):
        raise ValueError(f"--sequences {args.sequences} is too few for --batch-size and --temperature")
    check_positions(args.target, args.prompt_tokens + args.new_tokens, "--prompt-tokens and --new-tokens")


def _config(args: argparse.Namespace, target: Target, tokenizer: Any) -> DrafterConfig:
    vocab, dim = target.weight.shape
    width = 128 if dim >= 2048 else 64
    heads = max(1, dim // width)
    # Any row of the table can stand for "unknown", but a special token's is not also a word.
    mask = next(i for i in (tokenizer.mask_token_id, tokenizer.eos_token_id, 0) if i is not None)
    second = {
        "conv_kernel_size": 2,
        "conv_group_size": math.gcd(dim, 16),
        "selector_rank": args.selector_rank,
        "selector_top_k": min(16, vocab),
    }
    config = DrafterConfig(
        hidden_size=dim,
        intermediate_size=args.mlp_width or 3 * dim,
        num_hidden_layers=args.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // next(sharing for sharing in (4, 3, 2, 1) if heads % sharing == 0),
        head_dim=width,
        vocab_size=vocab,
        num_target_layers=target.depth,
        target_layer_ids=args.taps or spread_taps(target.depth, max(3, args.layers)),
        mask_token_id=mask,
        rope_theta=1e4,
        block_size=args.block,
        target_fingerprint=target.fingerprint(),
        **second if args.selector_rank else {},
    )
    target.check(config, "a drafter as wide as the head")
    return config


def _continuations(model: Model, prompts: torch.Tensor, args: argparse.Namespace) -> Texts:
    from tqdm import tqdm

    torch.manual_seed(args.seed)
    parts = []
    with tqdm(total=len(prompts), desc="continuing", unit="text") as progress:
        for temperature, share in zip(
            args.temperature, prompts.tensor_split(len(args.temperature)), strict=True
        ):
            for batch in share.split(args.generation_batch):
                parts.append(model.continued(batch, args.new_tokens, temperature))
                progress.update(len(batch))
    texts = Texts(*map(torch.cat, zip(*parts, strict=True)))
    if texts.lengths.max() < args.prompt_tokens + 2:
        raise ValueError(f"{args.target} ends every prompt at once, which leaves nothing to learn")
    return texts


def _train(training: Training, args: argparse.Namespace, state: Path) -> None:
    from tqdm import tqdm

    recent = []
    with tqdm(total=args.steps, initial=training.steps_done, desc="training", unit="step") as progress:
        while training.steps_done < args.steps:
            recent.append(torch.stack(training.step()))
            if len(recent) == _REPORT_EVERY or training.steps_done == args.steps:
                training.check_finite()
                loss, kept = torch.stack(recent).mean(0).tolist()
                progress.set_postfix_str(f"loss {loss:.3f}, plain drafts kept {kept:.2f}", refresh=False)
                recent.clear()
            if training.steps_done % args.save_every == 0:
                training.save(state)
            progress.update()
