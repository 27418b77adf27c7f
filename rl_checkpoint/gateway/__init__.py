"""The service behind `rl-checkpoint serve`. It stands in an inference server's place, and records its calls.

One `Control` owns the store, the index of calls and the weights' versions. Each `Replica` listens for
clients, and generates their calls into a capture of its own. They share an event loop, or are Ray actors.
"""

from rl_checkpoint.gateway.client import GatewayClient, GatewayError

__all__ = ["GatewayClient", "GatewayError"]
