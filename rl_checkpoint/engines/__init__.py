"""Adapters that record an inference engine's tokens in a capture.

An adapter's library needs to be installed only if that adapter is used.
"""

from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.errors import EngineError, WeightsError

__all__ = ["EngineError", "Sampling", "WeightsError"]

DEFAULT_BATCH_SIZE = 16
"""How many calls an engine decodes at once."""

DEFAULT_RETRIES = 5
"""How many times a failed request is retried while the retries produce no new token."""

DEFAULT_CONCURRENCY = 256
"""How many calls an engine keeps on a server at once."""
