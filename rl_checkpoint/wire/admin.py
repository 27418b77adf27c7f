"""The admin routes of vLLM and SGLang, and what each does to a server's weights."""

from typing import NamedTuple

from yarl import URL

from rl_checkpoint.wire.client import Answer, Message, json_object

BASE, ADAPTER, LABEL = "base", "adapter", "label"
PAUSE, SLEEP, TRANSFER = "pause", "sleep", "transfer"


class Route(NamedTuple):
    """What an admin route does."""

    changes: str | None = None
    opens: str | None = None
    closes: str | None = None
    names_one_server: bool = False
    lets_requests_end: bool = False
    """Unless it is paused, SGLang ends its running requests under the old weights first."""


_TRANSFER = Route(names_one_server=True)
_SGLANG_TRANSFER = Route(BASE, names_one_server=True, lets_requests_end=True)
ABORTS = {"/abort_request": "rid", "/abort_requests": "request_ids"}
"""The routes that abort requests, and their field that names which."""
UNLOADS = ("/v1/unload_lora_adapter", "/unload_lora_adapter")
ROUTES = {
    # vLLM
    "/pause": Route(opens=PAUSE),
    "/resume": Route(closes=PAUSE),
    "/sleep": Route(opens=SLEEP),
    "/wake_up": Route(closes=SLEEP),
    "/collective_rpc": Route(BASE),
    "/v1/load_lora_adapter": Route(ADAPTER),
    "/init_weight_transfer_engine": _TRANSFER,
    "/start_weight_update": Route(BASE, opens=TRANSFER, names_one_server=True),
    "/update_weights": Route(BASE, names_one_server=True),
    "/finish_weight_update": Route(closes=TRANSFER, names_one_server=True),
    # SGLang
    "/pause_generation": Route(opens=PAUSE),
    "/continue_generation": Route(closes=PAUSE),
    "/release_memory_occupation": Route(opens=SLEEP),
    "/resume_memory_occupation": Route(closes=SLEEP),
    "/update_weights_from_disk": Route(BASE, lets_requests_end=True),
    "/load_lora_adapter": Route(ADAPTER),
    "/load_lora_adapter_from_tensors": Route(ADAPTER, names_one_server=True),
    "/init_weights_update_group": _TRANSFER,
    "/begin_weight_update": _SGLANG_TRANSFER._replace(opens=TRANSFER),
    "/end_weight_update": Route(closes=TRANSFER, names_one_server=True),
    "/plugin_weight_update": _SGLANG_TRANSFER,
    **{f"/update_weights_from_{way}": _SGLANG_TRANSFER for way in ("distributed", "tensor", "ipc")},
    # Both
    "/update_weight_version": Route(LABEL),
    **dict.fromkeys(("/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache"), Route()),
    **dict.fromkeys(("/flush_cache", *UNLOADS, *ABORTS), Route()),
}


def aborts_all(path: str, message: Message) -> bool:
    """Whether the request ends all that are running. A pause and a sleep do, unless they name a mode."""
    body = json_object(message.body) or {}
    if path in ("/pause", "/sleep", "/pause_generation"):
        return bool((URL(message.target).query.get("mode") or body.get("mode") or "abort") == "abort")
    return bool(body.get("abort_all_requests")) or (path in ABORTS and not body.get(ABORTS[path]))


def has_succeeded(answer: Answer) -> bool:
    """A server may report a failure in the body of a 200."""
    return answer.status == 200 and (json_object(answer.body) or {}).get("success") is not False


def was_already_loaded(answer: Answer) -> bool:
    """Whether a server has refused an adapter because it has one of that name."""
    return b"already" in answer.body
