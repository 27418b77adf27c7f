"""Decides whether two calls of `RolloutPool.evaluate` are the same evaluation.

The pool puts the key computed here into the ids of an evaluation's calls. So after a restart, only an
evaluation with the same tasks, code, settings and weights finds the stored calls and continues them. Any
doubt gives another key, which costs only a repeated evaluation.
"""

import pickle
import secrets
import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.rollouts import bound, plain_data
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.position import TaskSource

_THIS_PROCESS = secrets.token_hex(8)


def evaluation_key(tasks: TaskSource, play: Play, samples: int, others: object) -> str:
    """Returns a digest of all tasks, the code of `play`, the settings, and the plain data `others`."""
    every_task = [_task_digest(tasks.dataset[index]) for index in range(len(tasks.dataset))]
    variables = [value for value in bound.variables_of(play) or () if isinstance(value, str | int | float)]
    parts = [every_task, parts_of({"play": play}), variables, samples, dict(tasks.sampling), others]
    return plain_data.digest("an evaluation", parts)[:16]


def bound_settings(play: Play) -> list[str]:
    """Returns digests of the dicts, lists, dataclasses and parsed flags that `play` closes over.

    `play` may itself change one, such as a log. So call this only when an evaluation begins.
    """
    digests: list[str | None] = []
    for value in bound.variables_of(play) or ():
        if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value):
            value = {
                name: plain_data.digest_if_plain(field)
                for name, field in getattr(value, "__dict__", {}).items()
            }
        if isinstance(value, dict | list | tuple):
            digests.append(plain_data.digest_if_plain(value))
    return list(filter(None, digests))


def _task_digest(task: object) -> str | None:
    """Returns a digest of any task.

    A pickle may differ between two processes, and a task that cannot be pickled never matches after a
    restart. In both cases the evaluation is played again.
    """
    try:
        return plain_data.digest_if_plain(task) or plain_data.digest("a task", pickle.dumps(task))
    except (pickle.PicklingError, TypeError, AttributeError):
        return str(id(task)) + _THIS_PROCESS


def weights_digest(weights: Any) -> str | None:
    """Returns a digest of the weights' bytes, or None unless they are all tensors, arrays and numbers.

    A path has no digest, because it does not say what the file holds. Catching up accepts retrained weights
    whose fingerprint is close to that of the lost ones. An evaluation needs exactly the same weights, so
    their bytes go into its key whenever the pool has them.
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
