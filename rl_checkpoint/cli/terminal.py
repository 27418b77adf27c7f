"""What the commands say to their user: text that is safe to print, and which extra to install."""

import importlib.util

from rl_checkpoint.errors import CheckpointError


def require(extra: str, *modules: str) -> None:
    """Raises an error that names `extra` unless all of `modules` are installed. It imports none of them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CheckpointError(
                f"{module} is not installed: install rl-checkpoint with its extra [{extra}]"
            )


def one_line(text: str) -> str:
    """Returns the text on one line, with terminal escapes and other unprintable characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
