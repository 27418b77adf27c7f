"""How the gateway describes itself to operators: in its status, in its Prometheus metrics and in its log."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rl_checkpoint.gateway.entries import FORMS, WHOLE, EntryTable
from rl_checkpoint.weights.view import AGREES, ServerState, View
from rl_checkpoint.wire.streams import Json

STATES = ("serving", "paused", "draining", "stalled", "unconfirmed", "down")
"""The states that an upstream can be in."""

_METRIC_PREFIX = "rl_checkpoint_gateway_"
_HELP_OF_COUNT = {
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
_FAULT_KINDS = ("stall", "deadly_request", "lost_chunk")
_HELP_OF_FIELD = "The field of that name in the status."


def state_of(server: ServerState) -> tuple[str, str | None]:
    """The server's state, which is one of `STATES`, and the reason for it."""
    if not server.is_up:
        return "down", "it does not answer"
    if server.is_stalled:
        return "stalled", "it has held requests for --stall-seconds without any progress"
    if server.problem:
        return "unconfirmed", server.problem
    if server.is_draining:
        return "draining", "it gets no requests until it is added again"
    if server.is_paused:
        return "paused", f"a {min(server.opened, default='pause')} has begun on it, and has not ended"
    return "serving", None


def of_fleet(view: View) -> str:
    """Why no upstream can take a request, for the message of that request's error."""
    if view.is_updating:
        return "a weight update has not ended"
    states = Counter(state_of(server)[0] for server in view.servers.values())
    if "serving" in states:
        return "none has the weights that this call needs"
    if len(states) == 1:
        return f"all are {next(iter(states))}"
    return ", ".join(f"{count} {state}" for state, count in states.items()) or "none has joined"


def of_upstream(server: ServerState, why_down: str | None) -> Json:
    """An upstream's fields in the status. `why_down` is its last error, if it is down."""
    failure = next((outcome for outcome in server.compared.values() if outcome != AGREES), None)
    state, reason = state_of(server)
    return {
        "state": state,
        "reason": why_down or reason,
        "version": None if server.problem else server.version,
        "label": server.label,
        "fingerprint": failure or (AGREES if server.compared else "not taken yet"),
    }


def of_stored_calls(table: EntryTable, *, replays: bool) -> str:
    """The line for the log that says what the store holds, and whether replay is open."""
    is_cut = np.isnan(table["ended"])
    # A whole call that was cut off has nothing to give back, so it is not counted.
    calls = table.rows(~(is_cut & (table["form"] == FORMS.index(WHOLE))))
    cut = int(is_cut[calls].sum())
    tokens = int(table["tokens"][calls].sum())
    use = "replay is open" if replays else "only retries get them until replay is opened"
    return f"the store has {len(calls) - cut:,} finished and {cut:,} cut calls, with {tokens:,} tokens; {use}"


def as_prometheus(status: Json) -> bytes:
    """The numbers in the status that `Control.status` gave, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry)


class _StatusCollector(Collector):
    def __init__(self, status: Json) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from _counters(self._status)
        yield from _gauges(self._status)
        yield from _upstream_gauges(self._status["upstreams"])


def _counters(status: Json) -> Iterator[Metric]:
    for name, description in _HELP_OF_COUNT.items():
        counter = CounterMetricFamily(_METRIC_PREFIX + name, description, labels=["kind"])
        # An alert on a rise needs a value from before it, so faults are shown even while there are none.
        zeros = dict.fromkeys(_FAULT_KINDS if name == "faults" else (), 0)
        for kind, count in (zeros | status["counts"].get(name, {})).items():
            counter.add_metric([kind], count)
        yield counter
    for name in ("catch_up_tokens", "catch_up_tokens_dropped"):
        yield CounterMetricFamily(_METRIC_PREFIX + name, _HELP_OF_FIELD, status[name])


def _gauges(status: Json) -> Iterator[Metric]:
    for name in ("version", "replicas", "replayable", "catch_up_steps_left", "waiting", "updating"):
        yield GaugeMetricFamily(_METRIC_PREFIX + name, _HELP_OF_FIELD, status[name])
    for name, value in status["kept"].items():
        yield GaugeMetricFamily(f"{_METRIC_PREFIX}kept_{name}", _HELP_OF_FIELD, value)
    for name, value in status["store"].items():
        if name != "error":
            yield GaugeMetricFamily(f"{_METRIC_PREFIX}store_{name.replace('/', '_')}", _HELP_OF_FIELD, value)


def _upstream_gauges(upstreams: list[Json]) -> Iterator[Metric]:
    load = GaugeMetricFamily(
        f"{_METRIC_PREFIX}upstream_requests", "Requests under way.", labels=["url", "state"]
    )
    for upstream in upstreams:
        load.add_metric([upstream["url"], upstream["state"]], upstream["requests"])
    yield load
    fleet = GaugeMetricFamily(f"{_METRIC_PREFIX}upstreams", "Upstreams in each state.", labels=["state"])
    for state in STATES:
        fleet.add_metric([state], sum(upstream["state"] == state for upstream in upstreams))
    yield fleet
