"""Captures and storage units on Ray. Needs the `ray` extra."""

from rl_checkpoint.runtime import versions

with versions.importing("ray"):
    from rl_checkpoint.cluster.actor import CaptureActor
    from rl_checkpoint.cluster.local import local_cluster
    from rl_checkpoint.cluster.sink import RaySink

__all__ = ["CaptureActor", "RaySink", "local_cluster"]
