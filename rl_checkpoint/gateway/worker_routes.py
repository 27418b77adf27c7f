"""The HTTP routes by which inference servers are added to the gateway, listed and removed.

They copy the routes and replies of SGLang's router, which calls a server a *worker*. So a trainer that
registers its engines with that router can use the gateway in its place. `GatewayServer` sends such requests
here, and the `Fleet` carries them out.
"""

from collections.abc import Mapping
from urllib.parse import unquote

from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.settings import worker_id
from rl_checkpoint.wire.client import HttpReply, HttpRequest, checked_url, json_object
from rl_checkpoint.wire.streams import Json

WORKERS = "/workers"
_OLDER_ROUTES = ("/add_worker", "/list_workers", "/remove_worker")
"""The names that earlier releases of the router have for the same routes."""
_HEALTHY_STATES = ("serving", "paused", "draining")


def is_worker_route(path: str) -> bool:
    """Returns whether `answer` handles this path."""
    return path in _OLDER_ROUTES or path == WORKERS or path.startswith(f"{WORKERS}/")


async def answer(fleet: Fleet, raw_path: str, query: Mapping[str, str], message: HttpRequest) -> HttpReply:
    """Carries out a request to `/workers`, `/workers/ID` or an older route, and returns the reply.

    Raises:
        HTTPStatusError: The request is malformed, names an unknown server, or adds one that is refused.
    """
    route, _, name = raw_path.removeprefix("/").partition("/")
    fields: Json = {**query, **(json_object(message.body) or {})}
    match message.method, route, unquote(name):
        case "GET", "workers", "":
            workers = await _listed_workers(fleet)
            counts = {"regular_count": len(workers), "prefill_count": 0, "decode_count": 0}
            return HttpReply.of({"workers": workers, "total": len(workers), "stats": counts})
        case "GET", "workers", name:
            for worker in await _all_workers(fleet):
                if name in (worker["id"], worker["url"]):
                    return HttpReply.of(worker)
            raise refusal(404, "no upstream has that id")
        case "POST", "workers", "":
            root = _root_to_add(fields)
            await fleet.add(root)
            added = {"worker_id": worker_id(root), "url": root, "location": f"{WORKERS}/{worker_id(root)}"}
            return HttpReply.of({"status": "accepted"} | added)
        case "DELETE", "workers", name if name:
            root = await fleet.remove(name)
            return HttpReply.of({"status": "accepted", "worker_id": worker_id(root), "url": root})
        case "GET", "list_workers", "":
            return HttpReply.of({"urls": [worker["url"] for worker in await _listed_workers(fleet)]})
        case "POST", "add_worker", "":
            root = _root_to_add(fields)
            await fleet.add(root)
            return _text_reply(f"Successfully added worker: {root}")
        case "POST", "remove_worker", "":
            root = await fleet.remove(_url_in(fields))
            return _text_reply(f"Successfully removed worker: {root}")
    raise refusal(405, f"{WORKERS} takes GET and POST, and {WORKERS}/ID takes GET and DELETE")


async def _all_workers(fleet: Fleet) -> list[Json]:
    return [
        upstream
        | {
            "worker_type": "regular",
            "is_healthy": upstream["state"] in _HEALTHY_STATES,
            "load": upstream["requests"],
        }
        for upstream in (await fleet.status())["upstreams"]
    ]


async def _listed_workers(fleet: Fleet) -> list[Json]:
    """Leaves out the added servers that have gone down.

    slime sends an abort to each listed server after every rollout, and tries a dead one for a minute.
    """
    gone = await fleet.departed()
    return [worker for worker in await _all_workers(fleet) if worker["url"] not in gone]


def _url_in(fields: Json) -> str:
    if not isinstance(url := fields.get("url"), str):
        raise refusal(400, 'name the server, as in {"url": "http://10.0.0.5:8000"}')
    return url


def _root_to_add(fields: Json) -> str:
    if fields.get("worker_type") not in (None, "regular"):
        raise refusal(400, "the gateway takes only regular workers, and none that only prefills or decodes")
    if fields.get("api_key"):
        raise refusal(400, "the gateway keeps no key of a server's: the clients' requests bring it")
    try:
        return checked_root(_url_in(fields))
    except CheckpointError as error:
        raise refusal(400, str(error)) from None


def checked_root(url: str) -> str:
    """Returns a server's base URL without a final slash. Any other text raises `InvalidValueError`."""
    return checked_url(url, "http://localhost:8000", "the clients' requests", is_root=True)


def _text_reply(line: str) -> HttpReply:
    return HttpReply(200, [("Content-Type", "text/plain; charset=utf-8")], line.encode())
