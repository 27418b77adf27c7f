"""The flags of `rl-checkpoint generate`."""

import argparse
import io
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from rl_checkpoint.cli.report import Report
from rl_checkpoint.cli.terminal import require
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.engines import DEFAULT_BATCH_SIZE, DEFAULT_RETRIES, Sampling
from rl_checkpoint.engines.sampling import LOGPROBS_MODES
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.identity import Settings
from rl_checkpoint.generate.prompts.rows import ReadOptions
from rl_checkpoint.generate.run import generate
from rl_checkpoint.generate.samples import OUTPUT_KEYS

_DEFAULT_DTYPE = "float32"
_SAMPLING_FLAGS = {
    "temperature": "0 is greedy",
    "top_k": "sample among this many best tokens; 0 is off",
    "top_p": "sample among the best tokens that hold this much probability",
    "repetition_penalty": "weakens tokens seen in the prompt or the response; 1 is off",
    "presence_penalty": "taken off the logit of a token already generated",
    "frequency_penalty": "the same, for each time that it was generated",
    "min_tokens": "tokens that must come before a sample may stop",
}


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "generate",
        help="generate for a file of prompts; run it again after a kill, and it continues",
        description="Generates for a file of prompts, and checkpoints while decoding goes on. "
        "Run it again after any kill, and it continues from the saved tokens.",
    )
    parser.set_defaults(run=run)
    add_prompt_flags(parser)
    parser.add_argument(
        "--model",
        required=True,
        metavar="NAME",
        help="a Hugging Face model's name or folder, or its name on --server",
    )
    parser.add_argument("--store", required=True, metavar="DIR", help="where this run's checkpoints go")
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="FILE",
        help="JSON lines, written at the end; FILE.partial grows meanwhile",
    )
    _option(parser, "--samples", 1, "samples for each prompt", _positive(int))
    _option(parser, "--max-new-tokens", 256, "for prompts that set none", _positive(int))
    _option(parser, "--save-every", 5.0, "time between checkpoints", _positive(float), "SECONDS")
    streaming = "time between writes of new tokens, which is all that a kill costs"
    _option(parser, "--stream-every", STREAM_EVERY, streaming, _positive(float), "SECONDS")
    parser.add_argument(
        "--profile",
        metavar="NAME",
        help="a site profile's name or file (default: $RL_CHECKPOINT_PROFILE, else this host's)",
    )
    parser.add_argument("--json", action="store_true", help="report progress as JSON lines on stdout")
    _add_sampling(parser.add_argument_group("sampling"))
    engine = parser.add_argument_group("engine")
    _option(engine, "--batch-size", DEFAULT_BATCH_SIZE, "samples decoding at once", _positive(int))
    engine.add_argument("--device", help="a torch device (default: cuda if there is one, else cpu)")
    engine.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help=f"in 16 bits, a resumed sample may go on differently (default: {_DEFAULT_DTYPE})",
    )
    _add_server(parser.add_argument_group("server"))


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    kinds = "JSON lines, JSON or CSV, compressed or not; Parquet; or a saved Hugging Face dataset"
    parser.add_argument("prompts", type=Path, metavar="PROMPTS", help=kinds)
    group = parser.add_argument_group("prompts")
    add = group.add_argument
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
    final = group.add_mutually_exclusive_group()
    for choice, text in [("continue", "continue it"), ("drop", "generate in its place")]:
        final.add_argument(
            f"--{choice}-final-message",
            action="store_const",
            const=choice,
            dest="final_message",
            help=f"if the last message is the assistant's, {text}",
        )
    add("--encoding", type=_encoding, metavar="NAME", help="such as cp1252 or utf-16 (default: UTF-8)")
    add("--no-quotes", action="store_true", help="double quotes in a CSV or TSV file are part of the text")


def _add_server(group: Any) -> None:
    group.add_argument(
        "--server",
        metavar="URL",
        help="an OpenAI-compatible server, such as http://localhost:8000/v1; its key is $OPENAI_API_KEY",
    )
    group.add_argument(
        "--tokenizer", metavar="NAME", help="for text in and out (default: --model's, if the input needs one)"
    )
    group.add_argument(
        "--retries",
        type=_positive(int),
        metavar="N",
        help=f"of a request, while that brings no new token (default: {DEFAULT_RETRIES})",
    )


def _add_sampling(group: Any) -> None:
    group.add_argument(
        "--seed", type=int, metavar="N", help="keys the sampling noise (default: the store's, else a new one)"
    )
    for name, text in _SAMPLING_FLAGS.items():
        default = getattr(Sampling(), name)
        _option(group, f"--{name.replace('_', '-')}", default, text, type(default))
    group.add_argument("--stop", action="append", metavar="TEXT", help="ends a sample; may be repeated")
    group.add_argument(
        "--stop-token-ids", action="extend", nargs="+", type=int, metavar="ID", help="end a sample"
    )
    group.add_argument("--logprobs-mode", choices=LOGPROBS_MODES, help="which log-probs (default: raw)")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the model's end token")


def _option(group: Any, flag: str, default: float, text: str, parse: Any, metavar: str | None = None) -> None:
    metavar = metavar or ("N" if isinstance(default, int) else "X")
    group.add_argument(
        flag, type=parse, default=default, metavar=metavar, help=f"{text} (default: %(default)s)"
    )


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not 0 < value < 2**32:
            noun = "an integer" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {noun} above 0 and below 2**32, not {text!r}")
        return value

    return parse


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding that Python knows") from None
    return name


def read_options(args: argparse.Namespace) -> ReadOptions:
    carry: dict[str, str] = {}
    for flag in args.carry:
        key, _, name = flag.partition("=")
        name = name or key
        if name in OUTPUT_KEYS or carry.setdefault(name, key) != key:
            raise InvalidValueError(f"the output already has a key {name!r}: use --carry {key}=NAME")
    quotes = not args.no_quotes
    return ReadOptions(
        args.prompt_key, args.id_key, carry, args.chat, quotes, args.final_message, args.encoding
    )


def run(args: argparse.Namespace) -> int:
    if args.server is None:
        _refuse_flags(args, ["tokenizer", "retries"], "needs --server")
        require("transformers", "torch", "transformers")
        args.dtype = args.dtype or _DEFAULT_DTYPE
    else:
        _refuse_flags(args, ["device", "dtype"], "is the server's to choose, and cannot go with --server")
        require("openai", "aiohttp", "msgspec")
    args.sampling = Sampling.from_dict({field.name: vars(args).get(field.name) for field in fields(Sampling)})
    args.reading = read_options(args)
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    with closing(Report(as_json=args.json)) as report:
        return generate(settings, report)


def _refuse_flags(args: argparse.Namespace, names: list[str], why: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise InvalidValueError(f"--{name} {why}")
