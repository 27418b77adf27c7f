"""The entry point of `rl-checkpoint`: parses the command line, and turns errors into one line and a status.

Each command's module has a function `register`, which adds its parser. Those modules import nothing heavy,
such as torch or Ray, until their command runs.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from rl_checkpoint.cli import generate, profile, serve
from rl_checkpoint.cli.demo import command as demo
from rl_checkpoint.cli.inspect import command as inspect
from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.cli.tune import command as tune
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.store.reader import NoStoreError

_COMMANDS = (serve, generate, demo, inspect, profile, tune)
_EXTRAS = {"pyarrow": "[parquet]", "transformers": "[transformers]", "jinja2": "[transformers]"}
"""The extras of the modules that `generate` needs only for some prompts files."""


class _OneLineParser(argparse.ArgumentParser):
    """Reports bad usage in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _OneLineParser(
        prog="rl-checkpoint",
        description="Checkpoint generations while they decode, and continue them token for token.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('rl-checkpoint')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command.

    Args:
        argv: The arguments after the program's name. The default is those of this process.

    Returns:
        The exit status. After an error it is 1, unless the command's parser has set another as the default
        of `failure`. It is 2 where there is no store, 130 after Ctrl-C, and 141 after a closed pipe.

    Raises:
        SystemExit: After `--help` or `--version`, and with status 2 on bad usage.
    """
    args = argparse.Namespace(failure=1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _parser().parse_args(argv, args)
            return int(args.run(args))
        finally:
            _flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does, which needs no message. Shells report SIGPIPE as 141.
        return 141
    except KeyboardInterrupt:
        _print_error("interrupted")
        return 130
    except Exception as error:
        if os.environ.get("RL_CHECKPOINT_TRACEBACK"):
            raise
        _print_error(f"error: {_explain(error)}")
        return 2 if isinstance(error, NoStoreError) else int(args.failure)


def _flush() -> None:
    """Flushes stdout. If that fails, the rest is discarded, or Python would fail again at exit."""
    try:
        print(end="", flush=True)
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise


def _print_error(text: str) -> None:
    with suppress(OSError):
        print(f"rl-checkpoint: {one_line(text)}", file=sys.stderr)


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    if isinstance(error, CheckpointError | OSError):
        return str(error)
    if isinstance(error, ImportError):
        extra = _EXTRAS.get(str(error.name).partition(".")[0], "that this command needs")
        return f"{error}: install rl-checkpoint with the extra {extra}"
    return f"{type(error).__name__}: {error} (RL_CHECKPOINT_TRACEBACK=1 shows where)"
