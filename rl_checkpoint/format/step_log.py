"""The *step log*: which weights a trainer has served since its last save, and what it trained them on.

A kill loses the weights of those steps. After the restart the trainer trains them again, and its new reports
are compared with this log. If they agree, it has rebuilt the same weights, and the tokens that were generated
under them can be reused. The log is stored in the manifest, under the field names used here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rl_checkpoint.format.codec import natural, naturals, strings, typed
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.format.receipt import ReceiptTable


class StepLogEntry(NamedTuple):
    """One report from the trainer, such as a call of `Checkpointer.serving`."""

    version: int
    is_update: bool
    """Whether this is the first report of `version`. Later ones only add to what was trained on."""
    trained: list[str]
    """The calls that were trained on since the last report, if the trainer gave their ids."""
    digest: str = ""
    """A hash of those calls' order and tokens, if the trainer gave their prefixes instead."""
    fingerprint: Fingerprint | None = None
    note: Any = None
    """Plain data that the reporter, such as a pool, needs to hand out the same calls again."""
    calls: ReceiptTable = ReceiptTable()
    """The calls that gained tokens under this version. A restart fills in this field and `tokens`."""
    tokens: int = 0
    """How many tokens this version generated."""

    def to_stored(self) -> dict[str, Any]:
        """Returns the entry as plain data."""
        return self._asdict() | {
            "fingerprint": self.fingerprint and self.fingerprint.to_stored(),
            "calls": self.calls.to_bytes() if self.calls.call_ids else None,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "StepLogEntry":
        """Decodes the result of `to_stored`."""
        return cls(
            natural(stored["version"]),
            typed(stored["is_update"], bool),
            strings(stored["trained"]),
            typed(stored["digest"], str),
            stored["fingerprint"] and Fingerprint.from_stored(stored["fingerprint"]),
            stored["note"],
            ReceiptTable()
            if stored["calls"] is None
            else ReceiptTable.from_bytes(typed(stored["calls"], bytes)),
            natural(stored["tokens"]),
        )


@dataclass(frozen=True, eq=False)
class StepLog:
    """The trainer's reports since its last save. The default is the log of a trainer that reports nothing."""

    identity: Mapping[str, str] = field(default_factory=dict)
    """A digest of each part of the job's identity, such as its settings and source files."""
    entries: tuple[StepLogEntry, ...] = ()
    reached: int = 0
    """How many entries the job has reported, or reported again, since it last started."""
    deaths: tuple[int, int] = (0, 0)
    """The version at which the job last died, and how often in a row it has died there."""
    earlier: Mapping[int, int] = field(default_factory=dict)
    """For each earlier checkpoint whose log is also kept, its step and the length of that log."""
    has_new_code: bool = False
    """Whether the job's source files or settings have changed at a restart, and it has not saved since."""
    drops: int = 0
    """A count that rises whenever saved work is discarded, since tools may already have run for that work.
    Unlike the entries, it is carried over by each save."""

    @property
    def lost(self) -> tuple[StepLogEntry, ...]:
        """The entries whose weights were lost in a kill, and have not been rebuilt yet."""
        return self.entries[self.reached :]

    @property
    def reached_versions(self) -> list[int]:
        """The versions whose weights the job has served since it last started, oldest first."""
        return [entry.version for entry in self.entries[: self.reached] if entry.is_update]

    @property
    def batches(self) -> set[str]:
        """The keys of the batches that the entries need."""
        return {key for entry in self.entries for key in entry.calls.keys}

    def to_stored(self) -> dict[str, Any]:
        """Returns the log as plain data."""
        entries = [entry.to_stored() for entry in self.entries]
        return vars(self) | {"entries": entries, "earlier": list(self.earlier.items())}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "StepLog":
        """Decodes the result of `to_stored`."""
        version, deaths = naturals(list(stored["deaths"]))
        return cls(
            {
                typed(part, str): typed(digest, str)
                for part, digest in typed(stored["identity"], dict).items()
            },
            tuple(map(StepLogEntry.from_stored, typed(stored["entries"], list))),
            natural(stored["reached"]),
            (version, deaths),
            {natural(step): natural(length) for step, length in typed(stored["earlier"], list)},
            typed(stored["has_new_code"], bool),
            natural(stored.get("drops", 0)),
        )
