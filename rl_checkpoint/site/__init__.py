"""What differs from one cluster to the next: its settings, and how its scheduler ends a job.

A *site* is a cluster, and its `Profile` is a file of settings for it. `Preemption` turns the scheduler's
warning into a last save.
"""

from rl_checkpoint.site.preemption import Preemption
from rl_checkpoint.site.profile import Profile, load_profile

__all__ = ["Preemption", "Profile", "load_profile"]
