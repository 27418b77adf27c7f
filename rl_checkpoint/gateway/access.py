"""Decides who may use the gateway, and which of a request's headers go on to the upstream servers.

`GatewayServer` checks every request here first. The gateway passes on admin routes that change the weights,
so it needs a key on any address but loopback. On loopback the danger is a web page in the user's browser.
"""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.settings import (
    KEY_HEADER,
    KEY_VARIABLE,
    SCOPE_HEADER,
    GatewaySettings,
    is_loopback,
)
from rl_checkpoint.wire.client import Headers, passed_on

_CREDENTIAL_HEADERS = ("authorization", "x-api-key")
_HOSTNAME = socket.gethostname().lower()


def check(request: web.Request, settings: GatewaySettings) -> None:
    """Refuses a request that may not use the gateway.

    Raises:
        HTTPStatusError: 401 if the gateway has a key and the request lacks it. 403 if the gateway has no key
            and the request may come from a web page.
    """
    headers = request.headers
    if settings.key:
        bearer = headers.get("Authorization", "").removeprefix("Bearer ")
        if not _is_gateway_key(headers.get(KEY_HEADER, bearer or headers.get("X-Api-Key", "")), settings):
            raise refusal(401, f"the gateway needs its key, as a bearer token or in {KEY_HEADER}")
        return
    if _is_from_remote_page(request):
        raise refusal(403, f"a web page may use the gateway only with a key: set {KEY_VARIABLE}")
    # In DNS rebinding, a page makes its own domain resolve to loopback. The Host header then has that domain.
    host = _host_of(f"//{headers.get('Host', 'localhost')}")
    if not (settings.trusted_network or is_loopback(host) or host == _HOSTNAME or _is_ip_address(host)):
        raise refusal(
            403, "the Host header does not name this machine: to allow that, pass --trusted-network"
        )


def upstream_headers(request: web.Request, settings: GatewaySettings) -> Headers:
    """Returns the request's headers without the gateway's key and scope, which no upstream must see.

    If the key came in the gateway's own header, the usual credential headers are meant for the upstream.
    """
    may_hold_key = _CREDENTIAL_HEADERS if settings.key and KEY_HEADER not in request.headers else ()
    return [
        (name, value)
        for name, value in passed_on(request.headers.items())
        if name.lower() not in (KEY_HEADER.lower(), SCOPE_HEADER.lower())
        if not (name.lower() in may_hold_key and _is_gateway_key(value.removeprefix("Bearer "), settings))
    ]


def owner_of(request: web.Request) -> str:
    """Returns the request's credential, and its scope if it has one.

    The owner is hashed into the key of each stored call, so one client never gets another client's calls.
    """
    credential = next(filter(None, map(request.headers.get, _CREDENTIAL_HEADERS)), "")
    scope = request.headers.get(SCOPE_HEADER)
    return f"{credential}\n{scope}" if scope else credential


def _is_from_remote_page(request: web.Request) -> bool:
    """A browser lets any page send a request to any address, but says which site the page is from."""
    if origin := request.headers.get("Origin"):
        return not is_loopback(_host_of(origin))
    # The GET for an image has no Origin header.
    return request.headers.get("Sec-Fetch-Site") == "cross-site"


def _is_gateway_key(given: str, settings: GatewaySettings) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), settings.key.encode(errors="replace"))


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_ip_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False
