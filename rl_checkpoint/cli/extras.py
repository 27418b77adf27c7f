"""Tells the user which optional dependencies a command needs."""

import importlib.util

from rl_checkpoint.errors import CheckpointError


def require(extra: str, *modules: str) -> None:
    """Raises an error that names `extra` unless all of `modules` are installed. It imports none of them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CheckpointError(
                f"{module} is not installed: install rl-checkpoint with its extra [{extra}]"
            )
