"""The test kit: the tools that the library's own tests use, for testing your sinks and settings.

A *sink* is the storage backend that batches of tokens are written to. `SinkConformance` is a pytest suite for
one, and `run_state_machine` plays random training jobs on one. `FaultySink` and `ManualClock` inject faults
and control time, and `strategies` draws random calls. The kit needs the extra `testing`.
"""

from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.conformance import SinkConformance
from rl_checkpoint.testing.faults import FaultySink, ManualClock
from rl_checkpoint.testing.machine import run_state_machine
from rl_checkpoint.testing.model import ModelCall, Turn

__all__ = [
    "FaultySink",
    "ManualClock",
    "ModelCall",
    "SinkConformance",
    "Turn",
    "run_state_machine",
    "strategies",
]
