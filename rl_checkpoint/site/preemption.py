"""`Preemption` turns a signal or the job's time limit into a final checkpoint and an exit status.

Trainers use it around their loop, and `RolloutPool` and `generate` use it by themselves.

Invariant: the signal handler only records that the signal arrived. A handler can run between any two
bytecodes of the main thread, which may be holding a capture's lock or be in the middle of an optimizer step.
For the same reason, the handlers that ours has replaced are not called until the block ends: Ray's handler,
for example, shuts down the cluster and then exits the process.
"""

import logging
import math
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self

from rl_checkpoint.errors import CheckpointError, InvalidValueError
from rl_checkpoint.site.profile import Profile, ProfileChoice, load_profile
from rl_checkpoint.site.schedulers import TimeLimit, scheduler_of_job

log = logging.getLogger("rl_checkpoint")

_REQUEUE_STATUS = 75  # This is EX_TEMPFAIL, which batch scripts take as a request to run the job again.
_INTERRUPTED_STATUS = 130  # Shells report this status after Ctrl-C.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
# SIGURG asks for a stop only under LSF, because sockets and Go's runtime raise it routinely.
_LSF_WARNING = "SIGURG"
# Two SIGINTs this close together are one Ctrl-C, which a launcher has also forwarded.
_SAME_CTRL_C_SECONDS = 0.05
_REQUEUE_FILE_VARIABLE = "RL_CHECKPOINT_REQUEUE_FILE"


class _StopRequest(NamedTuple):
    """What a rank that has been asked to stop tells the other ranks. The most urgent sorts first."""

    seconds_left: float
    reason: str
    exit_status: int


