"""What makes two evaluations the same, so that a restart may go on with the stored calls of the first."""

import sys
from collections.abc import Mapping
from typing import Any

from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.rollouts import bound, plain_data
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.position import Tasks


def evaluation_key(tasks: Tasks, play: Play, samples: int, weights: object, others: object) -> str:
    """A digest of the tasks, the code, the settings, the weights as they were passed, and plain `others`.

    A catch-up takes rebuilt weights for the lost ones if they are close. An evaluation must name its weights
    exactly, so their bytes are in the key wherever the pool has them.
    """
    every_task = plain_data.dataset_digest(tasks.dataset, len(tasks.dataset))
    code = [parts_of({"play": play}), bound.digest_of(bound.variables_of(play))]
    parts = [every_task, code, samples, dict(tasks.sampling), _outline(weights), others]
    return plain_data.digest("an evaluation", parts)[:16]


def _outline(weights: Any) -> object:
    torch = sys.modules.get("torch")
    if torch and isinstance(weights, torch.nn.Module):
        weights = weights.state_dict()
    if torch and isinstance(weights, torch.Tensor):
        from rl_checkpoint.weights.digest import tensors_digest

        return tensors_digest([weights])
    if isinstance(weights, Mapping):
        return {str(name): _outline(value) for name, value in weights.items()}
    if isinstance(weights, list | tuple):
        return list(map(_outline, weights))
    return plain_data.outline(weights.tobytes() if hasattr(weights, "tobytes") else weights)
