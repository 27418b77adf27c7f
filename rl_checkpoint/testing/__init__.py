"""Test your own sinks and settings as hard as the library tests its own. Needs the `testing` extra."""

from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.clock import ManualClock
from rl_checkpoint.testing.conformance import SinkConformance
from rl_checkpoint.testing.faults import FaultySink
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
