"""Every listing of a used store comes back empty for a moment."""

import pytest
from test_hidden_files import files_in, restore_through, store_with
from toy_job import tick_of

from rl_checkpoint import FencedError


@pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])
def test_listings_that_are_all_stale_for_a_moment_are_no_empty_start(read_only):
    disk = store_with(3)
    paths = [path for folder in ("manifests", "state", "batches", "id") for path in files_in(disk, folder)]
    try:
        found, fired = restore_through(disk, paths, "listings", 0.1, read_only)
    except FencedError:
        return
    assert fired and found is not None and tick_of(found) == 2
