"""A manifest: one committed checkpoint, or the opening of an epoch. docs/format.md has the layout."""

from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.format.batch import Pass
from rl_checkpoint.format.codec import natural, naturals, require, strings, typed
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.format.step_log import StepLog

MANIFEST = codec.Kind("manifest", b"RLCM")
OPENING = codec.Kind("epoch manifest", b"OPEN")

NEVER = 2**62
"""A sequence number or pass that no capture reaches."""


class Position(NamedTuple):
    """Where a capture stood at a checkpoint. The default is that of a capture that was opened afterwards."""

    sequence: int = 0
    """Its batches from this sequence number on may hold what the checkpoint lacks."""
    first_pass: int = 0
    """Its passes from this number on began after the checkpoint, and so hold no call that was released."""
    generated: int = 0
    """How many of the tokens that `Pass.generated` counts the checkpoint accounts for."""


CLOSED = Position(NEVER, NEVER)
"""The position of a capture whose batches no longer count."""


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
    """Which batches, written after a checkpoint, a restart may add to it. The defaults roll nothing."""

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
    steps: StepLog = field(default_factory=StepLog)
    ends: dict[str, int] | None = None
    """Once the log of steps is full: for each source, the sequence number from which no batch is kept."""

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
        end = NEVER if self.ends is None else self.ends.get(key.source, 0)
        return is_of_the_epoch and (
            self.position(key.source).sequence <= key.sequence < end or key in self.retired_batches
        )

    def to_header(self) -> dict[str, Any]:
        header = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        later = self.later.to_bytes() if self.later.call_ids else None
        return header | {"later": later, "steps": self.steps.to_stored()}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Forward":
        version, later = header["policy_version"], header["later"]
        ends = header.get("ends")
        return cls(
            None if version is None else natural(version),
            typed(header["run"], str),
            natural(header["epoch"]),
            _positions(header["positions"]),
            strings(header["trained"]),
            _suspicions(header["suspicions"]),
            Table() if later is None else Table.from_bytes(typed(later, bytes)),
            {typed(call, str): natural(gain) for call, gain in typed(header["gains"], dict).items()},
            [_retirement(*stored) for stored in typed(header.get("retirements", []), list)],
            StepLog.from_stored(typed(header["steps"], dict)) if "steps" in header else StepLog(),
            None
            if ends is None
            else {typed(source, str): natural(at) for source, at in typed(ends, dict).items()},
        )


def _positions(stored: Any) -> dict[str, Position]:
    return {typed(source, str): Position(*naturals(at)) for source, at in typed(stored, dict).items()}


def _suspicions(stored: Any) -> list[Suspicion]:
    return [
        Suspicion(typed(tag, str), natural(before), strings(call_ids), strings(cleared))
        for tag, before, call_ids, cleared in typed(stored, list)
    ]


def _retirement(sequences: Any, positions: Any, suspicions: Any) -> Retirement:
    listed = {typed(source, str): naturals(batches) for source, batches in typed(sequences, dict).items()}
    return Retirement(listed, _positions(positions), _suspicions(suspicions))


class StateFile(NamedTuple):
    """The file that holds one entry of the trainer's state."""

    name: str
    digest: int


@dataclass(frozen=True, eq=False)
class Manifest:
    """One checkpoint: the calls of all captures, and the files of the trainer's state."""

    number: int
    writer: str
    """A random name of the `Checkpointer` object, by which a retry knows its own success."""
    step: int
    time: float
    kept: dict[int, int]
    """Step to manifest number, oldest first, of the other checkpoints that can be restored."""
    state: dict[str, StateFile]
    external: bool
    """Whether the batches lie only in a sink outside the store."""
    table: Table
    forward: Forward = field(default_factory=Forward)

    @cached_property
    def all_calls(self) -> Table:
        """The checkpoint's own calls, and the later ones that it carries."""
        return self.table.overlaid(self.forward.later)

    @property
    def steps(self) -> dict[int, int]:
        return self.kept | {self.step: self.number}

    def to_parts(self) -> tuple[codec.Bytes, ...]:
        header = {
            "number": self.number,
            "writer": self.writer,
            "step": self.step,
            "time": self.time,
            "kept": list(self.kept.items()),
            "state": self.state,
            "external": self.external,
            "forward": self.forward.to_header(),
        }
        return codec.seal(MANIFEST, header, self.table.to_bytes()).parts

    @classmethod
    def from_bytes(cls, data: codec.Bytes) -> "Manifest":
        frame = codec.unseal(MANIFEST, data)
        with codec.decoding(MANIFEST):
            header = typed(codec.unpack(frame.header), dict)
            manifest = cls(
                natural(header["number"]),
                typed(header["writer"], str),
                natural(header["step"]),
                typed(header["time"], float),
                {natural(step): natural(number) for step, number in typed(header["kept"], list)},
                {
                    typed(entry, str): StateFile(typed(name, str), typed(digest, int))
                    for entry, (name, digest) in typed(header["state"], dict).items()
                },
                typed(header["external"], bool),
                Table.from_bytes(frame.body),
                Forward.from_header(header["forward"]) if "forward" in header else Forward(),
            )
            require(
                all(number < manifest.number for number in manifest.kept.values()), "it keeps a later one"
            )
            return manifest


def opening(writer: str, number: int) -> tuple[codec.Bytes, ...]:
    return codec.seal(OPENING, {"writer": writer, "number": number}).parts


def is_opening(data: bytes, number: int) -> bool:
    """Whether a manifest file is an opening. That holds no data, so only its magic must be whole.

    An intact opening that was written under another number does not count. One of a newer format raises.
    """
    if not data.startswith(OPENING.magic):
        return False
    with suppress(DamagedError), codec.decoding(OPENING):
        return natural(typed(codec.unpack(codec.unseal(OPENING, data).header), dict)["number"]) == number
    return True
