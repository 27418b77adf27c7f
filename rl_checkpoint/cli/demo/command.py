"""The flags of `rl-checkpoint demo`, and the choice among its demos.

The demos that import an optional library are imported only once that library is known to be installed, so
that a missing extra is reported by its name.
"""

import argparse
import signal
from typing import Any

from rl_checkpoint.cli import serve
from rl_checkpoint.cli.demo import generation, training
from rl_checkpoint.cli.terminal import require

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_NEW_TOKENS = 64


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds the command `demo` and its flags to the command line."""
    parser = commands.add_parser(
        "demo",
        help="kill a small training run some steps after its save, and watch it catch up",
        description=f"Trains {_MODEL} on the CPU, kills the job with SIGKILL some steps after its last "
        "save, restarts it, and counts the tokens that were generated twice. Each flag shows another "
        "kind of job instead. The status is 0 only if all of the demo's checks hold.",
    )
    demos = parser.add_mutually_exclusive_group()
    demos.add_argument(
        "--generate", action="store_true", help="kill `generate`, and compare with an uninterrupted run"
    )
    demos.add_argument(
        "--gateway", action="store_true", help="kill `serve` and its server under a client that streams"
    )
    demos.add_argument(
        "--ray", action="store_true", help="kill a worker and then the trainer, on a Ray cluster on loopback"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Runs the demo that the flags choose, and returns 0. A demo that fails raises `CheckpointError`."""
    require("transformers", "torch", "transformers")
    # SIGTERM acts as Ctrl-C, so that the demo still ends its processes and removes its folder.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run_chosen_demo(args)
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return 0


def _run_chosen_demo(args: argparse.Namespace) -> None:
    if args.generate:
        generation.run_demo(_MODEL, _MAX_NEW_TOKENS)
    elif args.gateway:
        require("gateway", *serve.MODULES)
        from rl_checkpoint.cli.demo import gateway

        gateway.run_demo(_MODEL, _MAX_NEW_TOKENS)
    elif args.ray:
        require("ray", "ray")
        from rl_checkpoint.cli.demo import on_ray

        on_ray.run_demo(_MODEL, _MAX_NEW_TOKENS)
    else:
        training.run_demo(_MODEL)
