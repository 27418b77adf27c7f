"""What a trainer tells its gateway. It needs none of the packages that the gateway itself does."""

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
    """The gateway has not confirmed a report. `status` is its answer's, or None if there was none."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class GatewayClient:
    """Reports to the gateway at `url`, with the key in `RL_CHECKPOINT_API_KEY` if that is set.

    Each method blocks until the gateway has answered, returns that answer, and raises `GatewayError` if
    there is none or it is a refusal.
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
        """
        return self._tell("serving", step=step, trained=_listed(trained))

    def saved(
        self,
        step: int,
        trained: Iterable[str] | None = None,
        *,
        checkpoint: str | None = None,
        identity: object = None,
    ) -> dict[str, Any]:
        """Says that the checkpoint of `step` is written.

        Args:
            step: The checkpoint's step.
            trained: The ids of all calls that were received and that no `serving` has listed. By default no
                call that began before this report is replayed.
            checkpoint: A name that tells two checkpoints of one step apart.
            identity: What must stay the same for a catch-up: plain data, functions and classes.
        """
        fields = {"step": step, "checkpoint": checkpoint, "identity": _digests(identity)}
        return self._tell("saved", **fields, trained=_listed(trained))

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
        """Says that the trainer starts from this checkpoint, whose weights the servers hold. It opens replay.

        Args:
            step: The checkpoint's step, or 0 at the first start.
            checkpoint: The name that `saved` gave.
            identity: As in `saved`.
            max_staleness: Calls that began more updates ago than this are dropped.
            adapter_suffix: A regular expression for the end of an adapter's name that only gives its version.
            catch_up: Whether a restore of the checkpoint before the last one catches up too.
        """
        fields = {"step": step, "checkpoint": checkpoint, "identity": _digests(identity)}
        return self._tell(
            "restored",
            **fields,
            max_staleness=max_staleness,
            adapter_suffix=adapter_suffix,
            catch_up=catch_up,
        )

    def confirm(self, upstream: str | None = None) -> dict[str, Any]:
        """Vouches that the server at that URL, or by default each that is up, has the newest weights."""
        return self._tell("confirm", upstream=upstream)

    def status(self) -> dict[str, Any]:
        """The gateway's status."""
        return self._ask("status", None)

    def _tell(self, what: str, **fields: Any) -> dict[str, Any]:
        if "step" in fields:
            fields["step"] = checks.whole_number("step", fields["step"])
        given = {name: value for name, value in fields.items() if value is not None}
        return self._ask(what, json.dumps(given).encode())

    def _ask(self, what: str, body: bytes | None) -> dict[str, Any]:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers[KEY_HEADER] = key
        request = urllib.request.Request(self.url + CONTROL + what, body, headers)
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


def _listed(call_ids: Iterable[str] | None) -> list[str] | None:
    if isinstance(call_ids, str):
        raise InvalidTypeError("trained must be a list of call ids, not one string")
    return None if call_ids is None else list(call_ids)


def _digests(identity: object) -> dict[str, str] | None:
    return None if identity is None else parts_of(identity)
