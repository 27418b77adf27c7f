"""The part of a manifest that says which batches, written after it, a restart may add to it."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from rl_checkpoint.format import keys
from rl_checkpoint.format.codec import natural, naturals, strings, typed
from rl_checkpoint.format.progress import Pass, Position
from rl_checkpoint.format.receipt import Table


class Suspicion(NamedTuple):
    """Calls that were recovered from a capture's name without knowing which opening of it held them.

    If that opening was only frozen, it may yet write them.
    """

    tag: str
    recoveries_before: int
    call_ids: list[str]
    cleared: list[str]
    """The sources of that name that are known not to be it."""

    def covers(self, key: keys.Key, its_pass: Pass) -> bool:
        is_older = its_pass.recoveries_before <= self.recoveries_before
        return key.tag == self.tag and is_older and key.source not in self.cleared


class Retirement(NamedTuple):
    """What the captures that one recovery retired had written since the checkpoint, and by that time."""

    sequences: dict[str, list[int]]
    """Each source's batches that count. They are listed, since a put below the highest may yet land."""
    positions: dict[str, Position]
    """Where these sources stood at the checkpoint."""
    suspicions: list[Suspicion]
    """Those from before this recovery."""


@dataclass(frozen=True, eq=False)
class Forward:
    """What a restart needs in order to roll a checkpoint forward. With the defaults, nothing rolls."""

    policy_version: int | None = None
    run: str = keys.NO_RUN
    epoch: int = 0
    """The run and epoch whose batches follow the checkpoint. It is 0 if their sink is not durable."""
    positions: dict[str, Position] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    """The calls that a capture held, and that the save left out."""
    suspicions: list[Suspicion] = field(default_factory=list)
    later: Table = field(default_factory=Table)
    """Calls that began after a checkpoint. Their `versions` are those of that checkpoint."""
    gains: dict[str, int] = field(default_factory=dict)
    """The generated tokens that rolling forward has already added to each call of the save."""
    retirements: list[Retirement] = field(default_factory=list)
    """Of the recoveries since the checkpoint, oldest first. In `positions`, their sources are closed."""

    @property
    def rolls(self) -> bool:
        return self.policy_version is not None and self.epoch > 0

    def position(self, source: str) -> Position:
        return self.positions.get(source, Position())

    @cached_property
    def retired_batches(self) -> frozenset[keys.Key]:
        """The batches that the retirements list."""
        names = (
            keys.key_of(source, sequence)
            for retirement in self.retirements
            for source, sequences in retirement.sequences.items()
            for sequence in sequences
        )
        return frozenset(filter(None, map(keys.parse, names)))

    def precedes(self, key: keys.Key) -> bool:
        """Whether this batch may hold what the checkpoint lacks."""
        is_of_the_epoch = self.epoch > 0 and (key.run, key.epoch) == (self.run, self.epoch)
        return is_of_the_epoch and (
            key.sequence >= self.position(key.source).sequence or key in self.retired_batches
        )

    def to_header(self) -> dict[str, Any]:
        header = {one.name: getattr(self, one.name) for one in fields(self)}
        return header | {"later": self.later.to_bytes() if self.later.call_ids else None}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Forward":
        version, later = header["policy_version"], header["later"]
        return cls(
            None if version is None else natural(version),
            typed(header["run"], str),
            natural(header["epoch"]),
            _positions(header["positions"]),
            strings(header["trained"]),
            _suspicions(header["suspicions"]),
            Table() if later is None else Table.from_bytes(typed(later, bytes)),
            {typed(one, str): natural(gain) for one, gain in typed(header["gains"], dict).items()},
            [_retirement(*one) for one in typed(header.get("retirements", []), list)],
        )


def _positions(stored: Any) -> dict[str, Position]:
    return {typed(source, str): Position(*naturals(at)) for source, at in typed(stored, dict).items()}


def _suspicions(stored: Any) -> list[Suspicion]:
    return [
        Suspicion(typed(tag, str), natural(before), strings(call_ids), strings(cleared))
        for tag, before, call_ids, cleared in typed(stored, list)
    ]


def _retirement(sequences: Any, positions: Any, suspicions: Any) -> Retirement:
    listed = {typed(source, str): naturals(its) for source, its in typed(sequences, dict).items()}
    return Retirement(listed, _positions(positions), _suspicions(suspicions))
