"""The gateway's own routes: what a trainer tells it, and what it tells of itself."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.catch_up import Checkpoint
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.gateway.status import STATES
from rl_checkpoint.weights.versions import suffix_pattern
from rl_checkpoint.wire.client import Answer, Message
from rl_checkpoint.wire.streams import Json

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, msgspec.Meta(max_length=1_024)]

_PREFIX = "rl_checkpoint_gateway_"
_COUNTS = {
    "calls": "Samples that were asked for, by where their call came from.",
    "calls_dropped": "Stored calls that were let go, by the reason.",
    "chunks": "Pieces that came from upstream requests which had asked for chunks.",
    "continuations": "Upstream requests that went on from a prefix.",
    "faults": "Upstreams that stalled, requests under which two upstreams died, and chunks never flushed.",
    "moves": "Requests that left an upstream for another, by what had befallen it.",
    "passed_through": "Requests that were not recorded, by the reason.",
    "recorded_whole": "Requests that start over after a break, by the reason.",
    "requests": "Generation requests, by whether they are continued, recorded whole or passed through.",
    "tokens": "Tokens that were generated, reused, or cut because their weights were lost.",
}


class _Serving(msgspec.Struct, forbid_unknown_fields=True):
    step: Count
    trained: list[str] | None = None


class _OfCheckpoint(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    step: Count
    checkpoint: Name | None = None
    identity: Any = None

    def __post_init__(self) -> None:
        self.identity = None if self.identity is None else parts_of(self.identity)

    @property
    def named(self) -> Checkpoint:
        return Checkpoint(self.step, self.checkpoint, self.identity)


class _Saved(_OfCheckpoint):
    trained: list[str] | None = None


class _Restored(_OfCheckpoint):
    max_staleness: Count | None = None
    adapter_suffix: Name | None = None
    catch_up: bool = False


class _Replay(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Confirm(msgspec.Struct, forbid_unknown_fields=True):
    upstream: str | None = None


class _Drain(msgspec.Struct, forbid_unknown_fields=True):
    upstream: str


async def answer(control: Control, fleet: Fleet, route: str, message: Message) -> Answer:
    match message.method, route:
        case "GET", "status":
            return Answer.of(await control.status())
        case "GET", "metrics":
            registry = CollectorRegistry()
            registry.register(_Metrics(await control.status()))
            return Answer(200, [("Content-Type", "text/plain; version=0.0.4")], generate_latest(registry))
        case "POST", "serving":
            serving = _parsed(message, _Serving)
            return Answer.of(await control.reports.serving(serving.step, serving.trained))
        case "POST", "saved":
            saved = _parsed(message, _Saved)
            return Answer.of(await control.reports.saved(saved.named, saved.trained))
        case "POST", "restored":
            told = _parsed(message, _Restored)
            try:
                suffix_pattern(told.adapter_suffix or "")
            except InvalidValueError as error:
                raise refusal(400, str(error)) from None
            return Answer.of(
                await control.reports.restored(
                    told.named, told.max_staleness, told.adapter_suffix, told.catch_up
                )
            )
        case "POST", "replay":
            _parsed(message, _Replay)
            return Answer.of(await control.reports.replay())
        case "POST", "confirm":
            return Answer.of(await fleet.confirm(_parsed(message, _Confirm).upstream))
        case "POST", "drain":
            return Answer.of(await fleet.drain(_parsed(message, _Drain).upstream))
    raise refusal(
        404,
        f"under {CONTROL} are GET status and metrics, "
        "and POST serving, saved, restored, replay, confirm and drain",
    )


def _parsed(message: Message, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(message.body or b"{}", type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise refusal(400, f"{message.target}: {error}") from None


class _Metrics(Collector):
    """The status, for Prometheus."""

    def __init__(self, status: Json) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, description in _COUNTS.items():
            counter = CounterMetricFamily(_PREFIX + name, description, labels=["kind"])
            # An alert on a rise needs a value from before it.
            zeros = dict.fromkeys(("stall", "deadly_request", "lost_chunk") if name == "faults" else (), 0)
            for kind, count in (zeros | status["counts"].get(name, {})).items():
                counter.add_metric([kind], count)
            yield counter
        for name in ("catch_up_tokens", "catch_up_tokens_dropped"):
            yield CounterMetricFamily(_PREFIX + name, "The field of that name in the status.", status[name])
        names = ("version", "replicas", "replayable", "catch_up_steps_left", "waiting", "updating")
        gauges = {name: status[name] for name in names}
        gauges |= {f"kept_{name}": value for name, value in status["kept"].items()}
        gauges |= {
            f"store_{name.replace('/', '_')}": value
            for name, value in status["store"].items()
            if name != "error"
        }
        for name, value in gauges.items():
            yield GaugeMetricFamily(_PREFIX + name, "The field of that name in the status.", value)
        load = GaugeMetricFamily(
            f"{_PREFIX}upstream_requests", "Requests under way.", labels=["url", "state"]
        )
        for upstream in status["upstreams"]:
            load.add_metric([upstream["url"], upstream["state"]], upstream["requests"])
        yield load
        fleet = GaugeMetricFamily(f"{_PREFIX}upstreams", "Upstreams in each state.", labels=["state"])
        for state in STATES:
            fleet.add_metric([state], sum(upstream["state"] == state for upstream in status["upstreams"]))
        yield fleet
