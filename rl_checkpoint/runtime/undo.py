"""Changes that can be taken back, for operations that must happen wholly or not at all."""

from contextlib import ExitStack


def set_undoably(owner: object, attribute: str, value: object, undo: ExitStack) -> None:
    """Set an attribute, and give `undo` what sets it back."""
    undo.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)
