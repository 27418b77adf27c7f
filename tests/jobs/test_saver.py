"""What the `Saver` does when its saves fail."""

from types import SimpleNamespace

import pytest

from rl_checkpoint import FencedError, StorageError
from rl_checkpoint.jobs.saver import Saver

NEVER = 3_600


def saving(*outcomes):
    """Each save takes the next outcome: an error, or how many calls are behind."""
    left = list(outcomes)

    def save():
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return SimpleNamespace(behind=outcome, error=None)

    return save


def test_it_warns_once_for_each_outage_and_saves_at_the_end():
    warnings = []
    full = StorageError("the disk is full")
    with Saver(saving(full, full, 0, 2, 0), NEVER, warnings.append) as saver:
        assert [saver.request().result() for _ in range(4)] == [False, False, True, False]
    assert saver.error is None and len(warnings) == 2
    assert "the disk is full" in warnings[0] and "2 calls are behind" in warnings[1]


def test_another_writer_ends_the_saving():
    with pytest.raises(FencedError), Saver(saving(FencedError()), NEVER) as saver:
        assert not saver.request().result()


def test_a_warning_that_cannot_be_given_is_raised_and_hangs_nothing():
    def warn(message):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError), Saver(saving(1), NEVER, warn) as saver:
        assert not saver.request().result()
