"""What a trainer has reported since its last save: the weights that it served, and what it trained them on.

A restart compares the trainer's new reports with these, to tell whether it has rebuilt the lost weights.
docs/format.md has the layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_checkpoint.format.codec import natural, naturals, strings, typed
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.receipt import Table


class Entry(NamedTuple):
    """One report of the trainer's."""

    version: int
    is_update: bool
    """Whether `version` is newly served. Otherwise the report only adds to what was trained."""
    trained: list[str]
    """The calls that were trained since the last report, if the trainer gave their ids."""
    digest: str = ""
    """A hash of their order and tokens, if it gave their prefixes."""
    fingerprint: Fingerprint | None = None
    note: Any = None
    """Plain data that the reporter needs in order to give the same calls again."""
    calls: Table = Table()
    """The calls that grew under this version. A restart fills it in, and `tokens` too."""
    tokens: int = 0
    """How many tokens this version generated."""

    def to_stored(self) -> dict[str, Any]:
        return self._asdict() | {
            "fingerprint": self.fingerprint and self.fingerprint.to_stored(),
            "calls": self.calls.to_bytes() if self.calls.call_ids else None,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Entry":
        return cls(
            natural(stored["version"]),
            typed(stored["is_update"], bool),
            strings(stored["trained"]),
            typed(stored["digest"], str),
            stored["fingerprint"] and Fingerprint.from_stored(stored["fingerprint"]),
            stored["note"],
            Table() if stored["calls"] is None else Table.from_bytes(typed(stored["calls"], bytes)),
            natural(stored["tokens"]),
        )


@dataclass(frozen=True, eq=False)
class StepLog:
    """The default is that of a trainer which reports nothing."""

    identity: Mapping[str, str] = field(default_factory=dict)
    """A digest of each part of what makes this job the same job."""
    entries: tuple[Entry, ...] = ()
    reached: int = 0
    """How many of the entries the job has made, or made again, since it last started. The rest are *lost*."""
    deaths: tuple[int, int] = (0, 0)
    """The version at which the job last died, and how often in a row it has died there."""
    earlier: Mapping[int, int] = field(default_factory=dict)
    """The steps of the checkpoints just before this one whose logs are kept too, with each log's length."""
    has_new_code: bool = False
    """Whether steps were lost, the job's source files have changed, and it has not saved since."""
    drops: int = 0
    """It rises each time that durable work is dropped, in which tools may have run. Saves carry it on."""

    @property
    def lost(self) -> tuple[Entry, ...]:
        return self.entries[self.reached :]

    @property
    def reached_versions(self) -> list[int]:
        """The versions whose weights the job has served since it last started, oldest first."""
        return [entry.version for entry in self.entries[: self.reached] if entry.is_update]

    @property
    def batches(self) -> set[str]:
        return {key for entry in self.entries for key in entry.calls.keys}

    def to_stored(self) -> dict[str, Any]:
        entries = [entry.to_stored() for entry in self.entries]
        return vars(self) | {"entries": entries, "earlier": list(self.earlier.items())}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "StepLog":
        version, deaths = naturals(list(stored["deaths"]))
        return cls(
            {
                typed(part, str): typed(digest, str)
                for part, digest in typed(stored["identity"], dict).items()
            },
            tuple(map(Entry.from_stored, typed(stored["entries"], list))),
            natural(stored["reached"]),
            (version, deaths),
            {natural(step): natural(length) for step, length in typed(stored["earlier"], list)},
            typed(stored["has_new_code"], bool),
            natural(stored.get("drops", 0)),
        )
