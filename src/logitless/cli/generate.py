"""Stream a model's reply to a prompt, and print its speed."""

import argparse
import sys
import time
from typing import Any

import torch

from logitless.cli.loading import load_config, load_model, load_tokenizer
from logitless.cli.options import add_device, at_least, chosen_device
from logitless.dflash.storage import find_sidecar, open_drafter
from logitless.integrations import Report, patch
from logitless.integrations.taps import position_limit, sizes_of

_FILTERS = ("temperature", "top_k", "top_p", "min_p")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add, own = parser.add_argument, "(default: the model's own)"
    add("prompt", help="a user's message; for a model without a chat template, text to continue")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=at_least(1), default=256, help="(default: %(default)s)")
    add("--temperature", type=at_least(0, float, most=1e30), help=f"0 is greedy {own}")
    add("--top-k", type=at_least(0, most=2**31), help=f"0 keeps every token {own}")
    add("--top-p", type=at_least(0, float, most=1), help=own)
    add("--min-p", type=at_least(0, float, most=1), help=own)
    add("--seed", type=at_least(0, most=2**64 - 1), help="repeat a sampled reply")
    add("--report", action="store_true", help="print what the patch took over")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub name or a local folder")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="(default: the checkpoint's on a GPU, float32 on a CPU)",
    )
    drafting = parser.add_mutually_exclusive_group()
    drafting.add_argument(
        "--drafter", help="a DFlash drafter's folder, Hub name or sidecar (default: a local model's sidecar)"
    )
    drafting.add_argument("--no-drafter", action="store_true", help="ignore the model's sidecar")
    add_device(parser)


def patched_model(name: str, args: argparse.Namespace) -> tuple[Any, Report]:
    """The model as `add_model`'s options ask for it."""
    device = chosen_device(args.device)
    drafter = args.drafter if args.drafter is not None or args.no_drafter else find_sidecar(name)
    if drafter is not None:  # refused before the model's weights are read
        skeleton = open_drafter(drafter).skeleton
        sizes_of(load_config(name)).check(skeleton.config, skeleton.source)
    model = load_model(name, args.dtype or ("float32" if device.type == "cpu" else "auto"), device)
    return model, patch(model, drafter=drafter)


def run(args: argparse.Namespace) -> int:
    options = _options(args)
    tokenizer = load_tokenizer(args.model)
    prompt = _prompt_ids(tokenizer, args)
    if positions := position_limit(load_config(args.model)):
        if len(prompt) >= positions:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the model only {positions} positions")
        options["max_new_tokens"] = min(args.max_new_tokens, positions - len(prompt))
    model, report = patched_model(args.model, args)
    vocab = model.config.get_text_config().vocab_size
    if padding := list(range(len(tokenizer), vocab)):  # ids that stand for no text
        options["suppress_tokens"] = [*(model.generation_config.suppress_tokens or ()), *padding]
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)

    ids, streamer = torch.tensor([prompt], device=model.device), _TimedStreamer(tokenizer)
    model.generate(
        ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer, streamer=streamer, **options
    )
    print(streamer.summary(), file=sys.stderr)
    if args.report or report.stock_generations:
        print(report, file=sys.stderr)
    elif "drafts" in report.taken_over:
        print(*(line.strip() for line in report.generate_lines()[1:]), sep="\n", file=sys.stderr)
    return 0


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"max_new_tokens": args.max_new_tokens}
    if args.temperature == 0:
        return options | {"do_sample": False}
    filters = {name: value for name in _FILTERS if (value := getattr(args, name)) is not None}
    return options | filters | {"do_sample": True} if filters else options


def _prompt_ids(tokenizer: Any, args: argparse.Namespace) -> list[int]:
    from jinja2 import TemplateError

    try:
        args.prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError("the prompt is not valid UTF-8") from error
    if tokenizer.chat_template and not args.raw:
        message = {"role": "user", "content": args.prompt}
        try:
            return tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
        except TemplateError as error:
            raise ValueError(f"the chat template of {args.model} fails ({error}); --raw skips it") from error
    if not (ids := tokenizer(args.prompt, verbose=False)["input_ids"]):
        raise ValueError("the prompt is empty")
    return ids


class _TimedStreamer:
    def __init__(self, tokenizer: Any) -> None:
        from transformers import TextStreamer

        self._text = TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        self._times: list[float] = []  # the prompt's, then each token's
        self.end = self._text.end

    def put(self, tokens: torch.Tensor) -> None:
        self._times += [time.perf_counter()] * (tokens.numel() if self._times else 1)
        self._text.put(tokens)

    def summary(self) -> str:
        start, first, *later = self._times
        if not later:
            return f"1 token in {first - start:.2f} s: {1 / (first - start):.1f} tokens/s"
        rate = len(later) / (later[-1] - first)
        return f"{len(later) + 1} tokens: the first after {first - start:.2f} s, then {rate:.1f} tokens/s"
