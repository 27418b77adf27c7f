"""The flags of `generate` that say how to read its prompts."""

import argparse
import io
from collections.abc import Callable
from pathlib import Path

from rl_checkpoint.cli.generate.prompts.prompt import OUTPUT_KEYS
from rl_checkpoint.cli.generate.prompts.prompt_file import PromptFile
from rl_checkpoint.cli.generate.prompts.rows import Choices
from rl_checkpoint.errors import InvalidValueError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "JSON lines, JSON or CSV, compressed or not; Parquet; or a saved Hugging Face dataset"
    parser.add_argument("prompts", type=Path, metavar="PROMPTS", help=kinds)
    group = parser.add_argument_group("prompts")
    add, final = group.add_argument, group.add_mutually_exclusive_group()
    add(
        "--prompt-key",
        action="append",
        default=[],
        metavar="KEY",
        help="holds the prompt; if repeated, the texts are joined (default: prompt, messages or prompt_ids)",
    )
    add("--id-key", metavar="KEY", help="holds the id (default: id, else the row's index)")
    add(
        "--carry",
        action="append",
        default=[],
        metavar="KEY[=NAME]",
        help="is copied into the output, under NAME if given; may be repeated",
    )
    add("--chat", action="store_true", help="put plain text through the chat template, as a user's message")
    for choice, text in [("continue", "continue it"), ("drop", "generate in its place")]:
        final.add_argument(
            f"--{choice}-final-message",
            action="store_const",
            const=choice,
            dest="final_message",
            help=f"if the last message is the assistant's, {text}",
        )
    add(
        "--encoding", type=_encoding, metavar="NAME", help="such as cp1252 (default: UTF-8, UTF-16 or UTF-32)"
    )
    add("--no-quotes", action="store_true", help="double quotes in a CSV or TSV file are part of the text")


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding that Python knows") from None
    return name


def read_prompts(args: argparse.Namespace, warn: Callable[[str], None]) -> PromptFile:
    carry: dict[str, str] = {}
    for flag in args.carry:
        key, _, name = flag.partition("=")
        if (name := name or key) in OUTPUT_KEYS or carry.setdefault(name, key) != key:
            raise InvalidValueError(f"the output already has a key {name!r}: use --carry {key}=NAME")
    choices = Choices(args.prompt_key, args.id_key, carry, args.chat, not args.no_quotes, args.final_message)
    return PromptFile(args.prompts, choices, args.encoding, warn)
