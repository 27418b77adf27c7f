"""Finds which batch scheduler runs this process, and when it will end the job. `Preemption` uses this.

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

from rl_checkpoint.runtime.threads import spawn_or_raise

log = logging.getLogger("rl_checkpoint")

# The environment variable that is set in each scheduler's jobs. Flux is checked first: it is often started
# inside another scheduler's job, and its own time limit then comes earlier.
_JOB_VARIABLES = {"flux": "FLUX_URI", "slurm": "SLURM_JOB_ID", "lsf": "LSB_JOBID"}
# By default, each scheduler kills a job this many seconds after the signal with which it ends one.
_DEFAULT_GRACE_BY_SIGNAL = {
    "slurm": {"SIGTERM": 30.0},
    "flux": {"SIGTERM": 5.0},
    "lsf": {"SIGINT": 20.0, "SIGTERM": 10.0},
}
# The seconds between queries. Limits seldom change, and every query loads a controller that all jobs share.
_QUERY_EVERY = 120.0
_COMMAND_TIMEOUT = 20.0  # The timeout of one query, in seconds.
_SLURM_DURATION = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)")  # [[days-]hours:]minutes:seconds


def scheduler_of_job(choice: str) -> str | None:
    """Returns the scheduler whose job this process is in, among those that `choice` allows.

    `choice` is `Profile.scheduler`. The result is None outside a job, and under Kubernetes, which needs
    no special handling.
    """
    for name, variable in _JOB_VARIABLES.items():
        if choice in ("auto", name) and os.environ.get(variable):
            return name
    return None


class TimeLimit:
    """The time at which the job will end. A background thread keeps it up to date until `close`.

    `scheduler` is what `scheduler_of_job` returns. Only Slurm and Flux are asked for a limit.
    """

    def __init__(self, scheduler: str | None) -> None:
        self.ends_at = math.inf
        """When the job ends, on the monotonic clock. Infinite while there is no limit, or none is known."""
        self.grace_by_signal = dict(_DEFAULT_GRACE_BY_SIGNAL.get(scheduler or "", {}))
        """For each signal that ends the job, by name, the seconds until the kill."""
        self._scheduler = scheduler
        self._closed = threading.Event()
        if scheduler == "slurm":
            with suppress(KeyError, ValueError):  # This variable, if set, stands in until squeue answers.
                self.ends_at = time.monotonic() + int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
            spawn_or_raise(self._read_slurm_kill_wait)
        if scheduler in ("slurm", "flux"):
            spawn_or_raise(self._poll_time_left)

    def close(self) -> None:
        """Stops querying the scheduler."""
        self._closed.set()

    def _read_slurm_kill_wait(self) -> None:
        """Reads `KillWait`, which is the cluster's own time between SIGTERM and SIGKILL."""
        with suppress(OSError, subprocess.SubprocessError):
            settings = _output_of("scontrol", "show", "config")
            if found := re.search(r"^KillWait\s*= (\d+)", settings, re.MULTILINE):
                self.grace_by_signal["SIGTERM"] = float(found[1])

    def _poll_time_left(self) -> None:
        level = logging.WARNING  # Only the first failure is a warning.
        while not self._closed.is_set():
            # Counting from before the query means that a slow reply can only make the limit too early.
            asked_at = time.monotonic()
            try:
                seconds_left = _slurm_seconds_left() if self._scheduler == "slurm" else _flux_seconds_left()
                self.ends_at = asked_at + seconds_left
            except Exception as error:  # Nothing reads this task's result, so every failure is logged here.
                log.log(
                    level, "cannot ask %s for the time left; signals still count: %s", self._scheduler, error
                )
                level = logging.INFO
            self._closed.wait(_QUERY_EVERY)


def _slurm_seconds_left() -> float:
    job = os.environ.get("SLURM_JOB_ID", "")
    with suppress(KeyError):  # One task of a job array shares its job id with the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    durations = _output_of("squeue", "--noheader", f"--jobs={job}", "--format=%L").split()
    if not durations:
        raise ValueError(f"squeue does not list job {job}")
    return min(map(_parse_slurm_duration, durations))


def _parse_slurm_duration(duration: str) -> float:
    if duration in ("UNLIMITED", "NOT_SET"):
        return math.inf
    if not (match := _SLURM_DURATION.fullmatch(duration)):
        raise ValueError(f"squeue answered {duration[:80]!r}")
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _flux_seconds_left() -> float:
    return int(_output_of("flux", "job", "timeleft"))  # Without a limit, Flux reports over a century.


def _output_of(*command: str) -> str:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT,
        check=True,
    ).stdout
