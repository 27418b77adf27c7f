"""How to open a capture of a run, in any process."""

from dataclasses import dataclass, field

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format import keys
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Sink


@dataclass(frozen=True)
class CaptureSpec:
    """Made by `Checkpointer.capture_spec`. It can be pickled."""

    name: str
    config: SaveConfig
    _sink: Sink = field(repr=False)
    _run_id: str = field(repr=False)
    _epoch: int = field(repr=False)
    _clock: Clock = field(repr=False)

    def open(self) -> Capture:
        """A new, empty capture: each opening is an incarnation of its own."""
        capture = Capture.__new__(Capture)
        source = keys.new_source(self._run_id, self._epoch, self.name)
        capture._open(self._sink, self.config, self._clock, self.name, source)
        return capture
