"""Checkpoint RL rollouts in mid-generation, and continue them token for token."""

from rl_checkpoint.capture.capture import Capture
from rl_checkpoint.checkpoint.checkpointer import Checkpointer
from rl_checkpoint.checkpoint.handles import CaptureSpec
from rl_checkpoint.checkpoint.results import Checkpoint, Recovered, Saved
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import (
    CheckpointError,
    DamagedError,
    FencedError,
    FormatVersionError,
    SaveError,
    StorageError,
)
from rl_checkpoint.format.batch import Batch
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Ack, Receipt
from rl_checkpoint.read.prefixes import Restored, restore
from rl_checkpoint.sinks import Sink, open_sink
from rl_checkpoint.store.garbage import sweep
from rl_checkpoint.store.state import UNCHANGED

__all__ = [
    "UNCHANGED",
    "Ack",
    "Batch",
    "Capture",
    "CaptureSpec",
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "DamagedError",
    "FencedError",
    "FormatVersionError",
    "Prefix",
    "Receipt",
    "Recovered",
    "Restored",
    "SaveConfig",
    "SaveError",
    "Saved",
    "Sink",
    "StorageError",
    "open_sink",
    "restore",
    "sweep",
]
