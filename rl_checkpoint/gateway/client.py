"""What a trainer tells its gateway. It needs only the standard library."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from rl_checkpoint import config
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.settings import CONTROL, KEY_HEADER, KEY_VARIABLE


class GatewayError(CheckpointError):
    """The gateway has not confirmed a report. `status` is its answer's, or None if there was none."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def tell(root: str, what: str, **fields: Any) -> dict[str, Any]:
    """Posts to one of the gateway's own routes, and returns its answer."""
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        headers[KEY_HEADER] = key
    request = urllib.request.Request(root.rstrip("/") + CONTROL + what, json.dumps(fields).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=config.GATEWAY_CONTROL_TIMEOUT) as response:
            return dict(json.load(response))
    except urllib.error.HTTPError as error:
        with error:
            if error.code in (404, 405):
                raise GatewayError(f"{root} is no gateway: give the URL of `rl-checkpoint serve`") from None
            raise GatewayError(f"{root} answers {error.code}: {error.read().decode()}", error.code) from None
    except (OSError, HTTPException, ValueError) as error:
        raise GatewayError(f"the gateway at {root} does not answer: {error}") from None
