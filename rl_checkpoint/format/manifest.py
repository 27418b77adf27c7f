"""The *manifest*: the file whose creation commits a checkpoint.

A manifest lists the calls and the trainer's state files. It also says which batches written after it a
restart may add to those calls, which is called *rolling forward*. Manifests are numbered, and a writer that
opens the store takes a number too, with a small *opening* file. That number is the writer's *epoch*.

A *source* is one opening of one capture, and a *pass* is one of its cuts or background saves.
"""

from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec, keys
from rl_checkpoint.format.batch import SavePass
from rl_checkpoint.format.codec import natural, naturals, require, strings, typed
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.format.step_log import StepLog

MANIFEST = codec.FrameType("manifest", b"RLCM")
OPENING = codec.FrameType("epoch manifest", b"OPEN")

NEVER = 2**62
"""A sequence number or pass that no capture reaches."""


class CapturePosition(NamedTuple):
    """How far a capture had written at a checkpoint. The default describes a capture opened afterwards."""

    sequence: int = 0
    """The capture's batches from this sequence number on may hold tokens that the checkpoint lacks."""
    first_pass: int = 0
    """The capture's passes from this number on began after the checkpoint, so they hold no call that had been
    released by then."""
    generated: int = 0
    """How many of the tokens that `SavePass.generated` counts are accounted for by the checkpoint."""


CLOSED = CapturePosition(NEVER, NEVER)
"""The position of a capture whose later batches must be ignored."""


class SuspectedHolder(NamedTuple):
    """Describes a capture from which calls were recovered, when only its name was known and not its source.

    If that capture was frozen and not dead, it may wake and write those calls again. Its records of them must
    then lose to those of the capture that took them over.
    """

    tag: str
    """The hash of the capture's name."""
    recoveries_before: int
    """How many recoveries came before this one. A capture opened after it cannot be the holder."""
    call_ids: list[str]
    cleared: list[str]
    """The sources with that name which are known not to be the holder."""

    def covers(self, key: keys.Key, save_pass: SavePass) -> bool:
        """Returns whether the suspected capture may have written the batch with this key and pass."""
        is_older = save_pass.recoveries_before <= self.recoveries_before
        return key.tag == self.tag and is_older and key.source not in self.cleared


class Retirement(NamedTuple):
    """The batches that captures wrote between the checkpoint and the recovery that retired them.

    A recovery *retires* a capture by moving its calls to others. What it wrote before that still counts.
    """

    sequences: dict[str, list[int]]
    """The sequence numbers that count, by source. A highest number would not do, because a put below it may
    finish after the recovery."""
    positions: dict[str, CapturePosition]
    """The positions of these sources at the checkpoint."""
    suspicions: list[SuspectedHolder]
    """The suspected holders as they stood before this recovery."""


