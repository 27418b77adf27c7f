"""Cluster-specific support: site profiles, and handling of the scheduler's pre-emption warnings."""

from rl_checkpoint.site.preemption import Preemption
from rl_checkpoint.site.profile import Profile, load_profile

__all__ = ["Preemption", "Profile", "load_profile"]
