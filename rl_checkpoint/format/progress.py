"""How far a capture had come when it wrote a batch or answered a save."""

from typing import Any, NamedTuple

from rl_checkpoint.format.codec import naturals

NEVER = 2**62
"""A sequence number or pass that no capture reaches."""


class Pass(NamedTuple):
    """One run of a capture's save loop: a cut, or a background save. Each of its batches carries this."""

    number: int = 0
    version: int = 0
    """The newest policy version in the calls that it saves, whichever of its batches holds them."""
    generated: int = 0
    """How many generated tokens the capture had been given since it was opened."""
    recoveries_before: int = 0
    """How many recoveries the run is known to have made before the capture was opened."""
    time: int = 0
    """Unix milliseconds on the capture's host. It is only ever shown to the user."""

    @classmethod
    def parse(cls, fields: Any) -> "Pass":
        return cls(*naturals(fields)[: len(cls._fields)])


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
