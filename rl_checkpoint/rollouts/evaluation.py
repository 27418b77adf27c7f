"""What makes two evaluations the same, so that a restart may go on with the stored calls of the first."""

import pickle
import secrets
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.rollouts import bound, plain_data
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.position import Tasks

_THIS_PROCESS = secrets.token_hex(8)


def evaluation_key(tasks: Tasks, play: Play, samples: int, others: object) -> str:
    """A digest of the tasks, the code, the settings, and plain `others`."""
    every_task = [_task_digest(tasks.dataset[at]) for at in range(len(tasks.dataset))]
    variables = [value for value in bound.variables_of(play) or () if isinstance(value, str | int | float)]
    parts = [every_task, parts_of({"play": play}), variables, samples, dict(tasks.sampling), others]
    return plain_data.digest("an evaluation", parts)[:16]


def _task_digest(task: object) -> str | None:
    """A pickle may differ between two processes, but then the evaluation is only played again."""
    try:
        return plain_data.digest_if_plain(task) or plain_data.digest("a task", pickle.dumps(task))
    except (pickle.PicklingError, TypeError, AttributeError):
        return str(id(task)) + _THIS_PROCESS


def weights_digest(weights: Any) -> str | None:
    """It is None unless the weights are all tensors, arrays and numbers. A path does not say what it holds.

    A catch-up takes rebuilt weights for the lost ones if they are close. An evaluation must name its weights
    exactly, so their bytes are in its key wherever the pool has them.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(weights, torch.nn.Module):
        weights = weights.state_dict()
    if torch and isinstance(weights, torch.Tensor):
        from rl_checkpoint.weights.digest import tensors_digest

        return tensors_digest([weights])
    if isinstance(weights, Mapping | list | tuple):
        named = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        parts = {str(name): weights_digest(value) for name, value in named}
        return plain_data.digest("weights", parts) if parts and all(parts.values()) else None
    if isinstance(weights, np.ndarray):
        return plain_data.digest("weights", weights.tobytes())
    return plain_data.digest("weights", weights) if isinstance(weights, int | float) else None
