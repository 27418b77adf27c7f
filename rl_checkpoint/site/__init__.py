"""What depends on the cluster: its profile, and its scheduler's warnings."""

from rl_checkpoint.site.preemption import Preemption
from rl_checkpoint.site.profile import Profile, load_profile

__all__ = ["Preemption", "Profile", "load_profile"]
