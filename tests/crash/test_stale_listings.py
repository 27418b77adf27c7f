"""A used store must not be taken for a new one when every listing of it comes back empty."""

import pytest
from system_calls import mounted
from test_hidden_files import CLIENTS, STORE, files_in, restore_through, store_with
from toy_job import kept_ticks, tick_of

from rl_checkpoint import DamagedError


def restore_with_empty_listings(seconds, read_only):
    disk = store_with(3)
    paths = [path for folder in ("manifests", "state", "batches", "id") for path in files_in(disk, folder)]
    found, fired = restore_through(disk, paths, "listings", seconds, read_only)
    assert fired
    with mounted(disk):
        assert kept_ticks(STORE) == (1, 2)
    return found


@CLIENTS
@pytest.mark.parametrize("seconds", [0.01, 0.1, 0.5])
def test_listings_that_are_all_stale_for_a_moment_are_no_empty_start(read_only, seconds):
    assert tick_of(restore_with_empty_listings(seconds, read_only)) == 2


@CLIENTS
def test_listings_that_stay_empty_give_the_checkpoint_or_an_error(read_only):
    found = restore_with_empty_listings(float("inf"), read_only)
    assert "missing" in str(found) if isinstance(found, DamagedError) else tick_of(found) == 2
