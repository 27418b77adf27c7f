"""What all demos use: a temporary folder, child processes that report to the demo, and the final checks.

A demo runs its job in a child process, so that a real SIGKILL can end it. The child prints *events*: JSON
objects, one on each line, whose key "event" says what has happened.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_checkpoint.errors import CheckpointError

Event = dict[str, Any]
_TORCH_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields a folder for the demo's files, and removes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="rl-checkpoint-demo-") as name:
        # Every process that loads a model would otherwise leave torch's cache in the system's folder.
        os.environ[_TORCH_CACHE_VARIABLE] = os.path.join(name, "torch")
        try:
            yield Path(name)
        finally:
            del os.environ[_TORCH_CACHE_VARIABLE]


@contextmanager
def child_process(module: str, *arguments: str, **env: str) -> Iterator[subprocess.Popen[str]]:
    """Runs `python -m module` with `env` added to its environment. SIGKILL ends it when the block ends."""
    # On a small or busy machine, more threads are slower for a model of this size.
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **env}
    command = [sys.executable, "-m", module, *arguments]
    # In a process group of its own, the child does not get the terminal's Ctrl-C, and prints no traceback.
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, env=environment, process_group=0
    ) as child:
        try:
            yield child
        finally:
            child.kill()
            child.wait()


def report(event: str, **fields: object) -> None:
    """Prints an event. A child process calls this, and the demo reads it with `events_of`."""
    print(json.dumps({"event": event, **fields}), flush=True)


def events_of(child: subprocess.Popen[str]) -> Iterator[Event]:
    """Yields a child's events until it has exited. Other lines, which libraries print, are skipped."""
    assert child.stdout is not None
    for line in child.stdout:
        # A line with no end was being written when the child was killed.
        if line.startswith('{"event"') and line.endswith("\n"):
            yield json.loads(line)
    child.wait()


def print_checks(checks: Mapping[str, bool]) -> None:
    """Prints each claim with whether it holds, and raises `CheckpointError` unless all do."""
    print()
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':6} {claim}")
    if failed := [claim for claim, holds in checks.items() if not holds]:
        raise CheckpointError(f"the demo failed, since it is not true that {', or that '.join(failed)}")