@dataclass(frozen=True, eq=False)
class ForwardState:
    """Says which batches, written after a checkpoint, a restart may add to it. The defaults allow none.

    The field names are part of the stored format.
    """

    policy_version: int | None = None
    """The policy version of the saved weights, if the save gave one."""
    run: str = keys.NO_RUN
    epoch: int = 0
    """With `run`, identifies the batches that follow the checkpoint. It is 0 if their sink is not durable."""
    positions: dict[str, CapturePosition] = field(default_factory=dict)
    """How far each source had written at the checkpoint."""
    trained: list[str] = field(default_factory=list)
    """The calls that a capture held but the save left out. They have been trained on, and must not return."""
    suspicions: list[SuspectedHolder] = field(default_factory=list)
    later: ReceiptTable = field(default_factory=ReceiptTable)
    """Calls that began after an earlier checkpoint. Their `versions` give its policy version."""
    gains: dict[str, int] = field(default_factory=dict)
    """The generated tokens that rolling forward has already added to each call of the save."""
    retirements: list[Retirement] = field(default_factory=list)
    """The recoveries since the checkpoint, oldest first. Their sources are `CLOSED` in `positions`."""
    steps: StepLog = field(default_factory=StepLog)
    """What the trainer has reported since the save, for catching up."""
    ends: dict[str, int] | None = None
    """Set once the step log is full: for each source, the first sequence number that is no longer kept."""

    @property
    def rolls(self) -> bool:
        """Whether a restart can roll forward from the checkpoint at all."""
        return self.policy_version is not None and self.epoch > 0

    def position(self, source: str) -> CapturePosition:
        """Returns how far a source had written at the checkpoint."""
        return self.positions.get(source, CapturePosition())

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
        """Returns whether the checkpoint came before this batch, so that a restart may need the batch."""
        is_same_epoch = self.epoch > 0 and (key.run, key.epoch) == (self.run, self.epoch)
        end = NEVER if self.ends is None else self.ends.get(key.source, 0)
        return is_same_epoch and (
            self.position(key.source).sequence <= key.sequence < end or key in self.retired_batches
        )

    def to_header(self) -> dict[str, Any]:
        """Returns the `forward` field of a manifest's header."""
        header = {item.name: getattr(self, item.name) for item in fields(self)}
        later = self.later.to_bytes() if self.later.call_ids else None
        return header | {"later": later, "steps": self.steps.to_stored()}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "ForwardState":
        """Decodes the result of `to_header`."""
        version = header["policy_version"]
        later = header["later"]
        ends = header.get("ends")
        if ends is not None:
            ends = {typed(source, str): natural(end) for source, end in typed(ends, dict).items()}
        return cls(
            None if version is None else natural(version),
            typed(header["run"], str),
            natural(header["epoch"]),
            _positions(header["positions"]),
            strings(header["trained"]),
            _suspicions(header["suspicions"]),
            ReceiptTable() if later is None else ReceiptTable.from_bytes(typed(later, bytes)),
            {typed(call, str): natural(gain) for call, gain in typed(header["gains"], dict).items()},
            [_retirement(*stored) for stored in typed(header.get("retirements", []), list)],
            StepLog.from_stored(typed(header["steps"], dict)) if "steps" in header else StepLog(),
            ends,
        )


def _positions(stored: Any) -> dict[str, CapturePosition]:
    return {typed(source, str): CapturePosition(*naturals(at)) for source, at in typed(stored, dict).items()}


def _suspicions(stored: Any) -> list[SuspectedHolder]:
    return [
        SuspectedHolder(typed(tag, str), natural(before), strings(call_ids), strings(cleared))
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
    """A random name of the `Checkpointer` object. A retried commit uses it to recognise its own first try."""
    step: int
    time: float
    kept: dict[int, int]
    """The manifest number of each other step that can be restored, oldest first."""
    state: dict[str, StateFile]
    external: bool
    """Whether the batches lie only in a sink outside the store."""
    table: ReceiptTable
    """Every call of the checkpoint, and the batches that hold it."""
    forward: ForwardState = field(default_factory=ForwardState)

    @cached_property
    def all_calls(self) -> ReceiptTable:
        """The checkpoint's own calls, together with those in `forward.later`."""
        return self.table.overlaid(self.forward.later)

    @property
    def steps(self) -> dict[int, int]:
        """The manifest number of each step that can be restored, this one included, oldest first."""
        return self.kept | {self.step: self.number}

    def to_parts(self) -> tuple[codec.Bytes, ...]:
        """Returns the file's bytes, in pieces."""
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
        return codec.encode_frame(MANIFEST, header, self.table.to_bytes()).parts

    @classmethod
    def from_bytes(cls, data: codec.Bytes) -> "Manifest":
        """Verifies and decodes a manifest. Raises `DamagedError` or `FormatVersionError`."""
        frame = codec.decode_frame(MANIFEST, data)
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
                ReceiptTable.from_bytes(frame.body),
                ForwardState.from_header(header["forward"]) if "forward" in header else ForwardState(),
            )
            require(
                all(number < manifest.number for number in manifest.kept.values()), "it keeps a later one"
            )
            return manifest


def opening(writer: str, number: int) -> tuple[codec.Bytes, ...]:
    """Returns the bytes of the file with which a writer takes `number` as its epoch."""
    return codec.encode_frame(OPENING, {"writer": writer, "number": number}).parts


def is_opening(data: bytes, number: int) -> bool:
    """Returns whether the file with this manifest number is an opening, and not a checkpoint.

    An opening holds no data, so a damaged one still counts if its magic is intact. An intact opening that was
    written under another number does not count. One in a newer format raises `FormatVersionError`.
    """
    if not data.startswith(OPENING.magic):
        return False
    with suppress(DamagedError), codec.decoding(OPENING):
        return (
            natural(typed(codec.unpack(codec.decode_frame(OPENING, data).header), dict)["number"]) == number
        )
    return True
