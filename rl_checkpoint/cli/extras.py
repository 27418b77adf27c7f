"""Saying which extra a command lacks."""

import importlib.util

from rl_checkpoint.errors import CheckpointError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CheckpointError(
                f"{module} is not installed: install rl-checkpoint with its extra [{extra}]"
            )
