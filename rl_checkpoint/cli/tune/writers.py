"""The writer processes of `tune`. Each is a pool of one, so that a trial's steps reach all of them."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any

from rl_checkpoint.cli.tune.scratch import STOP_SIGNALS
from rl_checkpoint.cli.tune.trial import Trial, cut, fill, settle, start
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import CheckpointError, StorageError, TimedOutError
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Folder, describe
from rl_checkpoint.site.profile import THREAD_VARIABLES

STEP_TIMEOUT = 60.0
CLOSE_TIMEOUT = 10.0


class Writers:
    """Starts writers as trials need them. Every wait calls `check`, which may raise to end the wait."""

    def __init__(self, scratch: Folder, config: SaveConfig, check: Callable[[], None]) -> None:
        self._scratch, self._config, self._check, self._clock = scratch, config, check, Clock()
        self._by_threads: dict[int | None, list[ProcessPoolExecutor]] = {}
        self._other_children = set(multiprocessing.active_children())
        self.idle_bytes = self.peak_bytes = 0

    def start(self, trial: Trial) -> list[ProcessPoolExecutor]:
        """Returns the writers for this trial, after starting those that are missing."""
        pools = self._by_threads.setdefault(trial.threads, [])
        new = [_new_pool(trial.threads) for _ in range(trial.writers - len(pools))]
        pools += new
        self.idle_bytes = max([self.idle_bytes, *self._on_each(new, start, self._scratch.location)])
        return pools[: trial.writers]

    def run(self, trial: Trial, timeout: float) -> float:
        """Returns the response tokens a second that all writers together made durable."""
        pools = self.start(trial)
        self._on_each(pools, fill, trial, self._config)
        cuts = self._on_each(pools, cut, trial.products, timeout, extra_seconds=timeout)
        tokens, starts, ends = zip(*cuts, strict=True)
        self.peak_bytes = max(self.peak_bytes, *self._on_each(pools, settle))
        self._scratch.delete(self._scratch.names())
        return float(sum(tokens) / (max(ends) - min(starts)))

    def close(self) -> None:
        """Gives the puts under way time to finish, and then kills every writer."""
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

    The environment pins its threads before it loads NumPy. The mask keeps a signal to the whole process
    group, such as Ctrl-C, from ending it in the middle of a put.
    """
    environment, mask = dict(os.environ), signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        for name in THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {})
        os.environ["PYTHONSAFEPATH"] = "1"  # A random.py in the working directory must not be imported.
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Making the first pool unblocks two of them.
        pool.submit(int)  # A pool starts its process on the first task.
        return pool
    finally:
        for name in (*THREAD_VARIABLES, "PYTHONSAFEPATH"):
            os.environ.pop(name, None)
        os.environ.update(environment)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
