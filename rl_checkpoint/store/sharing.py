"""Keeps stores that share a sink from deleting each other's batches.

Each batch key starts with its run's id, so different runs leave each other alone. But a copy of a store has
the original's id, and needs the original's batches. So, for a sink that lies outside the store:

1. A store records the *home* of its id, which is where the store is, in two ways. Device and inode survive a
   move. Path and inode are the same from every host of a network file system.
2. A store that finds itself away from home is a copy. It takes a new id, and never deletes a batch of the old
   id from the sink.
3. The copy leaves a *pin* in the sink, which lists the batches of other ids that it needs. Every sweep keeps
   pinned batches. The copy deletes its pin once it needs none of them.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import contents_of, key_list_batch
from rl_checkpoint.read.fetch import Damage, Fetcher
from rl_checkpoint.runtime.threads import map_at_once
from rl_checkpoint.sinks.base import as_storage_error
from rl_checkpoint.store.layout import USED, Store, names_in

_RUN_ID = re.compile(r"[0-9a-f]+")
_HOME = re.compile(r"home-([0-9a-f]+)-([0-9a-f]+)-([0-9a-f]+)")
_PIN = "pin-"


class RunIds(NamedTuple):
    """The run ids in a store's `id/` folder. They are stored as file names, so they cannot be damaged."""

    own: list[str]
    """The ids whose home is this location, or that have no recorded home."""
    inherited: list[str]
    """The ids of the stores that this one was copied from."""

    @classmethod
    def of(cls, store: Store) -> "RunIds":
        """Reads a store's ids."""
        return cls.among(store, names_in(store.ids))

    @classmethod
    def among(cls, store: Store, names: list[str]) -> "RunIds":
        """Finds a store's ids in a listing of its `id/` folder."""
        homes = list(filter(None, map(_HOME.fullmatch, names)))
        path_hash, device_hash = _home_of(store) if homes else ("", "")
        here = {home[1] for home in homes if home[2] == path_hash or home[3] == device_hash}
        away = {home[1] for home in homes} - here
        found = sorted(filter(_RUN_ID.fullmatch, names))
        return cls([run for run in found if run not in away], [run for run in found if run in away])


def _home_of(store: Store) -> tuple[str, str]:
    """Returns a hash of the store's path and inode, and a hash of its device and inode."""
    device, inode = store.ids.inode() or (store.location, None)
    return keys.tag_of(f"{store.location}:{inode}"), keys.tag_of(f"{device}:{inode}")


def claim_run_id(store: Store, id_names: list[str], *, is_new: bool, has_outside_sink: bool) -> RunIds:
    """Returns the store's ids for a new writer, after recording an id and a home if it needs them.

    The writer puts the first of `own` into its batch keys. `id_names` is a listing of `id/`.
    """
    ids = RunIds.among(store, id_names)
    if not ids.own:
        # If only the id was lost, the store's own batches still tell it.
        stored = () if is_new or ids.inherited else filter(None, map(keys.parse, store.batches.keys()))
        run_id = next((key.run for key in stored if key.run != keys.NO_RUN), None) or keys.token()
        ids = ids._replace(own=[run_id])
    homes = {"-".join(("home", run, *_home_of(store))) for run in ids.own} if has_outside_sink else set()
    map_at_once(lambda name: store.ids.put(name, [b""]), {USED, *ids.own, *homes}.difference(id_names))
    # After a move, the old home must be deleted, since a copy could later be put there.
    if homes:
        recorded = {home[0] for home in map(_HOME.fullmatch, id_names) if home and home[1] in ids.own}
        store.ids.delete(recorded - homes)
    return ids


def pin_of(run_id: str) -> str:
    """Returns the key of a run's pin."""
    return _PIN + run_id


def foreign(batch_keys: Iterable[str], ids: RunIds) -> list[str]:
    """Returns those of these batches that belong to a store that this one was copied from."""
    if not ids.inherited:
        return []
    return sorted(name for name in batch_keys if (key := keys.parse(name)) and key.run in ids.inherited)


def pin(fetcher: Fetcher, run_id: str, batch_keys: list[str]) -> None:
    """Pins these batches, unless an earlier writer has. A sink holds only batches, so the pin is one too."""
    if batch_keys and pin_of(run_id) not in fetcher.listing():
        batch = key_list_batch(pin_of(run_id), batch_keys)
        with as_storage_error("pin the batches that this copy of a store needs"):
            fetcher.call(lambda: fetcher.sink.put(batch))


def pinned(fetcher: Fetcher, listing: Iterable[str]) -> set[str]:
    """Returns the batches that the pins in a sink's listing protect. A damaged pin raises `DamagedError`."""
    found: set[str] = set()
    for batch in fetcher.map(fetcher.batch, [name for name in listing if name.startswith(_PIN)]):
        if not isinstance(batch, Damage):
            found.update(contents_of(batch).rows)
        elif batch.cause is not None:
            raise DamagedError(f"{batch}, so it is not known what a copy of this store still needs")
    return found
