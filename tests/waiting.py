"""Waits that end a test which would otherwise hang. None of them measures speed."""

import asyncio
import time

from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn

STUCK_TIMEOUT = 30.0


def until(condition, meanwhile=lambda: None):
    """The condition's first true value."""
    deadline = time.monotonic() + STUCK_TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        meanwhile()
        time.sleep(0.002)
    return value


async def after_rounds(count):
    """Returns its argument after that many rounds of the event loop, which no load can put out of order."""
    for _ in range(count):
        await asyncio.sleep(0)
    return count


def outcome(task):
    assert task.wait(Deadline(Clock(), STUCK_TIMEOUT)), "it hangs"
    return task.result()


def returns(function, *arguments, **options):
    """Call it in another thread, which also shows any lock that this one has left held."""
    return outcome(spawn(function, *arguments, **options))