class Preemption:
    """A context manager in which a signal or the approaching time limit only sets `requested`.

    When `requested` is true, save with `timeout` and leave the block. Leaving it then raises `SystemExit`
    with `exit_status`. The signals are SIGINT, SIGTERM, SIGUSR1 and SIGUSR2, and SIGURG in an LSF job. Enter
    the block on the main thread, since no other thread gets signals.

    Args:
        grace_seconds: The time between a signal and the kill, and also how long before the time limit to
            stop. The default is the site profile's, or else the scheduler's own.
        profile: The site's profile, or its name or path. By default, `load_profile` chooses one.

    Raises:
        ValueError: `grace_seconds` is not finite and above zero, or the profile cannot be loaded.
        TypeError: `grace_seconds` is not a number, or `profile` is no profile, name or path.
    """

    def __init__(self, *, grace_seconds: float | None = None, profile: ProfileChoice = None) -> None:
        site = load_profile(profile)
        if grace_seconds is not None:
            site = replace(site, grace_seconds=grace_seconds)
        self._grace = site.grace_seconds
        is_set = grace_seconds is not None or "grace_seconds" in site.from_file
        self._is_grace_configured = is_set or self._grace != Profile.grace_seconds
        """Whether the user has chosen the grace period. Otherwise the scheduler's own applies."""
        self._agreed_stop: _StopRequest | None = None
        """The most urgent request of any rank, once `agree` has found one."""
        self._agreed_kill_time = math.inf
        self._scheduler = scheduler_of_job(site.scheduler)
        self._limit = TimeLimit(None)
        self._limit_is_near = False
        self._signal_times: dict[signal.Signals, float] = {}
        """When each signal first arrived, on the monotonic clock, in the order of arrival."""
        self._earlier_handlers: dict[signal.Signals, Any] = {}
        """For each signal that is being watched, the handler to put back when the block ends."""
        self._pid = os.getpid()

    @property
    def requested(self) -> bool:
        """Whether it is time for the last save. Reading this is cheap, and safe from any thread."""
        if _on_main_thread():
            self._install_handlers()
        if not self._signal_times and time.monotonic() >= self._limit.ends_at - self._grace:
            self._limit_is_near = True
        return self.reason is not None

    def agree(self, group: Any = None) -> bool:
        """Makes all ranks of a `torch.distributed` group stop if any of them has been asked to.

        This is a collective, so every rank must call it at the same step. Afterwards each rank has a
        `reason`, the shortest `seconds_left` of any rank, and the same `exit_status`.

        Args:
            group: The process group. None stands for the default group.

        Returns:
            Whether any rank has been asked to stop. If `torch.distributed` is not initialized, `requested`.
        """
        is_requested = self.requested
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
            return is_requested
        request = (self.seconds_left, self.reason, self.exit_status) if is_requested else None
        requests: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(requests, request, group)
        if stops := [_StopRequest(*stop) for stop in requests if stop]:
            self._agreed_stop = min(stops)._replace(exit_status=max(stop.exit_status for stop in stops))
            self._agreed_kill_time = time.monotonic() + self._agreed_stop.seconds_left
        return bool(stops)

    @property
    def reason(self) -> str | None:
        """The name of the first signal, or "time limit". None until `requested`."""
        if self._limit_is_near:
            return "time limit"
        if signals := list(self._signal_times):
            return signals[0].name
        return self._agreed_stop.reason if self._agreed_stop else None

    @property
    def seconds_left(self) -> float:
        """The time until the job is killed. Before a signal, the time that one would leave if it came now."""
        now = time.monotonic()
        kill_times = [
            arrived_at + self._grace_after(number) for number, arrived_at in list(self._signal_times.items())
        ]
        after_signal = min(kill_times, default=now + self._grace)
        return max(0.0, min(after_signal, self._agreed_kill_time, self._limit.ends_at) - now)

    def _grace_after(self, number: signal.Signals) -> float:
        if self._is_grace_configured:
            return self._grace
        return self._limit.grace_by_signal.get(number.name, self._grace)

    @property
    def timeout(self) -> float:
        """The timeout to pass to `save`: a fifth of the time left.

        The rest is for writing the state and the commit, which no timeout bounds. The timeout is never zero,
        because a process that has outlived its grace period should still try to save.
        """
        return max(self.seconds_left, self._grace / 10) / 5

    @property
    def exit_status(self) -> int:
        """The status to exit with after a stop: 75, which asks for a requeue, or 130 after Ctrl-C."""
        if signal.SIGINT in self._signal_times:
            return _INTERRUPTED_STATUS
        return self._agreed_stop.exit_status if self._agreed_stop else _REQUEUE_STATUS

    def __enter__(self) -> Self:
        """Starts to watch the signals and the job's time limit.

        Returns:
            This object.

        Raises:
            ValueError: The process is already inside the block of a `Preemption`.
        """
        if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Preemption):
            raise InvalidValueError("a Preemption is already in use: pass that one on")
        if _on_main_thread():
            names = (*_SIGNALS, _LSF_WARNING) if self._scheduler == "lsf" else _SIGNALS
            numbers = [signal.Signals[name] for name in names if hasattr(signal, name)]
            self._earlier_handlers = dict.fromkeys(numbers, signal.SIG_DFL)
            self._install_handlers()
        else:
            log.warning("only the main thread gets signals, so this Preemption watches the time limit alone")
        self._limit = TimeLimit(self._scheduler)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Puts the earlier signal handlers back, and after a stop calls those whose signal has come.

        Raises:
            SystemExit: A stop was requested. An error that the block has raised is then only logged.
        """
        self._limit.close()
        self._install_handlers()
        earlier_handlers = self._earlier_handlers
        self._earlier_handlers = {}
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        if self.reason is None:
            return
        if isinstance(error, Exception):  # Most often, the same signal has killed a worker.
            is_expected = isinstance(error, CheckpointError | OSError)
            log.error(
                "failed while stopping for %s: %s",
                self.reason,
                error,
                exc_info=None if is_expected else error,
            )
        for number in list(self._signal_times):
            _call_earlier_handler(number, earlier_handlers.get(number))
        if self.exit_status == _REQUEUE_STATUS and (path := os.environ.get(_REQUEUE_FILE_VARIABLE)):
            with suppress(OSError):  # The file's folder may exist only on the batch script's node.
                Path(path).touch()
        raise SystemExit(self.exit_status)

    def _install_handlers(self) -> None:
        """Installs our handler wherever it is missing, and remembers the handler that it replaces.

        Every read of `requested` on the main thread does this, since `ray.init` and others install their own
        handlers.
        """
        for number in self._earlier_handlers:
            if (handler := signal.getsignal(number)) != self._on_signal:
                # None means that native code installed the handler, and Python cannot restore it.
                self._earlier_handlers[number] = signal.SIG_DFL if handler is None else handler
                signal.signal(number, self._on_signal)

    def _on_signal(self, signum: int, _frame: FrameType | None) -> None:
        """Our signal handler, which records when each signal first arrived."""
        number = signal.Signals(signum)
        now = time.monotonic()
        if os.getpid() != self._pid:
            # A forked child never checks `requested`, and its process pool must be able to terminate it.
            signal.signal(number, self._earlier_handlers.pop(number, signal.SIG_DFL))
            signal.raise_signal(number)
            return
        first_arrival = self._signal_times.setdefault(number, now)
        if number == signal.SIGINT and self._earlier_handlers and now - first_arrival > _SAME_CTRL_C_SECONDS:
            # A second Ctrl-C exits at once. An exception would wait for the save that the user is abandoning.
            os._exit(_INTERRUPTED_STATUS)


def _call_earlier_handler(number: signal.Signals, handler: Any) -> None:
    """Calls a handler that ours replaced, without letting it change the exit status."""
    if callable(handler):
        try:
            with suppress(SystemExit, KeyboardInterrupt):
                handler(number, None)
        except Exception:
            log.exception("the earlier handler of %s failed", number.name)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
