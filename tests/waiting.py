"""Waits that end a test which would otherwise hang. None of them measures speed."""

import time

from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn

STUCK_TIMEOUT = 30.0


def until(condition, meanwhile=lambda: None):
    """The condition's first true value."""
    deadline = time.monotonic() + STUCK_TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        meanwhile()
        time.sleep(0.002)
    return value


def outcome(task):
    assert task.wait(Deadline(Clock(), STUCK_TIMEOUT)), "it hangs"
    return task.result()


def returns(function, *arguments, **options):
    """Call it in another thread, which also shows any lock that this one has left held."""
    return outcome(spawn(function, *arguments, **options))
