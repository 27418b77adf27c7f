"""What a `Checkpointer` knows of the captures of its epoch.

Invariant: whatever a capture's calls name, now or later, is in its last receipt, or was handed to it
since, or has a sequence number from that receipt's mark on.
"""

import math
from collections.abc import Callable, Iterable

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import keys
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.streamed_records import Lead


class Roster:
    def __init__(self, run_id: str, epoch: int) -> None:
        self._run_id, self._epoch = run_id, epoch
        self._receipts: dict[str, Table] = {}
        self._handed: dict[str, set[str]] = {}
        self.retired: set[str] = set()
        self._superseded: set[str] = set()
        self._hosted: dict[str, str] = {}
        """For each host, the source that was first met there."""
        self._moved: dict[str, set[str]] = {}
        """For each name's tag, the ids that were recovered from it."""
        self._unseen: dict[str, int] = {}
        """For each name's tag, when `recover` last found no trace of the capture that it was to retire."""

    def enrol(self, source: str) -> None:
        self._receipts.setdefault(source, Table())

    def heard(self, table: Table) -> bool:
        """Note a capture's answer. False if it is retired, and does not count."""
        key = keys.parse_source(table.source)
        if key is None or not self._is_ours(key):
            raise InvalidValueError(
                f"capture {table.name!r} was not opened by this Checkpointer: "
                "use its capture() or capture_spec(), anew after each opening"
            )
        is_suspect = table.source not in self._receipts and keys.opened_at(table.source) <= self._unseen.get(
            key.tag, 0
        )
        if is_suspect and not self._moved[key.tag].isdisjoint(table.call_ids):
            self.retire([table.source])
        if table.source in self.retired:
            return False
        self._receipts[table.source] = table
        self._superseded.discard(table.source)
        return True

    def is_first_on(self, host: str, source: str) -> bool:
        """False if the host has lost an earlier capture, which no recovery or restore has made up for."""
        return self._hosted.setdefault(host, source) == source

    def _is_ours(self, key: keys.Key) -> bool:
        return (key.run, key.epoch) == (self._run_id, self._epoch)

    def handing(self, source: str, table: Table) -> None:
        """Call before sending a capture calls to adopt. If it never confirms, it may yet have them."""
        self._handed.setdefault(source, set()).update(table.keys)

    def handed(self, source: str, table: Table) -> None:
        self._handed[source].difference_update(table.keys)

    def leads(self, stored: Iterable[str], wanted: Callable[[keys.Key], bool]) -> dict[str, Lead]:
        """Each incarnation that has answered or written, is wanted, and still counts."""
        written: dict[str, list[keys.Key]] = {source: [] for source in self._receipts}
        for key in filter(None, map(keys.parse, stored)):
            written.setdefault(key.source, []).append(key)
        leads = {}
        for source in written.keys() - self.retired - self._superseded:
            first = keys.parse_source(source)
            if first and self._is_ours(first) and wanted(first):
                table = self._receipts.get(source, Table())
                later = sorted(
                    (key.sequence for key in written[source] if key.sequence >= table.mark), reverse=True
                )
                leads[source] = Lead(source, table, [keys.key_of(source, sequence) for sequence in later])
        return dict(sorted(leads.items()))

    def supersede(self, sources: Iterable[str]) -> None:
        """After a restore, what other captures hold is of another history, unless they answer again."""
        self._superseded.update(sources)
        self._hosted.clear()

    def recovered(
        self, tag: str, call_ids: list[str], sources: Iterable[str], holders: list[str]
    ) -> set[str]:
        """Which of a name's incarnations a recovery ends: all but those that replaced the calls' holders.

        If none is known to have held them, the holder will be known by them should it ever answer.
        """
        self._moved.setdefault(tag, set()).update(call_ids)
        self._hosted = {host: source for host, source in self._hosted.items() if f"-{tag}-" not in source}
        if not holders:
            self._unseen[tag] = keys.now()
        last = max(map(keys.opened_at, holders), default=math.inf)
        return {source for source in sources if keys.opened_at(source) <= last}

    def orphans(self, table: Table) -> list[str]:
        """The calls of a retired capture that no recovery has answered for."""
        moved = self._moved.get(keys.tag_of(table.name), ())
        return [call_id for call_id in table.call_ids if call_id not in moved]

    def retire(self, sources: Iterable[str]) -> None:
        for source in sources:
            self.retired.add(source)
            self._receipts.pop(source, None)
            self._handed.pop(source, None)
            self._hosted.pop(source, None)

    def spare(self) -> Callable[[keys.Key, str], bool]:
        """A test of whether no capture needs a batch, or can come to. It stays right for ever."""
        needed = set[str]().union(*(table.keys for table in self._receipts.values()), *self._handed.values())
        marks = dict.fromkeys(self.retired, math.inf) | {
            source: table.mark for source, table in self._receipts.items()
        }
        return lambda key, name: (
            name not in needed and (key.epoch < self._epoch or key.sequence < marks.get(key.source, 0))
        )
