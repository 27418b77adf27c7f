"""Timed cuts in writer processes, in a scratch folder of their own.

Invariant: nothing is written or deleted outside the scratch folder, and it is removed only once
every writer has ended, so that no put lands afterwards.
"""

import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import CheckpointError, StorageError
from rl_checkpoint.format import keys
from rl_checkpoint.sinks.base import Folder
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.site.profile import THREAD_VARIABLES

_PATIENCE = 60.0
_SECONDS_TO_END = 10.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Trial:
    """Each of `writers` processes saves `calls` calls in one cut, and does `products` matrix products."""

    config: SaveConfig
    calls: int
    tokens: int
    writers: int = 1
    threads: int | None = 1
    products: int = 0


@contextmanager
def scratch_in(store: Folder) -> Iterator[Folder]:
    """A new folder, under a name that no store or sink lists. Directories made for it go with it."""
    scratch = store.child(f".tune-{keys.token()}")
    is_directory = isinstance(scratch, DirectoryFolder)
    absent = [path for path in Path(scratch.location).parents if is_directory and not path.exists()]
    try:
        scratch.make()
        yield scratch
    finally:
        if not is_directory:
            scratch.delete(scratch.names())
        elif scratch.exists():
            shutil.rmtree(scratch.location)
        for path in absent:
            with suppress(OSError):  # Someone else has begun to use it.
                path.rmdir()


class Writers:
    """Starts writers as trials need them. `check` is called during every wait, and may raise to end it."""

    def __init__(self, scratch: Folder, check: Callable[[], None]) -> None:
        self._scratch, self._check = scratch, check
        self._pools: dict[int | None, list[subprocess.Popen[bytes]]] = {}
        self.idle_bytes = 0
        self.peak_bytes = 0

    def start(self, trial: Trial) -> "list[subprocess.Popen[bytes]]":
        pool = self._pools.setdefault(trial.threads, [])
        environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
        if trial.threads is not None:
            environment |= dict.fromkeys(THREAD_VARIABLES, str(trial.threads))
        command = [sys.executable, "-P", "-m", "rl_checkpoint.cli.tune.trial_writer", self._scratch.location]
        started, pipe = len(pool), subprocess.PIPE
        while len(pool) < trial.writers:
            # In a session of its own, so that Ctrl-C does not end it with a put under way.
            pool.append(
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, bufsize=0, env=environment, start_new_session=True
                )
            )
        for writer in pool[started:]:
            self.idle_bytes = max(self.idle_bytes, self._reply(writer, _PATIENCE)["peak_bytes"])
        return pool[: trial.writers]

    def run(self, trial: Trial, timeout: float) -> float:
        """The response tokens that all writers made durable, over the wall time until the last had done."""
        writers, patience = self.start(trial), timeout + _PATIENCE
        self._ask(writers, asdict(trial) | {"timeout": timeout}, patience)
        began = time.perf_counter()
        self._ask(writers, {}, patience)
        wall = time.perf_counter() - began
        replies = self._ask(writers, {}, patience)
        self._scratch.delete(self._scratch.names())
        self.peak_bytes = max(self.peak_bytes, *(reply["peak_bytes"] for reply in replies))
        return float(sum(reply["tokens"] for reply in replies) / wall)

    def _ask(self, writers: "list[subprocess.Popen[bytes]]", order: object, patience: float) -> list[Any]:
        line = f"{json.dumps(order)}\n".encode()
        for writer in writers:
            assert writer.stdin is not None
            with suppress(BrokenPipeError):  # Its missing reply says more.
                writer.stdin.write(line)
        return [self._reply(writer, patience) for writer in writers]

    def _reply(self, writer: "subprocess.Popen[bytes]", patience: float) -> Any:
        assert writer.stdout is not None
        deadline, line = time.monotonic() + patience, b""
        while not line.endswith(b"\n"):
            ready = select.select([writer.stdout], [], [], _POLL_SECONDS)[0]
            self._check()
            if ready:
                if not (part := os.read(writer.stdout.fileno(), 2**16)):
                    raise CheckpointError(f"a writer process ended with status {writer.wait()}")
                line += part
            elif time.monotonic() > deadline:
                raise StorageError(f"a writer to {self._scratch.location} was silent for {patience:.0f} s")
        reply = json.loads(line)
        if "error" in reply:
            raise StorageError(f"a writer failed: {reply['error']}")
        return reply

    def close(self) -> None:
        writers = [writer for pool in self._pools.values() for writer in pool]
        for pipe in (pipe for writer in writers for pipe in (writer.stdin, writer.stdout) if pipe):
            pipe.close()
        deadline = time.monotonic() + _SECONDS_TO_END
        for writer in writers:
            try:
                writer.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                writer.kill()
                writer.wait()
