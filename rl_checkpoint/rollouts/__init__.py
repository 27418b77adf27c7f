"""Multi-turn rollouts that survive a restart.

Write an episode as an ordinary async function, `play(episode, task)`, and take finished groups of episodes
from a `RolloutPool`. The pool (`pool.py`) runs in the trainer. Each worker (`worker.py`) has an inference
engine and plays episodes (`episode.py`) on it.
"""

from rl_checkpoint.errors import (
    EpisodeError,
    EpisodeTimeoutError,
    InfrastructureError,
    ReplayError,
    StepError,
)
from rl_checkpoint.rollouts.chat import Chat
from rl_checkpoint.rollouts.episode import Episode, Turn
from rl_checkpoint.rollouts.pool import Group, RolloutPool
from rl_checkpoint.rollouts.worker import RolloutWorker

__all__ = [
    "Chat",
    "Episode",
    "EpisodeError",
    "EpisodeTimeoutError",
    "Group",
    "InfrastructureError",
    "ReplayError",
    "RolloutPool",
    "RolloutWorker",
    "StepError",
    "Turn",
]
