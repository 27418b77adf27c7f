"""`SaveConfig`, and the library's default timeouts, intervals and limits.

Each value is defined only here, so that values which depend on each other can be compared. All times are in
seconds.
"""

import math
from dataclasses import dataclass

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Backoff

# Saving and restoring.
DEFAULT_TIMEOUT = 60.0
"""The default timeout of a cut, save, restore or recovery. Garbage collection gives up after this long
without progress."""
METRICS_TIMEOUT = 5.0
"""How long `Checkpointer.metrics` waits for the captures by default."""
GRACE = 1.0
"""The least time that the sink gets for a step that starts when its operation has almost timed out."""
GRACE_SHARE = 0.1
"""In a save, such a step gets this fraction of the save's timeout, if that is longer than `GRACE`."""
CLOSE_TIMEOUT = 5.0
"""How long cleaning up waits for storage or a worker that has stopped answering."""
STREAM_TIMEOUT = 30.0
"""How long a background save waits for its puts before the next one starts."""
STREAM_LAG = 1.0
"""Streaming counts as behind when a background save takes longer than both this and twice its interval."""
PUT_BACKOFF = Backoff(0.02, 1.0)
"""The pauses between the tries of a put. `SaveConfig.retries` gives the number of retries."""
HIDDEN_FILE_BACKOFF = Backoff(0.05, 0.4, factor=3, retries=3)
"""Retries for a file that should exist. A network file system can hide a new file for a moment."""
RESUME_CHECK_TIMEOUT = 2.0
"""How long a capture outside a run waits for the listing that shows whether its resumed calls' batches still
exist."""

# Ray workers and remote sinks.
ANSWER_GRACE = 0.5
"""Extra time for an answer that a worker sent at the deadline to reach the driver."""
HEARTBEAT_EVERY = 0.2
"""How often a worker that is still reading calls from the sink tells the driver that it is alive."""
GREETING_TIMEOUT = 10.0
"""How long a new connection to a worker has to send the shared secret."""
PUBLISH_EVERY = 2.0
"""How often a worker hands its metrics to Ray."""
REMOTE_SINK_TIMEOUT = 120.0
"""The timeout of one request to a `RaySink`'s storage unit or to TransferQueue."""
RESERVATION_TIMEOUT = 3.0
"""How long a storage unit reserves buffer space for a writer, which may have died since it asked."""
TRANSFERQUEUE_POLL = 0.25
"""How often a waiting request checks whether TransferQueue has been restarted."""

# Rolling forward and catching up. A *lost step* was trained after the last save, so a kill lost its weights.
LATER_VERSIONS = 16
"""For how many policy versions saves keep a call of `Checkpoint.later` that has not been resumed."""
CATCH_UP_STEPS = 100
"""The tokens of at most this many training steps after a save are kept for catching up."""
CATCH_UP_REPORTS = 100_000
"""The most trainer reports that the step log holds. One policy version can have many reports."""
DEATHS_PER_STEP = 3
"""If the job dies this many times in a row on one lost step, that step's batch is assumed to be the cause."""
HISTORY_EVENTS = 100
"""How many events of each kind a store's history keeps."""

# Object stores.
CLOUD_BACKOFF = Backoff(0.1, 5.0, retries=1_000)
"""The retry count is so high that `CLOUD_RETRY_TIMEOUT` is always what ends the retries."""
CLOUD_RETRY_TIMEOUT = 60.0
CLOUD_CONNECT_TIMEOUT = 5.0
CLOUD_READ_TIMEOUT = 30.0
CLOUD_REQUEST_TIMEOUT = 3_600.0

# The rollout pool and the `generate` command.
STREAM_EVERY = 1.0
"""The default interval of background saves in the gateway, `generate`, a pool and the trainers' adapters."""
POOL_DEATHS_PER_GROUP = 5
"""If the workers running a group die this many times, the group is assumed to be the cause."""
POOL_RELOADS = 3
"""How many times in a row a pool loads its weights again into servers that have restarted."""
POOL_STALL_SECONDS = 60.0
"""How long a pool's worker may go without answering, or its engine without a token, before it is replaced."""
POOL_STATUS_EVERY = 1.0
"""How often a waiting pool asks each worker what its episodes wait for."""
STALLED_STOP_TIMEOUT = 15.0
"""How long a worker may take to shut down an engine that has stalled."""
REPLAY_WAIT = 2.0
"""How long a replayed episode may take to reach its next recorded step, or to repeat a recorded cancellation.
"""
UPDATE_CUT_TIMEOUT = 5.0
"""The timeout of the cut that a pool's worker makes while it loads new weights."""

# Inference servers.
ENGINE_BACKOFF = Backoff(0.5, 30.0)
SERVER_CONNECT_TIMEOUT = 10.0
SERVER_SILENCE_TIMEOUT = 600.0
"""How long a server may send nothing. It is long because a request may wait in the server's queue."""
SERVER_HANG_UP_DELAY = 3.0
"""How long a server may take to notice a disconnect. SGLang ends a request 2 s after its client has gone."""

# Checking which weights a server has.
LABEL_CHECK_EVERY = 0.1
"""How often a server that can be updated is asked for its weights' label while it sends tokens."""
LABEL_CHECK_SILENCE = 0.1
"""A weight update pauses decoding, so tokens that arrive after this much silence wait for a label check."""
FINGERPRINT_TIMEOUT = 30.0
"""The fingerprint check is skipped for a server that takes longer than this to score the probe. Later tries
get four times as long."""
FINGERPRINT_EVERY = 30.0
"""How often a busy server's fingerprint is checked again, to find an update that has left no other sign."""

