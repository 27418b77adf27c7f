"""The settings of the save loop. Each default, and its check, stands here and nowhere else."""

import math
from dataclasses import dataclass

from rl_checkpoint import checks
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError

DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True, kw_only=True)
class SaveConfig:
    """How records are grouped into batches, and how batches are put."""

    batch_size: int = 256
    """Records in a batch."""
    batch_max_tokens: int = 4_194_304
    """Tokens in a batch, prompts included."""
    batch_max_bytes: int = 64 * 2**20
    """Bytes in a batch, columns included."""
    max_in_flight: int = 8
    """Puts at once."""
    max_abandoned: int = 32
    """Puts that outlived their deadline and still hang. At this many, no new put starts."""
    retries: int = 2
    """Further tries of a put that raised."""
    stream_every: float | None = None
    """Seconds between background saves, or None for none."""

    def __post_init__(self) -> None:
        for limit in ("batch_size", "batch_max_tokens", "batch_max_bytes", "max_in_flight", "max_abandoned"):
            object.__setattr__(self, limit, checks.whole_number(limit, getattr(self, limit), minimum=1))
        object.__setattr__(self, "retries", checks.whole_number("retries", self.retries))
        if self.stream_every is not None and checks.seconds("stream_every", self.stream_every) in (
            0,
            math.inf,
        ):
            raise InvalidValueError(
                f"stream_every must be finite and above zero, or None for off, not {self.stream_every}"
            )


def config_or_default(config: SaveConfig | None) -> SaveConfig:
    if config is None:
        return SaveConfig()
    if not isinstance(config, SaveConfig):
        raise InvalidTypeError(f"config must be a SaveConfig, not {checks.shown(config)}")
    return config
