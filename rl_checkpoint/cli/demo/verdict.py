"""How the demos check their result: reading what a store holds, and passing or failing."""

from pathlib import Path

from rl_checkpoint import Checkpointer, Prefix
from rl_checkpoint.errors import CheckpointError


def saved_prefixes(store: Path) -> dict[str, Prefix]:
    """Returns the calls of the store's last checkpoint, by their ids."""
    with Checkpointer(store, read_only=True) as run:
        last = run.restore()
        return dict(last.prefixes) if last else {}


def verdict(*, killed_mid_sample: bool, identical: bool) -> int:
    """Returns the exit status 0, or raises. A kill that interrupted no sample proves nothing, so it fails."""
    if not killed_mid_sample:
        raise CheckpointError("the demo failed: the kill found no sample in mid-generation")
    if not identical:
        raise CheckpointError("the demo failed: the resumed run is not the uninterrupted one")
    print("\nThe resumed tokens are identical to the uninterrupted ones.")
    return 0
