"""`rl-checkpoint generate`: turns its flags into settings for the job in `rl_checkpoint.generate`."""

import argparse
import io
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from rl_checkpoint.cli.terminal import EventPrinter, require
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.engines import DEFAULT_BATCH_SIZE, DEFAULT_RETRIES, Sampling
from rl_checkpoint.engines.sampling import LOGPROBS_MODES
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.identity import GenerateSettings
from rl_checkpoint.generate.prompts.rows import ReadOptions
from rl_checkpoint.generate.run import generate
from rl_checkpoint.generate.samples import OUTPUT_KEYS

_DEFAULT_DTYPE = "float32"
_SAMPLING_FLAGS = {
    "temperature": "divides the logits before sampling; 0 is greedy",
    "top_k": "sample only among this many likeliest tokens; 0 is off",
    "top_p": "sample only among the likeliest tokens that hold this much probability; 1 is off",
    "repetition_penalty": "above 1, makes tokens of the prompt or the response less likely; 1 is off",
    "presence_penalty": "subtracted from the logit of each token that the response already has",
    "frequency_penalty": "subtracted from a token's logit for each time that the response has it",
    "min_tokens": "how many tokens a sample must have before it may stop",
}


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds the command and its flags to the parser."""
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
        help="a Hugging Face model's name or folder, or the model's name on --server (required)",
    )
    parser.add_argument(
        "--store",
        required=True,
        metavar="DIR",
        help="where this run's checkpoints go: a directory, or a URL such as s3://bucket/prefix (required)",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="FILE",
        help="gets one JSON line for each sample, at the end; FILE.partial grows until then (required)",
    )
    _option(parser, "--samples", 1, "how many samples to generate for each prompt", _positive(int))
    _option(
        parser, "--max-new-tokens", 256, "the most tokens in a sample, unless its row says", _positive(int)
    )
    _option(parser, "--save-every", 5.0, "the time between checkpoints", _positive(float), "SECONDS")
    streaming = "the time between saves of new tokens; a kill loses only the tokens since the last"
    _option(parser, "--stream-every", STREAM_EVERY, streaming, _positive(float), "SECONDS")
    parser.add_argument(
        "--profile",
        metavar="NAME",
        help="the name or file of a site profile, which holds a cluster's scheduler and thread settings "
        "(default: $RL_CHECKPOINT_PROFILE, else this host's)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="report progress as JSON lines on stdout (default: a bar on stderr)",
    )
    _add_sampling(parser.add_argument_group("sampling"))
    engine = parser.add_argument_group("engine")
    _option(
        engine, "--batch-size", DEFAULT_BATCH_SIZE, "how many samples are decoded at once", _positive(int)
    )
    engine.add_argument(
        "--device", help="the torch device of a local model (default: cuda if there is one, else cpu)"
    )
    engine.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the precision of a local model; in 16 bits, rounding can make a resumed sample differ from an "
        f"uninterrupted one (default: {_DEFAULT_DTYPE})",
    )
    _add_server(parser.add_argument_group("server"))


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the prompts file, and the flags that `read_options` reads."""
    kinds = "JSON lines, JSON, CSV or TSV, compressed or not; Parquet; Arrow; or a saved Hugging Face dataset"
    parser.add_argument("prompts", type=Path, metavar="PROMPTS", help=f"the file of prompts: {kinds}")
    group = parser.add_argument_group(
        "prompts", "A KEY is a row's key or column, or a path with dots such as extra_info.index or turns.0."
    )
    add = group.add_argument
    add(
        "--prompt-key",
        action="append",
        default=[],
        metavar="KEY",
        help="the key that holds the prompt; if repeated, a blank line joins the texts (default: prompt, "
        "messages, prompt_ids or conversations)",
    )
    add("--id-key", metavar="KEY", help="the key that holds the row's id (default: id, else the row's index)")
    add(
        "--rows-key",
        metavar="KEY",
        help="the key that holds the list of rows, if the file is one object around them (default: none)",
    )
    add(
        "--carry",
        action="append",
        default=[],
        metavar="KEY[=NAME]",
        help="copy this key into the output, under NAME if given; may be repeated (default: none)",
    )
    add(
        "--chat",
        action="store_true",
        help="put plain text through the chat template, as a user's message (default: send it as it is)",
    )
    add(
        "--template-again",
        action="store_true",
        help="apply the chat template even to a user's message that looks like a whole templated prompt "
        "(default: refuse such a row)",
    )
    final = group.add_mutually_exclusive_group()
    for choice, text in [("continue", "continue it"), ("drop", "generate in its place")]:
        final.add_argument(
            f"--{choice}-final-message",
            action="store_const",
            const=choice,
            dest="final_message",
            help=f"if the last message is the assistant's, {text} (default: write another after it)",
        )
    add(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="the encoding of a JSON or CSV file, such as cp1252 or utf-16 (default: UTF-8)",
    )
    add(
        "--no-header",
        action="store_true",
        help="a CSV or TSV file has no header, so its columns are named 0, 1 and so on (default: it has one)",
    )
    add(
        "--no-quotes",
        action="store_true",
        help="double quotes in a CSV or TSV file are part of the text (default: they may enclose a cell)",
    )


