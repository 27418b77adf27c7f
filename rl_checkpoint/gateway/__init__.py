"""The service behind `rl-checkpoint serve`. It stands in an inference server's place, and records its calls.

A *call* is one sample of a request, and an *upstream* is an inference server behind the gateway.

One `Control` owns the store, the index of calls and the versions of the weights. Each `Replica` listens for
clients, and generates their calls into a capture of its own. The control and one replica share an event loop
(`service.py`), or each is a Ray actor (`on_ray.py`). Trainers use only the two names exported here.
"""

from rl_checkpoint.gateway.client import GatewayClient, GatewayError

__all__ = ["GatewayClient", "GatewayError"]
