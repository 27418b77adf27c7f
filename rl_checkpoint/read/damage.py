"""What is wrong with a stored file, as a value. Only the last step turns it into a message."""

from typing import Literal, NamedTuple

from rl_checkpoint.errors import DamagedError


class Damage(NamedTuple):
    """A file that is missing, or whose bytes are not those that were written."""

    kind: Literal["batch", "manifest", "state file", "file of samples", "folder of samples"]
    name: str
    """A batch's key, or another file's path."""
    cause: str | None = None
    """None if it is missing."""

    @property
    def problem(self) -> str:
        return "is missing" if self.cause is None else f"is damaged ({self.cause})"

    def __str__(self) -> str:
        return f"{self.kind} {self.name} {self.problem}"


class DamagedFileError(DamagedError):
    """Raised for a file without which a checkpoint cannot be read at all."""

    def __init__(self, damage: Damage) -> None:
        super().__init__(damage)
        self.damage = damage

    def __str__(self) -> str:
        return f"{self.damage.name}: the {self.damage.kind} {self.damage.problem}"
