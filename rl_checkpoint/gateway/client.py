"""The client with which a trainer tells its gateway what it serves, saves and restores.

It runs in the trainer's environment, so it uses `urllib`, and none of the packages of the `gateway` extra.
"""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterable
from http.client import HTTPException
from typing import Any

from rl_checkpoint import config
from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.errors import CheckpointError, InvalidTypeError, InvalidValueError
from rl_checkpoint.gateway.settings import CONTROL, KEY_HEADER, KEY_VARIABLE
from rl_checkpoint.runtime import checks


class GatewayError(CheckpointError):
    """The gateway has refused a request of a `GatewayClient`, or has not answered it.

    Args:
        message: What went wrong.
        status: The HTTP status of the refusal, which is kept as `status`. It is None if no gateway answered.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class GatewayClient:
    """Sends a trainer's reports to a gateway. Each method blocks until the gateway answers, or for 150 s.

    Call `restored` at every start, `serving` after each weight update, and `saved` after each checkpoint.
    If `RL_CHECKPOINT_API_KEY` is set, its value is sent as the gateway's key. No HTTP proxy is used.

    Args:
        url: Where `rl-checkpoint serve` listens, such as `http://127.0.0.1:8100`. It may end in `/v1`.

    Raises:
        TypeError: `url` is not a string.
        ValueError: `url` does not begin with `http://` or `https://`.
    """

    def __init__(self, url: str) -> None:
        if not checks.name("the gateway's URL", url).startswith(("http://", "https://")):
            raise InvalidValueError(f"the gateway's URL must be like http://127.0.0.1:8100, not {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")

    def serving(self, step: int, trained: Iterable[str] | None = None) -> dict[str, Any]:
        """Says that the servers hold the weights of `step`.

        Args:
            step: How many steps of training these weights have had.
            trained: The ids of the calls that were trained or dropped since the last report. By default
                they are all finished calls that were delivered since, as in a synchronous trainer.

        Returns:
            The gateway's `version` for these weights, and the progress of any catch-up in
            `catch_up_steps_left`, `catch_up_tokens` and `catch_up_tokens_dropped`.

        Raises:
            GatewayError: The gateway does not answer or refuses the report. Its `status` is 409 if a later
                step has been reported since the last `restored`.
            TypeError: `step` is not an integer, or `trained` is a single string.
            ValueError: `step` is negative or above 2**62.
        """
        return self._post("serving", step=step, trained=_id_list(trained))

    def saved(
        self,
        step: int,
        trained: Iterable[str] | None = None,
        *,
        checkpoint: str | None = None,
        identity: object = None,
    ) -> dict[str, Any]:
        """Says that the checkpoint of `step` is written, so that its calls are never given out again.

        Args:
            step: The checkpoint's step.
            trained: The ids of all calls that were received and that no `serving` has listed. By default no
                call that began before this report is replayed.
            checkpoint: A name that tells two checkpoints of one step apart.
            identity: What must stay the same for a catch-up: plain data, functions and classes.

        Returns:
            The gateway's newest `version`, and in `released` how many trained calls it has dropped.

        Raises:
            GatewayError: The gateway does not answer or refuses the report. Its `status` is 503 if it has
                taken note, but could not write to its store.
            TypeError: `step` is not an integer, `trained` is a single string, or `identity` holds
                a value of another kind.
            ValueError: `step` is negative or above 2**62.
        """
        fields = {"step": step, "checkpoint": checkpoint, "identity": _digests(identity)}
        return self._post("saved", **fields, trained=_id_list(trained))

    def restored(
        self,
        step: int,
        *,
        checkpoint: str | None = None,
        identity: object = None,
        max_staleness: int | None = None,
        adapter_suffix: str | None = None,
        catch_up: bool = False,
    ) -> dict[str, Any]:
        """Says that the trainer starts from this checkpoint, whose weights the servers hold.

        From then on, a repeated request gets its stored call (*replay*). Call this before sending any
        request, since the gateway ends those that are running.

        Args:
            step: The checkpoint's step, or 0 at the first start.
            checkpoint: The name that `saved` was given for this checkpoint.
            identity: As in `saved`. If it has changed since then, there is no catch-up.
            max_staleness: Calls that began more updates ago than this are dropped. In a catch-up, the
                batches may differ from the lost ones by this many steps' worth of calls.
            adapter_suffix: A regular expression for the version suffix of an adapter's name.
            catch_up: Whether a restore of the checkpoint before the last one catches up too. Otherwise
                that is a rollback, and nothing is replayed.

        Returns:
            The gateway's `version` for the restored weights, how many `calls` it keeps, how many tokens of
            lost weights it has dropped (`tokens_cut`), and the fields of a catch-up as `serving` gives them.

        Raises:
            GatewayError: The gateway does not answer or refuses the report. Its `status` is 400 for a bad
                argument, such as a suffix that RE2 does not take, and 503 if it could not write to its store.
            TypeError: `step` is not an integer, or `identity` holds a value of another kind.
            ValueError: `step` is negative or above 2**62.
        """
        fields = {"step": step, "checkpoint": checkpoint, "identity": _digests(identity)}
        return self._post(
            "restored",
            **fields,
            max_staleness=max_staleness,
            adapter_suffix=adapter_suffix,
            catch_up=catch_up,
        )

    def confirm(self, upstream: str | None = None) -> dict[str, Any]:
        """Vouches that a server has the newest weights, so that it serves although the gateway cannot tell.

        Args:
            upstream: The server's URL or id. By default, every server that is up is confirmed.

        Returns:
            In `confirmed`, the URLs of the servers that were up, and so are confirmed now.

        Raises:
            GatewayError: The gateway does not answer, or has no such upstream (`status` 400).
        """
        return self._post("confirm", upstream=upstream)

    def status(self) -> dict[str, Any]:
        """Asks for the gateway's status.

        Returns:
            The JSON of `GET /rl-checkpoint/status`, such as the `version`, the trainer's `step`, the state of
            each of the `upstreams`, the calls that are `kept`, and the `counts`.

        Raises:
            GatewayError: The gateway does not answer, or refuses the key.
        """
        return self._request("status", None)

    def _post(self, route: str, **fields: Any) -> dict[str, Any]:
        if "step" in fields:
            fields["step"] = checks.whole_number("step", fields["step"])
        given = {name: value for name, value in fields.items() if value is not None}
        return self._request(route, json.dumps(given).encode())

    def _request(self, route: str, body: bytes | None) -> dict[str, Any]:
        """Sends a POST, or without a body a GET, and returns the reply's JSON."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers[KEY_HEADER] = key
        request = urllib.request.Request(self.url + CONTROL + route, body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=config.GATEWAY_CONTROL_TIMEOUT) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            with error:
                if error.code in (404, 405):
                    message = f"{self.url} is no gateway: give the URL of `rl-checkpoint serve`"
                    raise GatewayError(message) from None
                message = f"{self.url} answers {error.code}: {error.read().decode()}"
                raise GatewayError(message, error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            raise GatewayError(f"the gateway at {self.url} does not answer: {error}") from None


def _id_list(call_ids: Iterable[str] | None) -> list[str] | None:
    if isinstance(call_ids, str):
        raise InvalidTypeError("trained must be a list of call ids, not one string")
    return None if call_ids is None else list(call_ids)


def _digests(identity: object) -> dict[str, str] | None:
    return None if identity is None else parts_of(identity)
