"""Captures and storage units on Ray. Needs the `ray` extra."""

from rl_checkpoint.cluster.local import local_cluster

__all__ = ["local_cluster"]
