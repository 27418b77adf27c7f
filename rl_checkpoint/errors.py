"""Every error that the library raises."""


class CheckpointError(Exception):
    """The base of all our errors."""


class InvalidValueError(CheckpointError, ValueError):
    """An argument has a value that cannot be accepted. Nothing was changed."""


class InvalidTypeError(CheckpointError, TypeError, ValueError):
    """An argument has a type that cannot be accepted. Nothing was changed."""


class StorageError(CheckpointError, OSError):
    """A sink or store is down, full or absent. It says nothing about the data in it."""


class TimedOutError(StorageError):
    """A sink made no progress before the deadline."""


class DamagedError(CheckpointError, ValueError):
    """Stored bytes are missing, or are not those that were written."""


class FormatVersionError(CheckpointError, ValueError):
    """Stored bytes are whole, but a newer release wrote them in a format that this one cannot read."""


class FencedError(CheckpointError):
    """A newer `Checkpointer` has opened the store, so this one may no longer write."""


class SaveError(CheckpointError):
    """A save could not account for every call. It committed nothing, and the last checkpoint stands."""


class EngineError(CheckpointError):
    """The engine refused a call, or failed. The call stays open, with every token so far."""


class WeightsError(EngineError):
    """A server does not have the weights that its tokens would be labelled with, or may not have them."""

    is_restart = False
    """Whether the server has only lost them in a restart, so that loading them again mends it."""


class TransientError(EngineError):
    """A request failed in a way that a retry may fix."""


class BadStreamError(TransientError):
    """A stream turned out to be wrong. Only the first `sound` of its tokens are known to be right."""

    def __init__(self, message: str, sound: int) -> None:
        super().__init__(message)
        self.sound = sound


class WeightsChangedError(BadStreamError):
    """The weights changed under a stream. Its tokens after the first `sound` may be of either."""


class EpisodeError(CheckpointError):
    """Episodes have failed. Their calls keep all that they had, and the next `take` plays them again."""

    group: int
    """The number of their group."""
    samples: list[int]
    """Their numbers in the group."""


class EpisodeTimeoutError(EpisodeError, TimeoutError):
    """Episodes have not ended within the timeout of `take` or `evaluate`. They are still being played."""


class InfrastructureError(CheckpointError):
    """Raise it in a step for a failure that is not the model's. The episode fails, whatever it catches."""


class ReplayError(EpisodeError):
    """An episode's code took another path than the one that is recorded in its call."""


class StepError(CheckpointError):
    """The function of an episode's step raised. It holds only that error's text, so that a replay can too."""
