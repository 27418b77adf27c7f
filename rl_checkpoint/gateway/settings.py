"""What the user chooses for a gateway, and the limits that are fixed."""

import dataclasses
import ipaddress
import math
import re

from rl_checkpoint import config
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import checks
from rl_checkpoint.weights.versions import suffix_pattern

CONTROL = "/rl-checkpoint/"
"""The gateway's own routes lie under this path."""
KEY_VARIABLE, KEY_HEADER = "RL_CHECKPOINT_API_KEY", "RL-Checkpoint-Key"
SCOPE_HEADER = "RL-Checkpoint-Scope"
"""A stored call goes only to a request with the same value in this header, or likewise with none."""
REPLY_FIELD = "rl_checkpoint"
TRAFFIC_LOG = "rl_checkpoint.gateway"
"""The logger that says what is protected. The command shows its lines from the level INFO on."""

MAX_BODY_BYTES = 64 * 2**20
MAX_RUNNING = 8_192
"""How many calls one replica generates at once."""
MAX_PROMPT_TOKENS = 2**24
"""The tokens of a request's prompts, counted once for each sample."""
MAX_CONNECTIONS = 2 * MAX_RUNNING
MAX_UPSTREAMS = 4_096
BACKLOG = 4_096
MAX_BYTES_IN_MEMORY = 4 * 2**30
"""For the calls that are not in packs. They come to that much only while the store fails."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `rl-checkpoint serve`, and the key from the environment."""

    store: str
    upstreams: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 8100
    key: str = dataclasses.field(default="", repr=False)
    trusted_network: bool = False
    stall_seconds: float = config.STALL_SECONDS
    update_routes: tuple[str, ...] = ()
    broadcast_routes: tuple[str, ...] = ()
    """Admin routes of the trainer's own, which do and do not change the weights."""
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
    keep_bytes: int = 32 * 2**30

    def __post_init__(self) -> None:
        for name in ("port", "catch_up_steps", "keep_versions", "keep_bytes"):
            checks.whole_number(f"--{name.replace('_', '-')}", getattr(self, name))
        checks.whole_number("--replicas", self.replicas, 1)
        checks.seconds("--catch-up-wait", self.catch_up_wait)
        checks.seconds("--keep-seconds", self.keep_seconds)
        for flag, seconds in (("--stream-every", self.stream_every), ("--stall-seconds", self.stall_seconds)):
            if not 0 < seconds < math.inf:
                raise InvalidValueError(f"{flag} must be finite and above zero, not {seconds}")
        if self.adapter_suffix:
            suffix_pattern(self.adapter_suffix)
        for path in self.update_routes + self.broadcast_routes:
            if not re.fullmatch(r"(/[^/?#\s]+)+", path):
                raise InvalidValueError(f"a route is a path such as /my_update, not {path!r}")
            if path in self.update_routes and path in self.broadcast_routes:
                raise InvalidValueError(f"{path} is named as both an update and a broadcast")
        if self.port >= 2**16:
            raise InvalidValueError(f"--port must be below 65536, not {self.port}")
        if len(set(map(worker_id, self.upstreams))) < len(self.upstreams):
            raise InvalidValueError("an upstream is named twice")
        if len(self.upstreams) > MAX_UPSTREAMS:
            raise InvalidValueError(f"a gateway may have {MAX_UPSTREAMS:,} upstreams")
        if not (self.is_local or self.key or self.trusted_network):
            raise InvalidValueError(
                f"the gateway passes admin routes on, so on {self.host!r} it needs a key: set "
                f"{KEY_VARIABLE}, or pass --trusted-network if all who can reach it may change the weights"
            )

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def worker_id(root: str) -> str:
    """An upstream's name in paths. It follows from its URL, so that a configuration can name it."""
    return re.sub(r"[^A-Za-z0-9.]+", "-", root.lower().removeprefix("http://")).strip("-")
