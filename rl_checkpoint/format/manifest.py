"""A manifest: one committed checkpoint, or the opening of an epoch. docs/format.md has the layout."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rl_checkpoint.errors import DamagedError
from rl_checkpoint.format import codec
from rl_checkpoint.format.codec import natural, require, typed
from rl_checkpoint.format.forward import Forward
from rl_checkpoint.format.receipt import Table

MANIFEST = codec.Kind("manifest", b"RLCM")
OPENING = codec.Kind("epoch manifest", b"OPEN")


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
