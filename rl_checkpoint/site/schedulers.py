"""Finds which scheduler runs this process, and when it will end the job.

The scheduler is queried in the background, so a slow scheduler never blocks the caller.
"""

import logging
import math
import os
import re
import subprocess
import threading
import time
from contextlib import suppress

from rl_checkpoint.runtime.pool import spawn_or_raise

log = logging.getLogger("rl_checkpoint")

# The environment variable that is set in each scheduler's jobs. Flux is checked first: it is often started
# inside another scheduler's job, and its own time limit then comes earlier.
_MARKS = {"flux": "FLUX_URI", "slurm": "SLURM_JOB_ID", "lsf": "LSB_JOBID"}
# By default, each scheduler kills a job this many seconds after the signal with which it ends one.
_KILLS_AFTER = {
    "slurm": {"SIGTERM": 30.0},
    "flux": {"SIGTERM": 5.0},
    "lsf": {"SIGINT": 20.0, "SIGTERM": 10.0},
}
_ASK_EVERY = 120.0  # Limits seldom change, and every query loads a controller that all jobs share.
_COMMAND_TIMEOUT = 20.0  # The timeout of one query, in seconds.
_SLURM_SPAN = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)")


def scheduler_of_job(choice: str) -> str | None:
    """The scheduler whose job this process is in, among those that a profile's `scheduler` allows.

    Returns None outside a job, and under Kubernetes, which needs no special handling.
    """
    found = (name for name, mark in _MARKS.items() if choice in ("auto", name) and os.environ.get(mark))
    return next(found, None)


class TimeLimit:
    """The time at which the job will end. A background thread keeps it up to date until `close`."""

    def __init__(self, scheduler: str | None) -> None:
        self.at = math.inf
        """A time on the monotonic clock. It is infinite while there is no limit, or none is known."""
        self.kills_after = dict(_KILLS_AFTER.get(scheduler or "", {}))
        """For each signal that ends the job, by name, the seconds until the kill."""
        self._scheduler = scheduler
        self._closed = threading.Event()
        if scheduler == "slurm":
            with suppress(KeyError, ValueError):
                self.at = time.monotonic() + int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
            spawn_or_raise(self._ask_kill_wait)
        if scheduler in ("slurm", "flux"):
            spawn_or_raise(self._watch)

    def close(self) -> None:
        self._closed.set()

    def _ask_kill_wait(self) -> None:
        with suppress(OSError, subprocess.SubprocessError):
            if found := re.search(
                r"^KillWait\s*= (\d+)", _answer("scontrol", "show", "config"), re.MULTILINE
            ):
                self.kills_after["SIGTERM"] = float(found[1])

    def _watch(self) -> None:
        level = logging.WARNING
        while not self._closed.is_set():
            asked = time.monotonic()  # Counting from before the query keeps a slow reply on the safe side.
            try:
                self.at = asked + (_slurm_left() if self._scheduler == "slurm" else _flux_left())
            except Exception as error:  # Nothing reads this task's result, so every failure is logged here.
                log.log(
                    level, "cannot ask %s for the time left; signals still count: %s", self._scheduler, error
                )
                level = logging.INFO
            self._closed.wait(_ASK_EVERY)


def _slurm_left() -> float:
    job = os.environ.get("SLURM_JOB_ID", "")
    with suppress(KeyError):  # One task of a job array shares its job id with the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    spans = _answer("squeue", "--noheader", f"--jobs={job}", "--format=%L").split()
    if not spans:
        raise ValueError(f"squeue does not list job {job}")
    return min(map(_slurm_seconds, spans))


def _slurm_seconds(span: str) -> float:
    if span in ("UNLIMITED", "NOT_SET"):
        return math.inf
    if not (match := _SLURM_SPAN.fullmatch(span)):
        raise ValueError(f"squeue answered {span[:80]!r}")
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _flux_left() -> float:
    return int(_answer("flux", "job", "timeleft"))  # Without a limit, Flux reports over a century.


def _answer(*command: str) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT,
        check=True,
    ).stdout
