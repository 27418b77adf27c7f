"""`Preemption` turns a signal or the job's time limit into a final checkpoint and an exit status.

Invariant: the signal handler only records that the signal arrived. It can run between any two bytecodes of
the main thread, which may be holding a capture's lock or be in the middle of an optimizer step. For the same
reason, the handlers that it replaced are not called until the block ends: Ray's handler, for example, shuts
down the cluster and then exits the process.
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

_REQUEUE, _INTERRUPTED = 75, 130  # EX_TEMPFAIL, and what shells report after Ctrl-C.
_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_LSF_WARNING = "SIGURG"  # It counts only under LSF, because sockets and Go's runtime raise it routinely.
_ECHO_SECONDS = 0.05  # Two SIGINTs this close are one Ctrl-C, which a launcher has also forwarded.
_REQUEUE_FILE = "RL_CHECKPOINT_REQUEUE_FILE"


class _Stop(NamedTuple):
    """What a rank that is asked to stop tells the others."""

    seconds_left: float
    reason: str
    exit_status: int


class Preemption:
    """A context manager in which a signal or the approaching time limit only sets `requested`.

    When `requested` is true, save with `timeout` and leave the block, which raises `SystemExit` with
    `exit_status`. `grace_seconds` is the time between a signal and the kill, and also how long before the
    time limit to stop. Its default is the site profile's, or else the scheduler's own.
    """

    def __init__(self, *, grace_seconds: float | None = None, profile: ProfileChoice = None) -> None:
        site = load_profile(profile)
        if grace_seconds is not None:
            site = replace(site, grace_seconds=grace_seconds)
        self._grace = site.grace_seconds
        is_set = grace_seconds is not None or "grace_seconds" in site.from_file
        self._has_own_grace = is_set or self._grace != Profile.grace_seconds
        self._agreed: _Stop | None = None
        self._agreed_end = math.inf
        self._scheduler = scheduler_of_job(site.scheduler)
        self._limit = TimeLimit(None)
        self._limit_is_near = False
        self._arrivals: dict[signal.Signals, float] = {}
        self._displaced: dict[signal.Signals, Any] = {}
        self._pid = os.getpid()

    @property
    def requested(self) -> bool:
        """Whether it is time for the last save. It is cheap, and may be read from any thread."""
        if _on_main_thread():
            self._take_signals()
        if not self._arrivals and time.monotonic() >= self._limit.at - self._grace:
            self._limit_is_near = True
        return self.reason is not None

    def agree(self, group: Any = None) -> bool:
        """Whether any rank of a `torch.distributed` group is to stop, which then holds for them all.

        Every rank must call it at the same step. Without a process group, it is `requested`.
        """
        is_requested, distributed = self.requested, sys.modules.get("torch.distributed")
        if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
            return is_requested
        own = (self.seconds_left, self.reason, self.exit_status) if is_requested else None
        everyones: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(everyones, own, group)
        if stops := [_Stop(*stop) for stop in everyones if stop]:
            self._agreed = min(stops)._replace(exit_status=max(stop.exit_status for stop in stops))
            self._agreed_end = time.monotonic() + self._agreed.seconds_left
        return bool(stops)

    @property
    def reason(self) -> str | None:
        """The name of the first signal, or "time limit". None until `requested`."""
        if self._limit_is_near:
            return "time limit"
        return next((number.name for number in list(self._arrivals)), self._agreed and self._agreed.reason)

    @property
    def seconds_left(self) -> float:
        """The time until the job is killed. Before a signal, the time that would be left if one came now."""
        now = time.monotonic()
        kills = [at + self._grace_after(number) for number, at in list(self._arrivals.items())]
        return max(0.0, min(*(kills or [now + self._grace]), self._agreed_end, self._limit.at) - now)

    def _grace_after(self, number: signal.Signals) -> float:
        return self._grace if self._has_own_grace else self._limit.kills_after.get(number.name, self._grace)

    @property
    def timeout(self) -> float:
        """The timeout to pass to `save`: a fifth of the time left.

        The rest is for writing the state and the commit, which no timeout bounds. The timeout is never zero,
        because a process that has outlived its grace period should still try to save.
        """
        return max(self.seconds_left, self._grace / 10) / 5

    @property
    def exit_status(self) -> int:
        """75, which asks for a requeue, or 130 after Ctrl-C."""
        if signal.SIGINT in self._arrivals:
            return _INTERRUPTED
        return self._agreed.exit_status if self._agreed else _REQUEUE

    def __enter__(self) -> Self:
        if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Preemption):
            raise InvalidValueError("a Preemption is already in use: pass that one on")
        if _on_main_thread():
            names = (*_SIGNALS, _LSF_WARNING) if self._scheduler == "lsf" else _SIGNALS
            numbers = [signal.Signals[name] for name in names if hasattr(signal, name)]
            self._displaced = dict.fromkeys(numbers, signal.SIG_DFL)
            self._take_signals()
        else:
            log.warning("only the main thread gets signals, so this Preemption watches the time limit alone")
        self._limit = TimeLimit(self._scheduler)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._limit.close()
        self._take_signals()
        displaced, self._displaced = self._displaced, {}
        for number, handler in displaced.items():
            signal.signal(number, handler)
        if self.reason is None:
            return
        if isinstance(error, Exception):  # Most often, the same signal has killed a worker.
            is_ours = isinstance(error, CheckpointError | OSError)
            log.error(
                "failed while stopping for %s: %s", self.reason, error, exc_info=None if is_ours else error
            )
        for number in list(self._arrivals):
            _pass_on(number, displaced.get(number))
        if self.exit_status == _REQUEUE and (path := os.environ.get(_REQUEUE_FILE)):
            with suppress(OSError):  # The batch script's node may be the only one that has its folder.
                Path(path).touch()
        raise SystemExit(self.exit_status)

    def _take_signals(self) -> None:
        """Installs our handler wherever it is missing, and remembers the handler that it replaces.

        Every read of `requested` on the main thread does this, since `ray.init` and others install their own
        handlers.
        """
        for number in self._displaced:
            if (handler := signal.getsignal(number)) != self._note:
                # None means that native code installed the handler, and Python cannot restore it.
                self._displaced[number] = signal.SIG_DFL if handler is None else handler
                signal.signal(number, self._note)

    def _note(self, signum: int, _frame: FrameType | None) -> None:
        """The signal handler. It records when each signal first arrived."""
        number, now = signal.Signals(signum), time.monotonic()
        if os.getpid() != self._pid:
            # A forked child never checks `requested`, and its process pool must be able to terminate it.
            signal.signal(number, self._displaced.pop(number, signal.SIG_DFL))
            signal.raise_signal(number)
            return
        first = self._arrivals.setdefault(number, now)
        if number == signal.SIGINT and self._displaced and now - first > _ECHO_SECONDS:
            # A second Ctrl-C exits at once. An exception would wait for the save that the user is abandoning.
            os._exit(_INTERRUPTED)


def _pass_on(number: signal.Signals, handler: Any) -> None:
    """Calls a handler that ours replaced, without letting it change the exit status."""
    if callable(handler):
        try:
            with suppress(SystemExit, KeyboardInterrupt):
                handler(number, None)
        except Exception:
            log.exception("the earlier handler of %s failed", number.name)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
