"""The errors that the library raises. All derive from `CheckpointError`, so one `except` catches them."""


class CheckpointError(Exception):
    """The base class of every error that rl_checkpoint raises."""


class InvalidValueError(CheckpointError, ValueError):
    """An argument has a value that cannot be accepted. Nothing was changed."""


class InvalidTypeError(CheckpointError, TypeError, ValueError):
    """An argument has a type that cannot be accepted. Nothing was changed."""


class StorageError(CheckpointError, OSError):
    """A sink or store is down, full, absent or not answering.

    The stored data may be intact, so the operation is worth trying again. For bad data, see `DamagedError`.
    """


class TimedOutError(StorageError):
    """A sink made no progress before the deadline, or the operation was cancelled."""


class DamagedError(CheckpointError, ValueError):
    """Stored bytes are missing, or differ from those that were written.

    A restore raises this for a damaged manifest or state file. A damaged batch of tokens does not raise
    there: the calls that it affects are listed in the result's `problems`.
    """


class FormatVersionError(CheckpointError, ValueError):
    """Stored bytes are intact, but in a newer format than this release can read. Upgrade rl-checkpoint."""


class FencedError(CheckpointError):
    """A newer `Checkpointer` has opened the store for writing, so this one may no longer write.

    A store has one writer at a time. To look at a running job without stopping it, pass `read_only=True`.
    """


class SaveError(CheckpointError):
    """A save was refused. Nothing was committed, and the previous checkpoint is still the newest.

    The checkpoint would have lost a call, two captures held the same call, or a call held tokens of a newer
    policy version than the weights being saved. The message names the calls.
    """


class EngineError(CheckpointError):
    """The inference engine refused a call, or failed. The call stays open, and keeps every token so far."""


class WeightsError(EngineError):
    """A server's weights are not known to be those of the policy version that its tokens would be given."""

    is_restart = False
    """Whether the server merely lost the weights in a restart, so that loading them again fixes it."""


class TransientError(EngineError):
    """A request failed in a way that a retry may fix."""


class BadStreamError(TransientError):
    """A server's token stream turned out to be wrong part of the way through.

    Attributes:
        sound: How many tokens at the start of the stream are known to be right.
    """

    def __init__(self, message: str, sound: int) -> None:
        super().__init__(message)
        self.sound = sound


class WeightsChangedError(BadStreamError):
    """A server's weights changed during a stream. Tokens after the first `sound` may be of either version."""


class EpisodeError(CheckpointError):
    """Some episodes of a group have failed. Their progress is kept, and the next `take` runs them again."""

    group: int
    """The number of the group whose episodes failed."""
    samples: list[int]
    """The sample numbers of the failed episodes within that group."""


class EpisodeTimeoutError(EpisodeError, TimeoutError):
    """Some episodes did not end within the timeout of `take` or `evaluate`. They are still running."""


class InfrastructureError(CheckpointError):
    """Raise this in an episode's step for a failure that is not the model's, such as a dead sandbox.

    The episode then fails even if its own code catches the error.
    """


class ReplayError(EpisodeError):
    """After a restart, an episode's code did not repeat the turns and steps that were recorded for it."""


class StepError(CheckpointError):
    """The function given to an episode's `step` raised an exception.

    Only the text of that exception is kept, so that a replay of the episode can raise the same error.
    """
