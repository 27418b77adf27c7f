"""What the user chooses for a gateway, and the names and limits that are fixed.

The command line and the trainers' adapters import this too, so it needs none of the gateway's own packages.
"""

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
KEY_VARIABLE = "RL_CHECKPOINT_API_KEY"
"""The environment variable with the key that clients must send to the gateway."""
KEY_HEADER = "RL-Checkpoint-Key"
"""Carries the gateway's key where the Authorization header is needed for the upstream's own."""
SCOPE_HEADER = "RL-Checkpoint-Scope"
"""A stored call goes only to a request that has the same value in this header as the call's first one."""
REPLY_FIELD = "rl_checkpoint"
"""The field that the gateway adds to a reply, with each call's id and the versions of its tokens."""
TRAFFIC_LOG = "rl_checkpoint.gateway"
"""The logger that tells the user what is being recorded. `serve` shows its lines from the level INFO up."""

MAX_BODY_BYTES = 64 * 2**20
MAX_RUNNING = 8_192
"""How many calls one replica generates at once."""
MAX_PROMPT_TOKENS = 2**24
"""How many tokens a request's prompts may have, counted once for each sample."""
MAX_CONNECTIONS = 2 * MAX_RUNNING
MAX_UPSTREAMS = 4_096
BACKLOG = 4_096
"""How many connections may wait to be accepted, as they do while the gateway opens its store."""
MAX_BYTES_IN_MEMORY = 4 * 2**30
"""The limit for the calls that are not in packs yet. They reach it only while the store is failing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """The flags of `rl-checkpoint serve` under the same names, and the `key` from the environment.

    Raises:
        InvalidValueError: A value is out of range, or the gateway would be open to the network without a
            key. The message names the flag.
    """

    store: str
    upstreams: tuple[str, ...] = ()
    """The inference servers' URLs, without `/v1`."""
    host: str = "127.0.0.1"
    port: int = 8100
    key: str = dataclasses.field(default="", repr=False)
    trusted_network: bool = False
    """Lets the gateway listen beyond loopback without a key."""
    stall_seconds: float = config.STALL_SECONDS
    """How long a server may hold requests without progress before they are moved."""
    update_routes: tuple[str, ...] = ()
    """Admin routes of the trainer's own that change the weights. They go to every server."""
    broadcast_routes: tuple[str, ...] = ()
    """Admin routes of the trainer's own that go to every server, and leave the weights as they are."""
    replicas: int = 1
    stream_every: float = config.STREAM_EVERY
    """The seconds between background saves of new tokens."""
    replay: bool = False
    """Opens replay at the start, since the clients have started over too."""
    command: tuple[str, ...] = ()
    """A harness for the gateway to run. It starts over with the gateway, so this opens replay too."""
    require_recorded: bool = False
    """Refuses a generation that could only be passed through unrecorded."""
    hide_aborts: bool = False
    """Continues a request that an upstream aborts, so that its client does not see the abort."""
    adapter_suffix: str | None = None
    """A regular expression for the version suffix of a LoRA adapter's name."""
    catch_up_steps: int = config.CATCH_UP_STEPS
    """For how many steps after the trainer's save the calls are kept for a catch-up."""
    catch_up_wait: float = config.CATCH_UP_WAIT
    """For how many seconds a request waits for the trainer's next step in a catch-up."""
    keep_versions: int = 16
    """Calls expire after this many weight updates, after `keep_seconds`, or to stay within `keep_bytes`."""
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
        """Whether only this machine can reach the gateway."""
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    """Whether `host` is a loopback address or "localhost". No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def worker_id(root: str) -> str:
    """An upstream's id in the gateway's paths. It is made from the URL, so a config file can state it."""
    return re.sub(r"[^A-Za-z0-9.]+", "-", root.lower().removeprefix("http://")).strip("-")
