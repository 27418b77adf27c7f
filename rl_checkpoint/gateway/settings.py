"""What the user chooses for a gateway, and the limits that are fixed."""

import dataclasses
import ipaddress
import math
import re

from rl_checkpoint import config
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import checks

CONTROL = "/rl-checkpoint/"
"""The gateway's own routes lie under this path."""
KEY_VARIABLE, KEY_HEADER = "RL_CHECKPOINT_API_KEY", "RL-Checkpoint-Key"
REPLY_FIELD = "rl_checkpoint"
TRAFFIC_LOG = "rl_checkpoint.gateway"
"""The logger that says what is protected. The command shows its lines from the level INFO on."""

MAX_BODY_BYTES = 64 * 2**20
MAX_RUNNING = 8_192
"""How many calls one replica generates at once."""
MAX_PROMPT_TOKENS = 2**24
"""The tokens of a request's prompts, counted once for each sample."""
MAX_CONNECTIONS = 2 * MAX_RUNNING
BACKLOG = 4_096
MAX_KEPT = 100_000
"""How many calls the gateway retains. A save takes time in proportion to them."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `rl-checkpoint serve`, and the key from the environment."""

    store: str
    upstreams: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8100
    key: str = dataclasses.field(default="", repr=False)
    replicas: int = 1
    stream_every: float = config.STREAM_EVERY
    replay: bool = False
    command: tuple[str, ...] = ()
    """The harness that the gateway runs, whose clients have therefore started over."""
    require_recorded: bool = False
    hide_aborts: bool = False
    adapter_suffix: str | None = None
    catch_up_steps: int = config.CATCH_UP_STEPS
    catch_up_wait: float = config.CATCH_UP_WAIT
    keep_versions: int = 16
    keep_seconds: float = 7 * 24 * 3600.0
    keep_bytes: int = 4 * 2**30

    def __post_init__(self) -> None:
        for name in ("port", "catch_up_steps", "keep_versions", "keep_bytes"):
            checks.whole_number(f"--{name.replace('_', '-')}", getattr(self, name))
        checks.whole_number("--replicas", self.replicas, 1)
        checks.seconds("--catch-up-wait", self.catch_up_wait)
        checks.seconds("--keep-seconds", self.keep_seconds)
        if not 0 < self.stream_every < math.inf:
            raise InvalidValueError(f"--stream-every must be finite and above zero, not {self.stream_every}")
        check_suffix(self.adapter_suffix)
        if self.port >= 2**16:
            raise InvalidValueError(f"--port must be below 65536, not {self.port}")
        if len(set(self.upstreams)) < len(self.upstreams):
            raise InvalidValueError("an upstream is named twice")
        if with_path := [url for url in self.upstreams if url.endswith("/v1")]:
            raise InvalidValueError(f"an upstream is a server's root: leave /v1 off {with_path[0]}")
        if not (self.is_local or self.key):
            raise InvalidValueError(
                f"the gateway passes admin routes on, so on {self.host!r} it needs a key: set {KEY_VARIABLE}"
            )

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def check_suffix(pattern: str | None) -> None:
    try:
        re.compile(str(pattern)), re.compile(f"(?:{pattern})$")
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidValueError(f"the adapter suffix must be a regular expression: {error}") from None
