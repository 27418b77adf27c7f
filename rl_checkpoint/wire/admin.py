"""The admin routes of vLLM, SGLang and the trainers that extend them, and what each does to a server.

A trainer sends its weight updates, pauses and sleeps through the gateway. The gateway looks each request up
here, to learn whether it changes the weights and which servers must get it.
"""

import re
from typing import NamedTuple

from yarl import URL

from rl_checkpoint.wire.client import HttpReply, HttpRequest, json_object
from rl_checkpoint.wire.streams import Json

# What a route can change: the base model's weights, a LoRA adapter, or only the server's `weight_version`.
BASE = "base"
ADAPTER = "adapter"
LABEL = "label"
# The states that one route begins and another ends.
PAUSE = "pause"
SLEEP = "sleep"
TRANSFER = "transfer"


class Route(NamedTuple):
    """What an admin route does. A route with no field set changes no weights, and goes to every server."""

    changes: str | None = None
    """`BASE`, `ADAPTER` or `LABEL`."""
    opens: str | None = None
    """The state that it begins: `PAUSE`, `SLEEP` or `TRANSFER`."""
    closes: str | None = None
    """The state that it ends."""
    names_one_server: bool = False
    """Whether its body is meant for one server, as the rank in a weight transfer is."""
    lets_requests_end: bool = False
    """Whether running requests first end under the old weights, as on an SGLang that is not paused."""
    is_whole: bool = True
    """Whether it replaces all weights, whatever they were before."""
    spoils: bool = False
    """Whether it leaves weights that belong to no policy version, as resetting them to random values does."""


UPDATE = Route(BASE)
BROADCAST = Route()
_PARTIAL = Route(BASE, is_whole=False)
_TRANSFER = Route(names_one_server=True)
_SGLANG_TRANSFER = Route(BASE, names_one_server=True, lets_requests_end=True)
ABORTS = {"/abort_request": "rid", "/abort_requests": "request_ids"}
"""The routes that abort requests, each with the field of its body that names them."""
UNLOADS = ("/v1/unload_lora_adapter", "/unload_lora_adapter")
_CHECKERS = ("/weight_checker", "/weights_checker")

VLLM_ROUTES = {
    "/pause": Route(opens=PAUSE),
    "/resume": Route(closes=PAUSE),
    "/sleep": Route(opens=SLEEP),
    "/release_kv_cache_memory": Route(opens=SLEEP),
    "/wake_up": Route(closes=SLEEP),
    "/checkpoint/prepare": Route(opens=SLEEP),
    "/checkpoint/restore": Route(closes=SLEEP),
    "/collective_rpc": _PARTIAL,
    "/v1/load_lora_adapter": Route(ADAPTER),
    "/init_weight_transfer_engine": _TRANSFER,
    "/shutdown_weight_transfer_engine": BROADCAST,
    "/start_weight_update": Route(BASE, opens=TRANSFER, names_one_server=True),
    "/start_draft_weight_update": Route(opens=TRANSFER, names_one_server=True),
    "/update_weights": Route(BASE, names_one_server=True),
    "/finish_weight_update": Route(closes=TRANSFER, names_one_server=True),
    "/update_weight_version": Route(LABEL),
    **dict.fromkeys(("/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache"), BROADCAST),
    **dict.fromkeys(("/start_profile", "/stop_profile", "/abort_requests", "/weight_checker"), BROADCAST),
    "/v1/unload_lora_adapter": BROADCAST,
}
_SGLANG_ROUTES = {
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
    **dict.fromkeys(
        ("/flush_cache", "/abort_request", "/unload_lora_adapter", "/weights_checker"), BROADCAST
    ),
    **dict.fromkeys(("/destroy_weights_update_group", "/freeze_gc", "/configure_logging"), BROADCAST),
}
_TRAINERS_ROUTES = {
    # slime
    "/pull_weights": BROADCAST,
    "/post_process_weights": _PARTIAL,
    # prime-rl
    "/init_broadcaster": _TRANSFER,
    # SkyRL
    "/fetch_weights": BROADCAST,
    "/skyrl/v1/load_lora_adapter": Route(ADAPTER),
    # AReaL
    "/areal_pause_generation": Route(opens=PAUSE),
    "/areal_continue_generation": Route(closes=PAUSE),
    "/areal_update_weights": UPDATE,
    "/areal_update_weights_lora": Route(ADAPTER),
    "/areal_init_weights_update_group": _TRANSFER,
    "/areal_set_update_weight_meta": _TRANSFER,
    "/areal_set_update_weight_meta_lora": _TRANSFER,
    "/areal_update_weights_xccl": Route(BASE, names_one_server=True),
    "/areal_update_weights_lora_xccl": Route(ADAPTER, names_one_server=True),
}
ROUTES = VLLM_ROUTES | _SGLANG_ROUTES | _TRAINERS_ROUTES
_METHODS = {
    "reload_weights": UPDATE,
    "skyrl_sleep_for_weight_sync": Route(opens=SLEEP),
    "skyrl_wake_for_weight_sync": Route(closes=SLEEP),
    "skyrl_set_lora_receive_target": BROADCAST,
    "skyrl_discard_in_memory_lora": BROADCAST,
}
"""The known methods of `/collective_rpc`. Any other is assumed to change a part of the weights."""

TEXT_ROUTES = re.compile(
    r".*/(tokenize|detokenize|render|derender|count_tokens|parse_function_call|separate_reasoning)"
    r"|/ping|/api/show|/v1/responses/[^/]+/cancel"
)
"""The POST routes that change nothing, and that do not run the model."""
MODEL_ROUTES = re.compile(
    r"(/v\d)?/(embeddings|embed|encode|pooling|classify|score|generative_scoring|rerank|decisions|systemone)"
    r"|/v1/audio/\w+"
)
"""The POST routes that run the model without generating, and so are not recorded."""


def route_of(path: str, message: HttpRequest) -> Route | None:
    """Returns what a request does, or None if it is not to a known admin route. The body may matter."""
    if path not in ROUTES:
        return None
    body = json_object(message.body) or {}
    if path == "/collective_rpc":
        return _METHODS.get(str(body.get("method")), _PARTIAL)
    # prime-rl's form of this route names a folder, so its body is the same for every server.
    if path == "/update_weights" and "weight_dir" in body:
        return UPDATE
    if path in _CHECKERS and str(body.get("action")).startswith("reset"):
        return _PARTIAL._replace(spoils=True)
    return ROUTES[path]


def aborts_all(path: str, message: HttpRequest) -> bool:
    """Whether the request aborts every running generation. A pause and a sleep do in their default mode."""
    body = json_object(message.body) or {}
    if path in ("/pause", "/sleep", "/pause_generation", "/areal_pause_generation"):
        return bool((URL(message.target).query.get("mode") or body.get("mode") or "abort") == "abort")
    return bool(body.get("abort_all_requests")) or (path in ABORTS and not body.get(ABORTS[path]))


def has_succeeded(answer: HttpReply) -> bool:
    """Whether an admin request has succeeded. A server may report a failure in the body of a 200."""
    return answer.status == 200 and (json_object(answer.body) or {}).get("success") is not False


def was_already_loaded(answer: HttpReply) -> bool:
    """Whether a server has refused an adapter because it has one of that name."""
    return b"already" in answer.body


def says_paused(refusal: Json) -> bool:
    """Whether vLLM has refused a generation because it is paused."""
    error = refusal.get("error")
    return isinstance(error, dict) and (
        error.get("code") == "engine_paused" or "Generation is paused" in str(error.get("message"))
    )
