"""Starts and drives the writer processes of `tune`, and cleans up after them.

A writer stands for one rollout worker that saves its generations. Each is a process pool of size one, so
that a step of a trial can be sent to every writer. They write only in a scratch folder, and signals are
deferred while they run, so that a Ctrl-C cannot leave files in the user's store.
"""

import multiprocessing
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rl_checkpoint.cli.tune.trial import SaveTrial, cut, fill, settle, start
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import CheckpointError, StorageError, TimedOutError
from rl_checkpoint.format import keys
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Folder, describe
from rl_checkpoint.sinks.directory import DirectoryFolder
from rl_checkpoint.site.profile import THREAD_VARIABLES

STEP_TIMEOUT = 60.0
CLOSE_TIMEOUT = 10.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class WriterProcesses:
    """The writer processes, which are started as trials need them.

    Every wait for a writer calls `check`, which raises if a signal has asked the command to stop.
    """

    def __init__(self, scratch: Folder, config: SaveConfig, check: Callable[[], None]) -> None:
        self._scratch = scratch
        self._config = config
        self._check = check
        self._clock = Clock()
        # A process's thread count is fixed when it starts, so each count has writers of its own.
        self._by_threads: dict[int | None, list[ProcessPoolExecutor]] = {}
        self._other_children = set(multiprocessing.active_children())
        self.idle_bytes = 0
        """The most memory that a writer has taken before its first trial."""
        self.peak_bytes = 0
        """The most memory that a writer has taken at any time."""

    def start(self, trial: SaveTrial) -> list[ProcessPoolExecutor]:
        """Returns the writers for this trial, after starting those that are missing."""
        pools = self._by_threads.setdefault(trial.threads, [])
        new = [_new_pool(trial.threads) for _ in range(trial.writers - len(pools))]
        pools += new
        self.idle_bytes = max([self.idle_bytes, *self._on_each(new, start, self._scratch.location)])
        return pools[: trial.writers]

    def run(self, trial: SaveTrial, timeout: float) -> float:
        """Runs a trial, and returns the response tokens a second that all writers together saved."""
        pools = self.start(trial)
        self._on_each(pools, fill, trial, self._config)
        cuts = self._on_each(pools, cut, trial.products, timeout, extra_seconds=timeout)
        tokens, starts, ends = zip(*cuts, strict=True)
        self.peak_bytes = max(self.peak_bytes, *self._on_each(pools, settle))
        self._scratch.delete(self._scratch.names())
        return float(sum(tokens) / (max(ends) - min(starts)))

    def close(self) -> None:
        """Gives the writes under way time to finish, and then kills every writer."""
        pools = [pool for group in self._by_threads.values() for pool in group]
        settling: list[Future[int]] = []
        for pool in pools:
            with suppress(BrokenExecutor):
                settling.append(pool.submit(settle))
        wait(settling, CLOSE_TIMEOUT)  # `settle` fails in a writer that ran no trial, which is harmless.
        for process in set(multiprocessing.active_children()) - self._other_children:
            process.kill()
        for pool in pools:
            pool.shutdown()

    def _on_each(
        self, pools: Sequence[ProcessPoolExecutor], *call: Any, extra_seconds: float = 0
    ) -> list[Any]:
        """Runs `call`, which is a function and its arguments, in each writer, and returns the results."""
        deadline = Deadline(self._clock, STEP_TIMEOUT + extra_seconds)
        try:
            futures = [pool.submit(*call) for pool in pools]
            while wait(futures, self._clock.poll).not_done:
                self._check()
                if deadline.expired:
                    raise TimedOutError(f"it did not answer within {deadline.seconds:.0f} s")
            self._check()
            return [future.result() for future in futures]
        except BrokenExecutor:
            raise CheckpointError("a writer process died, perhaps for lack of memory") from None
        except (CheckpointError, OSError, MemoryError) as error:
            raise StorageError(f"a writer failed: {describe(error)}") from None


def _new_pool(threads: int | None) -> ProcessPoolExecutor:
    """Starts a process, which inherits the environment and the signal mask that are set here.

    The environment limits the process's threads before it loads NumPy. The mask keeps a signal to the whole
    process group, such as Ctrl-C, from ending the process in the middle of a write.
    """
    environment = dict(os.environ)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        for name in THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {})
        os.environ["PYTHONSAFEPATH"] = "1"  # A random.py in the working directory must not be imported.
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The first pool starts multiprocessing's resource tracker, which unblocks SIGINT and SIGTERM.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        pool.submit(int)  # A pool starts its process on the first task.
        return pool
    finally:
        for name in (*THREAD_VARIABLES, "PYTHONSAFEPATH"):
            os.environ.pop(name, None)
        os.environ.update(environment)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def scratch_in(store: Folder) -> Iterator[Folder]:
    """Makes a hidden folder in the store, and removes it on exit, with any parents made for it."""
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
            with suppress(OSError):  # The parent is not empty, so someone else has begun to use it.
                path.rmdir()


@contextmanager
def signals_deferred() -> Iterator[Callable[[], None]]:
    """In this block, a signal to stop takes effect only when the yielded function is called, or on exit."""
    received: list[int] = []

    def check() -> None:
        if received:
            raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])

    earlier = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield check
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    check()
