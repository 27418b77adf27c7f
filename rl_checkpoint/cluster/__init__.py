"""Rollout workers and storage on a Ray cluster. It needs the `ray` extra.

`actor.py` puts a capture into a Ray actor. The driver reaches it with the requests in `remote.py`, which
travel over the TCP connection in `channel.py`. `sink.py` and `unit.py` are the two ends of `RaySink`, for
workers that cannot reach the storage themselves. `local.py` starts a cluster on one machine.
"""

from rl_checkpoint.runtime import versions

with versions.importing("ray"):
    from rl_checkpoint.cluster.actor import CaptureActor
    from rl_checkpoint.cluster.local import local_cluster
    from rl_checkpoint.cluster.sink import RaySink

__all__ = ["CaptureActor", "RaySink", "local_cluster"]
