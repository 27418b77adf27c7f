"""The gateway's own routes under `/rl-checkpoint/`: the trainer's reports, operators' commands and status.

A replica's server calls `answer`, which checks the body and calls the control. Unknown fields are refused,
since a misspelt `trained` would otherwise silently change which calls are kept.
"""

from typing import Annotated, Any, TypeVar

import msgspec

from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import status
from rl_checkpoint.gateway.catch_up import TrainerCheckpoint
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.settings import CONTROL
from rl_checkpoint.weights.versions import suffix_pattern
from rl_checkpoint.wire.client import HttpReply, HttpRequest

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, msgspec.Meta(max_length=1_024)]


# The body of each route. `GatewayClient` explains the fields.


class _ServingBody(msgspec.Struct, forbid_unknown_fields=True):
    step: Count
    trained: list[str] | None = None


class _CheckpointBody(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    step: Count
    checkpoint: Name | None = None
    identity: Any = None

    def __post_init__(self) -> None:
        # Hashing it while the body is parsed makes an identity that cannot be hashed a 400.
        self.identity = None if self.identity is None else parts_of(self.identity)

    def to_checkpoint(self) -> TrainerCheckpoint:
        return TrainerCheckpoint(self.step, self.checkpoint, self.identity)


class _SavedBody(_CheckpointBody):
    trained: list[str] | None = None


class _RestoredBody(_CheckpointBody):
    max_staleness: Count | None = None
    adapter_suffix: Name | None = None
    catch_up: bool = False


class _ReplayBody(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _ConfirmBody(msgspec.Struct, forbid_unknown_fields=True):
    upstream: str | None = None


class _DrainBody(msgspec.Struct, forbid_unknown_fields=True):
    upstream: str


async def answer(control: Control, fleet: Fleet, route: str, message: HttpRequest) -> HttpReply:
    """Answers a request whose path after `/rl-checkpoint/` is `route`. `control` and `fleet` may be proxies.

    Raises a refusal with the status 404 for an unknown route, 400 for a bad body, or the route's own.
    """
    match message.method, route:
        case "GET", "status":
            return HttpReply.of(await control.status())
        case "GET", "metrics":
            metrics = status.as_prometheus(await control.status())
            return HttpReply(200, [("Content-Type", "text/plain; version=0.0.4")], metrics)
        case "POST", "serving":
            serving = _parse_body(message, _ServingBody)
            return HttpReply.of(await control.reports.serving(serving.step, serving.trained))
        case "POST", "saved":
            saved = _parse_body(message, _SavedBody)
            return HttpReply.of(await control.reports.saved(saved.to_checkpoint(), saved.trained))
        case "POST", "restored":
            restored = _parse_body(message, _RestoredBody)
            try:
                suffix_pattern(restored.adapter_suffix or "")
            except InvalidValueError as error:
                raise refusal(400, str(error)) from None
            result = await control.reports.restored(
                restored.to_checkpoint(), restored.max_staleness, restored.adapter_suffix, restored.catch_up
            )
            return HttpReply.of(result)
        case "POST", "replay":
            _parse_body(message, _ReplayBody)
            return HttpReply.of(await control.reports.replay())
        case "POST", "confirm":
            return HttpReply.of(await fleet.confirm(_parse_body(message, _ConfirmBody).upstream))
        case "POST", "drain":
            return HttpReply.of(await fleet.drain(_parse_body(message, _DrainBody).upstream))
    raise refusal(
        404,
        f"under {CONTROL} are GET status and metrics, "
        "and POST serving, saved, restored, replay, confirm and drain",
    )


def _parse_body(message: HttpRequest, body_type: type[T]) -> T:
    try:
        return msgspec.json.decode(message.body or b"{}", type=body_type)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise refusal(400, f"{message.target}: {error}") from None
