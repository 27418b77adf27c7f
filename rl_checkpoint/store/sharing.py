"""Whose batches are whose, in a sink that lies outside the store.

Each key starts with its run's id, so runs that share a sink leave each other alone. But a copy of a store
has the original's id, and needs the original's batches. So:

1. A store records the *home* of its id in two ways. Device and inode survive a move. Path and inode are
   the same from every host of a network file system.
2. A store that finds itself away from home is a copy. It takes a new id, and never deletes a batch of the
   old one from the sink.
3. The copy leaves a *pin* in the sink, which lists the batches of other ids that it needs. Every sweep
   spares pinned batches. The copy deletes its pin once it needs none of them.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import keys
from rl_checkpoint.format.batch import contents_of, list_of_keys
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.runtime.pool import map_at_once
from rl_checkpoint.sinks.base import reaching
from rl_checkpoint.store.layout import USED, Store, names_in

_RUN_ID = re.compile(r"[0-9a-f]+")
_HOME = re.compile(r"home-([0-9a-f]+)-([0-9a-f]+)-([0-9a-f]+)")
_PIN = "pin-"


class RunIds(NamedTuple):
    """The ids in a store's `id/` folder. They are file names, so they cannot be damaged."""

    own: list[str]
    """Those that are at home here, or have no recorded home."""
    inherited: list[str]
    """Those of the stores that this one was copied from."""

    @classmethod
    def of(cls, store: Store) -> "RunIds":
        return cls.among(store, names_in(store.ids))

    @classmethod
    def among(cls, store: Store, names: list[str]) -> "RunIds":
        homes = list(filter(None, map(_HOME.fullmatch, names)))
        place, inode = _home_of(store) if homes else ("", "")
        here = {home[1] for home in homes if home[2] == place or home[3] == inode}
        away = {home[1] for home in homes} - here
        found = sorted(filter(_RUN_ID.fullmatch, names))
        return cls([run for run in found if run not in away], [run for run in found if run in away])


def _home_of(store: Store) -> tuple[str, str]:
    device, inode = store.ids.inode() or (store.location, None)
    return keys.tag_of(f"{store.location}:{inode}"), keys.tag_of(f"{device}:{inode}")


def claim_run_id(store: Store, id_names: list[str], *, is_new: bool, has_outside_sink: bool) -> RunIds:
    """The store's ids for a new writer, which writes under the first of its own."""
    ids = RunIds.among(store, id_names)
    if not ids.own:
        # If only the id was lost, the store's own batches still tell it.
        stored = () if is_new or ids.inherited else filter(None, map(keys.parse, store.batches.keys()))
        run_id = next((key.run for key in stored if key.run != keys.NO_RUN), None) or keys.token()
        ids = ids._replace(own=[run_id])
    homes = {"-".join(("home", run, *_home_of(store))) for run in ids.own} if has_outside_sink else set()
    map_at_once(lambda name: store.ids.put(name, [b""]), {USED, *ids.own, *homes}.difference(id_names))
    if homes:  # After a move, the old location must go: a copy could be put there.
        recorded = {home[0] for home in map(_HOME.fullmatch, id_names) if home and home[1] in ids.own}
        store.ids.delete(recorded - homes)
    return ids


def pin_of(run_id: str) -> str:
    return _PIN + run_id


def foreign(batch_keys: Iterable[str], ids: RunIds) -> list[str]:
    """Those of these batches that the original of this store may sweep."""
    if not ids.inherited:
        return []
    return sorted(name for name in batch_keys if (key := keys.parse(name)) and key.run in ids.inherited)


def pin(fetcher: Fetcher, run_id: str, batch_keys: list[str]) -> None:
    """Pin these batches, unless an earlier opening has. A sink holds only batches, so the pin is one."""
    if batch_keys and pin_of(run_id) not in fetcher.listing():
        batch = list_of_keys(pin_of(run_id), batch_keys)
        with reaching("pin the batches that this copy of a store needs"):
            fetcher.call(lambda: fetcher.sink.put(batch))


def pinned(fetcher: Fetcher, listing: Iterable[str]) -> set[str]:
    """The batches that the pins in a sink's listing protect."""
    found: set[str] = set()
    for batch in fetcher.map(fetcher.batch, [name for name in listing if name.startswith(_PIN)]):
        if not isinstance(batch, Damage):
            found.update(contents_of(batch).rows)
        elif batch.cause is not None:
            raise DamagedError(f"{batch}, so it is not known what a copy of this store still needs")
    return found
