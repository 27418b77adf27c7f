"""The service behind `rl-checkpoint serve`. It stands in an inference server's place, and records its calls.

A *call* is one sample of a request, and an *upstream* is an inference server behind the gateway. An *answer*
is what the model generates, and a *reply* is the HTTP message that carries it. A call is *cut off* if its
request ends before its answer does, which has nothing to do with `Capture.cut`. A *whole call* is one that
cannot be continued from its tokens, so that only its finished reply is stored. A *layout* is a version of the
gateway's stored format.

One `Control` owns the store, the index of calls and the versions of the weights. Each `Replica` listens for
clients, and generates their calls into a capture of its own. The control and one replica share an event loop
(`service.py`), or each is a Ray actor (`on_ray.py`). Trainers use only the two names exported here.
"""

from rl_checkpoint.gateway.client import GatewayClient, GatewayError

__all__ = ["GatewayClient", "GatewayError"]