def _add_server(group: Any) -> None:
    group.add_argument(
        "--server",
        metavar="URL",
        help="generate on this OpenAI-compatible server, such as http://localhost:8000/v1, with the key in "
        "$OPENAI_API_KEY (default: load the model in this process)",
    )
    group.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="the Hugging Face name or folder of the served model's tokenizer (default: --model, if a prompt "
        "is text or --stop is given)",
    )
    group.add_argument(
        "--retries",
        type=_positive(int),
        metavar="N",
        help=f"how often in a row a request is retried without a new token (default: {DEFAULT_RETRIES})",
    )


def _add_sampling(group: Any) -> None:
    group.add_argument(
        "--seed", type=int, metavar="N", help="the seed for sampling (default: the store's, else a new one)"
    )
    for name, text in _SAMPLING_FLAGS.items():
        default = getattr(Sampling(), name)
        _option(group, f"--{name.replace('_', '-')}", default, text, type(default))
    group.add_argument(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end a sample at this text; may be repeated (default: none)",
    )
    group.add_argument(
        "--stop-token-ids",
        action="extend",
        nargs="+",
        type=int,
        metavar="ID",
        help="end a sample at any of these tokens (default: only at the model's end token)",
    )
    group.add_argument(
        "--logprobs-mode",
        choices=LOGPROBS_MODES,
        help="which log-probs to record: raw are the model's own, tempered come after penalties and "
        "temperature, and processed after top-k and top-p too (default: raw)",
    )
    group.add_argument(
        "--ignore-eos", action="store_true", help="go on past the model's end token (default: stop)"
    )


def _option(group: Any, flag: str, default: float, text: str, parse: Any, metavar: str | None = None) -> None:
    """Adds a flag that takes a number, with its default at the end of its help."""
    metavar = metavar or ("N" if isinstance(default, int) else "X")
    group.add_argument(
        flag, type=parse, default=default, metavar=metavar, help=f"{text} (default: %(default)s)"
    )


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """Returns a parser of a flag's value that accepts only a positive number of this kind."""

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
    """Returns what the flags say about the prompts file. Raises if two output keys would share a name."""
    carry: dict[str, str] = {}
    for flag in args.carry:
        key, _, name = flag.partition("=")
        name = name or key
        if name in OUTPUT_KEYS or carry.setdefault(name, key) != key:
            raise InvalidValueError(f"the output already has a key {name!r}: use --carry {key}=NAME")
    return ReadOptions(
        prompt_keys=args.prompt_key,
        id_key=args.id_key,
        rows_key=args.rows_key,
        carry=carry,
        chat=args.chat,
        template_again=args.template_again,
        final_message=args.final_message,
        header=not args.no_header,
        quotes=not args.no_quotes,
        encoding=args.encoding,
    )


def run(args: argparse.Namespace) -> int:
    """Runs the job, and returns the exit status."""
    if args.server is None:
        _refuse_flags(args, ["tokenizer", "retries"], "needs --server")
        require("transformers", "torch", "transformers")
        args.dtype = args.dtype or _DEFAULT_DTYPE
    else:
        _refuse_flags(args, ["device", "dtype"], "is the server's to choose, and cannot go with --server")
        require("openai", "aiohttp", "msgspec")
    args.sampling = Sampling.from_dict({field.name: vars(args).get(field.name) for field in fields(Sampling)})
    args.reading = read_options(args)
    settings = GenerateSettings(
        **{field.name: getattr(args, field.name) for field in fields(GenerateSettings)}
    )
    with closing(EventPrinter(as_json=args.json)) as report:
        return generate(settings, report)


def _refuse_flags(args: argparse.Namespace, names: list[str], why: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise InvalidValueError(f"--{name} {why}")
