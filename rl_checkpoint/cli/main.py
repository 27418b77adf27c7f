"""The entry point. Each command's module has `register`, and imports nothing heavy until it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from rl_checkpoint.cli import demo, generate
from rl_checkpoint.cli.report import one_line
from rl_checkpoint.errors import CheckpointError

_COMMANDS = (generate, demo)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    parser = _Parser(
        prog="rl-checkpoint",
        description="Checkpoint generations while they decode, and continue them token for token.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('rl-checkpoint')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (CheckpointError, OSError) as error:
        print(f"rl-checkpoint: error: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("rl-checkpoint: interrupted", file=sys.stderr)
        return 130
