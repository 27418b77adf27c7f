"""Attribute changes that can be undone, for a restore or recovery that must happen wholly or not at all.

The operation is given an `ExitStack` as its undo log. If the operation fails or is interrupted, its caller
closes the stack, which reverts the changes in reverse order. Otherwise the stack is simply dropped.
"""

from contextlib import ExitStack


def set_undoably(owner: object, attribute: str, value: object, undo: ExitStack) -> None:
    """Sets an attribute, and registers a callback on `undo` that restores its old value."""
    undo.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)
