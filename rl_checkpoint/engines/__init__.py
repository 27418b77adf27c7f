"""Adapters that generate a capture's calls on an inference engine, and record the tokens as they come.

A *call* is one generation, and a `Capture` holds the calls of one engine. An adapter continues a call from
whatever the capture holds, so new and restored calls are handled alike. Each adapter has a module of its own
(`transformers`, `vllm`, `openai`, `sglang`), and needs its library only when it is imported.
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
