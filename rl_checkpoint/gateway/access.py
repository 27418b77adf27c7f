"""Who may use the gateway, and which of a request's headers go on to the upstreams."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.settings import KEY_HEADER, KEY_VARIABLE, SCOPE_HEADER, Settings, is_loopback
from rl_checkpoint.wire.client import Headers, passed_on

_CREDENTIALS = ("authorization", "x-api-key")
_MACHINE = socket.gethostname().lower()


def check(request: web.Request, settings: Settings) -> None:
    """Raises unless the request has the key. Where there is none, it must not come from a web page."""
    headers = request.headers
    if settings.key:
        bearer = headers.get("Authorization", "").removeprefix("Bearer ")
        if not _is_key(headers.get(KEY_HEADER, bearer or headers.get("X-Api-Key", "")), settings):
            raise refusal(401, f"the gateway needs its key, as a bearer token or in {KEY_HEADER}")
        return
    # A browser lets any page post to any address. It says where the page is from, except for an image's GET.
    origin = headers.get("Origin")
    if not is_loopback(_host_of(origin)) if origin else headers.get("Sec-Fetch-Site") == "cross-site":
        raise refusal(403, f"a web page may use the gateway only with a key: set {KEY_VARIABLE}")
    # A page can also have its own name resolve to loopback.
    host = _host_of(f"//{headers.get('Host', 'localhost')}")
    if not (settings.trusted_network or is_loopback(host) or host == _MACHINE or _is_address(host)):
        raise refusal(
            403, "the Host header does not name this machine: to allow that, pass --trusted-network"
        )


def for_upstream(request: web.Request, settings: Settings) -> Headers:
    """The gateway's key stays here. If that has come in its own header, the others are the upstream's."""
    may_hold_key = _CREDENTIALS if settings.key and KEY_HEADER not in request.headers else ()
    return [
        (name, value)
        for name, value in passed_on(request.headers.items())
        if name.lower() not in (KEY_HEADER.lower(), SCOPE_HEADER.lower())
        if not (name.lower() in may_hold_key and _is_key(value.removeprefix("Bearer "), settings))
    ]


def owner_of(request: web.Request) -> str:
    """What goes into the keys of the request's calls: its credential, and its scope if it has one."""
    credential = next(filter(None, map(request.headers.get, _CREDENTIALS)), "")
    return f"{credential}\n{scope}" if (scope := request.headers.get(SCOPE_HEADER)) else credential


def _is_key(given: str, settings: Settings) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), settings.key.encode(errors="replace"))


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False
