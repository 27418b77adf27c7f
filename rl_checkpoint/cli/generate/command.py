"""`rl-checkpoint generate`: its flags, and the checks that run before any work starts."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.extras import require
from rl_checkpoint.cli.generate.backend import Backend
from rl_checkpoint.cli.generate.finished import FinishedSamples
from rl_checkpoint.cli.generate.job import Job, last_checkpoint
from rl_checkpoint.cli.generate.partial_output import partial_path
from rl_checkpoint.cli.generate.prompts import flags as prompt_flags
from rl_checkpoint.cli.generate.prompts.prompt_file import PromptFile
from rl_checkpoint.cli.generate.report import Report
from rl_checkpoint.cli.generate.run_identity import RunIdentity
from rl_checkpoint.cli.generate.watchdog import Watchdog
from rl_checkpoint.cli.output import check_writable
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.engines import DEFAULT_BATCH_SIZE, DEFAULT_RETRIES, Sampling
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.site.preemption import Preemption
from rl_checkpoint.site.profile import Profile, load_profile

_DEFAULT_DTYPE = "float32"
_SAMPLING_FLAGS = {
    "seed": "keys the sampling noise",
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
    prompt_flags.add_arguments(parser)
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
    for name, text in _SAMPLING_FLAGS.items():
        default = getattr(Sampling(), name)
        _option(group, f"--{name.replace('_', '-')}", default, text, type(default))
    group.add_argument("--stop", action="append", metavar="TEXT", help="ends a sample; may be repeated")
    group.add_argument(
        "--stop-token-ids", action="extend", nargs="+", type=int, metavar="ID", help="end a sample"
    )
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


def run(args: argparse.Namespace) -> int:
    profile = load_profile(args.profile)
    # Every library falls back on OMP_NUM_THREADS. If the user set it, the profile's more specific
    # variables would override that choice, so none of them is set.
    if "OMP_NUM_THREADS" not in os.environ:
        for name, value in profile.environment.items():
            os.environ.setdefault(name, value)
    preemption = Preemption(profile=profile)
    with closing(Report(as_json=args.json)) as report:

        def report_stop() -> None:
            report("stopped", reason=preemption.reason, status=preemption.exit_status)

        try:
            with preemption, Watchdog(preemption, report_stop) as watchdog:
                _generate(args, profile, preemption, watchdog, report)
        except SystemExit:
            if preemption.reason is None:
                raise
            with suppress(OSError):  # The same signal may have ended the program that reads the output.
                report_stop()
            return preemption.exit_status
    return 0


def _generate(
    args: argparse.Namespace, profile: Profile, preemption: Preemption, watchdog: Watchdog, report: Report
) -> None:
    """Runs the checks, fastest first, and opens the store for writing only when all have passed."""
    sampling = Sampling.from_dict({name: vars(args).get(name) for name in Sampling().to_dict()})
    for written in (args.out, partial_path(args.out)):
        if written.exists() and args.prompts.exists() and written.samefile(args.prompts):
            raise InvalidValueError(f"--out {args.out} would overwrite the prompts")
    if args.out.resolve() == Path(args.store).resolve():
        raise InvalidValueError("--out and --store must be different paths")
    _check_engine_flags(args)
    prompts = prompt_flags.read_prompts(args, report.warn_once)
    check_writable(args.out)
    flags = {"samples": args.samples, "max_new_tokens": args.max_new_tokens, "dtype": args.dtype}
    flags["server"] = args.server is not None
    finished = FinishedSamples(args.store, report.warn)
    identity = RunIdentity(args.store, prompts, finished, flags | sampling.to_dict(), args.model)
    last = last_checkpoint(args.store)
    identity.check(last)
    backend = _open_backend(args, prompts, report)
    job = Job(backend, prompts, finished, sampling, args.samples, args.max_new_tokens, preemption, report)
    if not identity.has_same_prompts:  # A restart does not wait for every prompt to be tokenized again.
        job.check_prompts()
    identity.fingerprint, identity.vocabulary = backend.fingerprint, backend.vocabulary
    identity.check(last)
    del last
    with Checkpointer(
        args.store, config=replace(profile.config, stream_every=args.stream_every)
    ) as checkpointer:
        job.run(checkpointer, identity, args.save_every, args.out, watchdog)


def _check_engine_flags(args: argparse.Namespace) -> None:
    """Refuses flags that the chosen engine would ignore, checks its extras, and fills in `--dtype`."""
    if args.server is None:
        foreign, why = ("tokenizer", "retries"), "needs --server"
        args.dtype = args.dtype or _DEFAULT_DTYPE
        require("transformers", "torch", "transformers")
    else:
        foreign, why = ("device", "dtype"), "is the server's to choose, and cannot go with --server"
        require("openai", "aiohttp")
    for name in foreign:
        if getattr(args, name) is not None:
            raise InvalidValueError(f"--{name} {why}")


def _open_backend(args: argparse.Namespace, prompts: PromptFile, report: Report) -> Backend:
    if args.server is not None:
        from rl_checkpoint.cli.generate.served_model import ServedModel

        has_text = args.stop or prompts.has_text
        return ServedModel(
            args.server,
            args.model,
            tokenizer=args.tokenizer or (args.model if has_text else None),
            batch_size=args.batch_size,
            retries=args.retries or DEFAULT_RETRIES,
            warn=report.warn_once,
        )
    from rl_checkpoint.cli.generate.local_model import LocalModel

    return LocalModel(
        args.model, dtype=args.dtype, device=args.device, batch_size=args.batch_size, warn=report.warn_once
    )
