"""`rl-checkpoint demo`: its flags, and the choice between its demos."""

import argparse
from typing import Any

from rl_checkpoint.cli import serve
from rl_checkpoint.cli.demo import local
from rl_checkpoint.cli.terminal import require

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_NEW_TOKENS = 64


def register(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "demo",
        help="kill a real generation, continue it, and compare with an uninterrupted run",
        description=f"Runs `generate` on {_MODEL} on the CPU, sends it SIGKILL in mid-generation, "
        "restarts it, and compares with an uninterrupted run. The status is 0 only if the tokens are "
        "identical and no saved token was generated again.",
    )
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument(
        "--gateway", action="store_true", help="kill `serve` and its server under a client that streams"
    )
    ways.add_argument(
        "--ray", action="store_true", help="kill a worker and then the trainer, on a Ray cluster on loopback"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.gateway:
        require("transformers", "torch", "transformers")
        require("gateway", *serve.MODULES)
        from rl_checkpoint.cli.demo import gateway

        return gateway.run_demo(_MODEL, _MAX_NEW_TOKENS)
    if not args.ray:
        return local.run_demo(_MODEL, _MAX_NEW_TOKENS)
    require("ray", "ray")
    from rl_checkpoint.cli.demo import on_ray

    return on_ray.run_demo(_MODEL, _MAX_NEW_TOKENS)
