"""The settings of the save loop, and the timeouts and back-offs. Each stands here and nowhere else."""

import math
from dataclasses import dataclass

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Backoff

# All times are in seconds.
DEFAULT_TIMEOUT = 60.0
"""For a cut, a save, a restore and a recovery. A sweep that makes no progress for this long is given up."""
METRICS_TIMEOUT = 5.0
GRACE = 1.0
"""What the sink gets for a step that begins when its operation's deadline has all but passed."""
GRACE_SHARE = 0.1
"""In a save, such a step gets this share of the timeout instead, if that is more."""
CLOSE_TIMEOUT = 5.0
"""How long cleaning up waits for storage or a worker that has stopped answering."""
STREAM_TIMEOUT = 30.0
"""How long a background save waits for its puts before the next one starts."""
STREAM_LAG = 1.0
"""Streaming is behind once saving has taken this long, and also twice its interval."""
PUT_BACKOFF = Backoff(0.02, 1.0)
"""The pauses between a put's tries. `SaveConfig.retries` says how many there are."""
HIDDEN_FILE_BACKOFF = Backoff(0.05, 0.4, factor=3, retries=3)
"""For a file that should exist. A network file system can hide a new one from a reader for a moment."""
RESUME_CHECK_TIMEOUT = 2.0
"""For the listing by which a bare capture checks that the batches of a resumed call are still there."""

ANSWER_GRACE = 0.5
"""For the answer that a worker made at the deadline to reach the driver."""
HEARTBEAT_EVERY = 0.2
"""How often a worker that is still reading says so."""
GREETING_TIMEOUT = 10.0
"""For a new connection to a worker to show its secret."""
PUBLISH_EVERY = 2.0
"""How often a worker hands its metrics to Ray."""
REMOTE_SINK_TIMEOUT = 120.0
"""For one request to a storage unit or to TransferQueue."""
RESERVATION_TIMEOUT = 3.0
"""How long a storage unit keeps room for a writer, which may have died since it asked."""
TRANSFERQUEUE_POLL = 0.25
"""How often a request checks whether TransferQueue has been restarted under it."""

LATER_VERSIONS = 16
"""For how many policy versions saves carry a call of `Checkpoint.later` that nobody has taken up."""
CATCH_UP_STEPS = 100
"""Of how many steps after a save the tokens are kept for catching up."""
CATCH_UP_REPORTS = 100_000
"""How many reports the log of steps holds, with those of batches that were taken under the same weights."""
DEATHS_PER_STEP = 3
"""A lost step on which the job has died this often in a row is taken to be the cause."""
HISTORY_EVENTS = 100
"""How many events of each kind a store's history keeps."""

CLOUD_BACKOFF = Backoff(0.1, 5.0, retries=1_000)
"""It has so many retries that `CLOUD_RETRY_TIMEOUT` always ends them."""
CLOUD_RETRY_TIMEOUT = 60.0
CLOUD_CONNECT_TIMEOUT = 5.0
CLOUD_READ_TIMEOUT = 30.0
CLOUD_REQUEST_TIMEOUT = 3_600.0

STREAM_EVERY = 1.0
"""For `generate`, and for the workers of a `RolloutPool` whose run has no `stream_every`."""
POOL_DEATHS_PER_GROUP = 5
"""A group whose workers have died this often is taken to be the cause."""
POOL_RELOADS = 3
"""How often in a row a pool loads its weights again for servers that have restarted."""
POOL_STALL_SECONDS = 60.0
"""How long a pool's worker may give no answer, or its engine no token, before it is replaced."""
POOL_STATUS_EVERY = 1.0
"""How often a waiting pool asks each worker what its episodes wait for."""
STALLED_STOP_TIMEOUT = 15.0
"""How long a worker whose engine has stalled may take to shut that down."""
REPLAY_WAIT = 2.0
"""How long a replayed episode may take to reach its next recorded step, or to cancel what it did before."""
UPDATE_CUT_TIMEOUT = 5.0
"""For the cut that a pool's worker makes while it loads new weights."""