# The gateway. An *upstream* is an inference server behind it.
GATEWAY_SAVE_EVERY = 30.0
"""The interval of the gateway's saves. Tokens streamed between saves survive a restart anyway, so these saves
only free disk space and keep a restart short."""
PACK_EVERY = 2.0
"""How often the gateway moves calls that no request is using from memory into compressed files (*packs*)."""
PACK_BYTES = 6 * 2**20
"""A pack is written once the calls waiting for it take this much memory."""
GATEWAY_SAVE_WAIT = 5.0
"""How long a weight update waits for the save that records its version."""
GATEWAY_CONTROL_TIMEOUT = 150.0
"""How long a trainer waits for the gateway to record a save or a restore."""
CATCH_UP_WAIT = 120.0
"""How long a request waits for the trainer's next step, if its call has tokens of a lost step."""
REPLY_ORDER_WAIT = 1.0
"""How long replayed answers wait for an answer that originally ended before them, but that no client has
asked for yet."""
KEEP_ALIVE = 1.0
"""After an interruption, a stream is sent an empty event whenever it has been silent for this long."""
WARM_UP_WAIT = 120.0
"""How long the start of a harness waits for the gateway to finish probing its upstreams."""
RETRY_WINDOW = 120.0
"""The same request, sent within this time of its client's disconnecting, counts as a retry."""
UPSTREAM_WAIT = 600.0
"""How long a request waits for an upstream that can serve it."""
STALL_SECONDS = 60.0
"""How long an upstream may hold requests without progress before it counts as stalled."""
STALL_CHECK_EVERY = 1.0
UPDATE_SPREAD = 10.0
"""When a trainer updates the servers directly, how long the update may take to reach the next server."""
TRIAL_TOKENS = 4
"""A request whose server died is suspected of having crashed it, until it has gained this many tokens on
another server. That test is the request's *trial*."""
TRIAL_LEAD = 0.5
"""A suspected request that does not stream has no tokens to count, so a probe is sent this long after it to
see whether the server is alive."""
TRIAL_POLL = 0.02
"""How often a request that waits for a trial to end checks again. The trial may be on another replica."""
BAN_SECONDS = 600.0
"""How long a request is refused after two servers have died while running it."""
DRAIN_SECONDS = 5.0
"""How long a gateway that is told to stop waits for its open requests."""
UPSTREAM_POLL_UP = 2.0
"""How often a server is asked for its status while it is up."""
UPSTREAM_POLL_DOWN = 0.25
"""How often a server is asked for its status while it is down."""
UPSTREAM_POLL_TIMEOUT = 30.0
UNHEALTHY_SECONDS = 30.0
"""How long `/health` fails after the gateway has lost its last upstream's weights, or refused a request."""
UPSTREAM_KEEPALIVE = 2.0
"""How long an idle connection to a server is reused. Servers close one after 5 s, and a request sent at that
moment would fail."""
CLIENT_KEEPALIVE = 75.0


@dataclass(frozen=True, kw_only=True)
class SaveConfig:
    """How a capture groups new tokens into batches, and how it writes them to its sink.

    A *record* is what is new in one call since that call was last saved. A *batch* is a group of records,
    stored together or not at all, and a *put* is one write of a batch. Larger batches make fewer files.
    Smaller ones let a slow sink save more before a deadline, and put fewer calls at risk from one damaged
    file. A record that exceeds a limit by itself gets a batch of its own.

    Args:
        batch_size: The most records in a batch. Unless they are short, `batch_max_bytes` is reached first.
        batch_max_tokens: The most tokens in a batch, prompts included.
        batch_max_bytes: The most bytes in a batch, columns and metadata included.
        max_in_flight: The most puts that a cut runs at once. This also bounds the memory that a cut adds.
        max_abandoned: The most puts that may still be running after their deadline. At this many no new put
            starts, and at half as many no background put does, so a hung sink cannot use up threads and
            memory.
        retries: How many more times a put is tried after it has raised. Each try uses a new key.
        stream_every: The seconds between background saves, or None to save only when asked.

    Raises:
        TypeError: `stream_every` is not a number, or another field is not an integer.
        ValueError: A limit is below 1, `retries` is negative, or `stream_every` is not positive and finite.
    """

    batch_size: int = 2_048
    batch_max_tokens: int = 4_194_304
    batch_max_bytes: int = 8 * 2**20
    max_in_flight: int = 8
    max_abandoned: int = 32
    retries: int = 2
    stream_every: float | None = None

    def __post_init__(self) -> None:
        for limit in ("batch_size", "batch_max_tokens", "batch_max_bytes", "max_in_flight", "max_abandoned"):
            object.__setattr__(self, limit, checks.whole_number(limit, getattr(self, limit), minimum=1))
        object.__setattr__(self, "retries", checks.whole_number("retries", self.retries))
        if self.stream_every is None:
            return
        if checks.seconds("stream_every", self.stream_every) in (0, math.inf):
            raise InvalidValueError(
                f"stream_every must be finite and above zero, or None for off, not {self.stream_every}"
            )


def config_or_default(config: SaveConfig | None) -> SaveConfig:
    """Checks a user's `config` argument, and returns the default settings for None."""
    if config is None:
        return SaveConfig()
    if not isinstance(config, SaveConfig):
        raise InvalidTypeError(f"config must be a SaveConfig, not {checks.shown(config)}")
    return config
