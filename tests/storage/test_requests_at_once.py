import threading

import pytest
from waiting import STUCK_TIMEOUT, outcome, until

from rl_checkpoint.runtime import threads


def test_an_error_waits_for_the_other_requests():
    gate, ended = threading.Event(), []

    def request(number):
        if number:
            gate.wait(STUCK_TIMEOUT)
        ended.append(number)
        raise OSError(f"request {number}")

    def ended_before_the_error():
        with pytest.raises(OSError, match="request 0"):
            threads.map_at_once(request, range(3))
        return sorted(ended)

    task = threads.spawn(ended_before_the_error)
    until(lambda: ended)
    gate.set()
    assert outcome(task) == [0, 1, 2]


def test_requests_beyond_the_limit_follow_unless_one_has_failed(monkeypatch):
    monkeypatch.setattr(threads, "MOST_AT_ONCE", 2)
    assert threads.map_at_once(str, range(5)) == list("01234")
    started = []

    def request(number):
        started.append(number)
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        threads.map_at_once(request, range(5))
    assert sorted(started) == [0, 1]
