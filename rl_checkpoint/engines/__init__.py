"""Adapters that feed a capture from an inference engine. Each needs its library only if it is used."""

from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.errors import EngineError

__all__ = ["EngineError", "Sampling"]

DEFAULT_BATCH_SIZE = 16
"""How many calls an engine decodes at once."""

DEFAULT_RETRIES = 5
"""How often a request is tried again while that brings no new token."""
