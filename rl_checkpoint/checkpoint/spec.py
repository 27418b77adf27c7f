"""How to open a capture of a run, in any process."""

from dataclasses import dataclass, field

from rl_checkpoint.capture.capture import Capture, capture_over
from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.format import keys
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks.base import Sink


@dataclass(eq=False)
class RecoveryCount:
    """How many recoveries a run has made. It orders captures against recoveries without any clock.

    A spec shares the run's counter, and a pickled spec has the count as of its pickling. So a capture
    whose count is above that at a recovery was certainly opened after it.
    """

    count: int = 0


@dataclass(frozen=True)
class CaptureSpec:
    """Made by `Checkpointer.capture_spec`. It can be pickled."""

    name: str
    config: SaveConfig
    _sink: Sink = field(repr=False)
    _run_id: str = field(repr=False)
    _epoch: int = field(repr=False)
    _clock: Clock = field(repr=False)
    _recoveries: RecoveryCount = field(repr=False, compare=False)

    def open(self) -> Capture:
        """A new, empty capture. Each opening is an incarnation of its own."""
        source = keys.new_source(self._clock.unix_time(), self._run_id, self._epoch, self.name)
        return capture_over(
            CaptureInterface(self._sink, self.config, self._clock, source, self.name, self._recoveries.count)
        )