ENGINE_BACKOFF = Backoff(0.5, 30.0)
SERVER_CONNECT_TIMEOUT = 10.0
SERVER_SILENCE_TIMEOUT = 600.0
"""A request may wait this long in an inference server's queue."""
SERVER_HANG_UP_DELAY = 3.0
"""SGLang ends a request 2 s after its client has hung up."""

LABEL_CHECK_EVERY = 0.1
"""How often we check, while tokens come, that a server which can be updated has the same weights."""
LABEL_CHECK_SILENCE = 0.1
"""A weight update stops the decoding. So tokens that come after this much silence wait for that check."""
FINGERPRINT_TIMEOUT = 30.0
"""A server that takes longer to score the probe is not compared. Later tries get four times as long."""
FINGERPRINT_EVERY = 30.0
"""How often a server that gets requests is compared again, for an update that has left no other sign."""

GATEWAY_SAVE_EVERY = 30.0
"""What streams in between rolls forward, so these saves only free disk and keep a restart short."""
PACK_EVERY = 2.0
"""How often the gateway moves the calls that no request has from memory into packs."""
PACK_BYTES = 6 * 2**20
"""The memory that the calls of one pack have taken. Fewer stay where they are."""
GATEWAY_SAVE_WAIT = 5.0
"""How long a weight update waits for the save that records its version."""
GATEWAY_CONTROL_TIMEOUT = 150.0
"""How long a trainer waits for the gateway to record a save or a restore."""
CATCH_UP_WAIT = 120.0
"""How long a request waits for the trainer's next step, if its call has tokens of a step that is lost."""
REPLY_ORDER_WAIT = 1.0
"""How long replayed answers wait for one that first ended before them, and that nobody has asked for."""
KEEP_ALIVE = 1.0
"""After a break, a stream gets an empty event whenever it has been silent for this long."""
WARM_UP_WAIT = 120.0
"""How long the start of a harness waits for the gateway's probes."""
RETRY_WINDOW = 120.0
"""A client's own retry comes within this time of its hanging up."""
UPSTREAM_WAIT = 600.0
"""How long a request waits for an upstream that can serve it."""
STALL_SECONDS = 60.0
"""How long an upstream may hold requests and make no progress."""
STALL_CHECK_EVERY = 1.0
UPDATE_SPREAD = 10.0
"""How long an update that has come to some servers' own addresses may take to come to the next."""
TRIAL_TOKENS = 4
"""A request that has gained this many tokens since its server died is no longer suspected of that."""
TRIAL_LEAD = 0.5
"""The head start of a suspect that shows no tokens over the probe that stands in for them."""
TRIAL_POLL = 0.02
"""How often a request that waits for the end of a trial looks again. It may be on another replica."""
BAN_SECONDS = 600.0
"""How long a request that has killed two servers is refused."""
DRAIN_SECONDS = 5.0
"""How long a gateway that is told to stop waits for its open requests."""
UPSTREAM_POLL_UP, UPSTREAM_POLL_DOWN = 2.0, 0.25
"""How often we ask a server for a report while it is up, and while it is down."""
UPSTREAM_POLL_TIMEOUT = 30.0
UNHEALTHY_SECONDS = 30.0
"""How long `/health` fails after the gateway has lost its last upstream's weights, or refused a request."""
UPSTREAM_KEEPALIVE = 2.0
"""The servers close an idle connection after 5 s, and a request that met one closing would fail."""
CLIENT_KEEPALIVE = 75.0


@dataclass(frozen=True, kw_only=True)
class SaveConfig:
    """How records are grouped into batches, and how batches are put."""

    batch_size: int = 2_048
    """Records in a batch. Unless they are short, `batch_max_bytes` closes it first."""
    batch_max_tokens: int = 4_194_304
    """Tokens in a batch, prompts included."""
    batch_max_bytes: int = 8 * 2**20
    """Bytes in a batch, columns included."""
    max_in_flight: int = 8
    """Puts at once."""
    max_abandoned: int = 32
    """Puts that run on after their deadline. At this many no put starts, and at half no background one."""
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
