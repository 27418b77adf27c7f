"""How the gateway describes its upstreams and its stored calls, in the status and in the log."""

from collections import Counter

import numpy as np

from rl_checkpoint.gateway.entries import FORMS, WHOLE, EntryTable
from rl_checkpoint.weights.view import AGREES, Server, View
from rl_checkpoint.wire.streams import Json

STATES = ("serving", "paused", "draining", "stalled", "unconfirmed", "down")


def state_of(server: Server) -> tuple[str, str | None]:
    """One of `STATES`, and the reason for it."""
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
    """Why no upstream takes a request."""
    if view.is_updating:
        return "a weight update has not ended"
    states = Counter(state_of(server)[0] for server in view.servers.values())
    if "serving" in states:
        return "none has the weights that this call needs"
    if len(states) == 1:
        return f"all are {next(iter(states))}"
    return ", ".join(f"{count} {state}" for state, count in states.items()) or "none has joined"


def of_upstream(server: Server, why_down: str | None) -> Json:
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
    """A whole call that was cut has nothing to give back, so it is not counted."""
    is_cut = np.isnan(table["ended"])
    calls = table.rows(~(is_cut & (table["form"] == FORMS.index(WHOLE))))
    cut, tokens = int(is_cut[calls].sum()), int(table["tokens"][calls].sum())
    use = "replay is open" if replays else "only retries get them until replay is opened"
    return f"the store has {len(calls) - cut:,} finished and {cut:,} cut calls, with {tokens:,} tokens; {use}"
