"""How the gateway describes its upstreams and its stored calls, in the status and in the log."""

from collections.abc import Collection

from rl_checkpoint.gateway.index import WHOLE, Entry
from rl_checkpoint.weights.view import AGREES, Server
from rl_checkpoint.wire.streams import Json


def of_upstream(server: Server) -> Json:
    failure = next((outcome for outcome in server.compared.values() if outcome != AGREES), None)
    return {
        "state": "down" if not server.is_up else "unconfirmed" if server.problem else "serving",
        "reason": server.problem,
        "version": None if server.problem else server.version,
        "label": server.label,
        "fingerprint": failure or (AGREES if server.compared else "not taken yet"),
    }


def of_stored_calls(entries: Collection[Entry], *, replays: bool) -> str:
    """A whole call that was cut has nothing to give back, so it is not counted."""
    calls = [entry for entry in entries if not (entry.form == WHOLE and entry.is_cut)]
    cut = sum(entry.is_cut for entry in calls)
    tokens = sum(entry.extent.tokens for entry in calls if entry.extent)
    use = "replay is open" if replays else "only retries get them until replay is opened"
    return f"the store has {len(calls) - cut:,} finished and {cut:,} cut calls, with {tokens:,} tokens; {use}"
