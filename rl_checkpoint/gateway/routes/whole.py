"""The handler of a request that is *recorded whole*: any generation that cannot be continued from its tokens.

Examples are `/v1/responses`, `/v1/messages`, and a completion with a presence penalty. The gateway barely
parses such a request. It is one call, however many samples it asks for, and the client gets the server's own
bytes with the gateway's field added. `WholeRunner` sends the request, and stores the reply's headers and
bytes in the fields `headers` and `reply` of the call's last piece.
"""

import re
from typing import Any

import numpy as np

from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.outputs import SampleOutput, SampleSpec
from rl_checkpoint.gateway.routes import base
from rl_checkpoint.gateway.routes.base import RouteHandler
from rl_checkpoint.gateway.routes.skyrl import SkyRLHandler
from rl_checkpoint.wire import settings, sglang, vllm, vllm_chat, whole_replies
from rl_checkpoint.wire.client import JSON_TYPE, Headers, HttpReply, HttpRequest, encoded
from rl_checkpoint.wire.streams import SGLANG, Json

GENERATION_PATHS = re.compile(
    r".*/(generate|\w+_generate|completions|completions/batch|chat|responses|messages|invocations)"
)
"""The paths of the routes that generate, on the servers and in the trainers' own additions to them."""

_SEED_FIELDS: dict[str, tuple[str | None, str]] = {
    vllm.CompletionsStream.path: (None, "seed"),
    vllm_chat.PATH: (None, "seed"),
    "/v1/responses": (None, "seed"),
    vllm.TokenIdStream.path: ("sampling_params", "seed"),
    SkyRLHandler.path: ("sampling_params", "seed"),
    sglang.GenerateStream.path: ("sampling_params", "sampling_seed"),
}
"""For each route that takes a seed: the object that holds it, or None for the body itself, and its name."""


class WholeHandler(RouteHandler):
    """Handles one request that is recorded whole. `target` is its path with its query.

    Attributes:
        has_typed_events: Whether each event of a stream names its type, as on the Messages and Responses
            routes.
        has_known_last_event: Whether we can recognize the event with which a stream on this route ends.
        is_cumulative: Whether each event of a stream repeats all the content before it.
        relayed_frames: The bytes of each event that a streaming client has been sent, or is about to be.
    """

    def __init__(self, path: str, target: str, body: Json, caller: UpstreamCaller) -> None:
        super().__init__(body, caller)
        self.path = path
        self._target = target
        self.has_typed_events = path.endswith(("/messages", "/responses"))
        self.has_known_last_event = self.has_typed_events or path in _SEED_FIELDS
        self.is_cumulative = False
        self.relayed_frames: list[bytes] = []
        self._frames_written = 0
        self._may_set_seed = False

    async def prepare(self) -> None:
        is_sglang = (await self.traits.listing()).kind == SGLANG
        key_settings, seed = self._split_off_seed(is_sglang)
        server_info = sglang.ServerInfo.of(await self.caller.page(sglang.SERVER_INFO) if is_sglang else {})
        self.is_cumulative = self.path == sglang.GenerateStream.path and not server_info.is_incremental
        model = self.body.get("lora_path") or self.body.get("model")
        request_id = self.caller.header("x-request-id") or self.body.get("request_id") or self.body.get("rid")
        self.specs = [
            SampleSpec(
                prompt_ids=np.zeros(0, np.uint32),  # The prompt is among the key's settings.
                body=self.body,
                key_settings={"whole": key_settings},
                model=model if isinstance(model, str) else None,
                request_id=request_id if isinstance(request_id, str) else "",
                seed=seed,
            )
        ]

    def _split_off_seed(self, is_sglang: bool) -> tuple[Json, int | None]:
        """Returns the settings for the call's key, and the client's seed. It also sets `_may_set_seed`.

        A seed that we do not understand stays among the settings, and goes upstream as it came.
        """
        key_settings = base.non_null_fields(self.body, "model", "lora_path", *settings.LABELS)
        nested = key_settings.get("sampling_params")
        if isinstance(nested, dict):  # prime-rl puts its cache salt there, and changes it on every try.
            key_settings["sampling_params"] = base.without(nested, *settings.LABELS)
        if self.path not in _SEED_FIELDS:
            return key_settings, None
        parent, name = _SEED_FIELDS[self.path]
        params = key_settings.get(parent, {}) if parent else key_settings
        if not isinstance(params, dict):
            return key_settings, None
        seed = params.get(name)
        if seed is None:
            # One seed would give equal answers to equal prompts, and on older SGLangs to all `n` samples.
            prompts = [self.body.get(field) for field in ("prompt", "input_ids", "text")]
            is_batch = any(isinstance(prompt, list) and len(prompt) > 1 for prompt in prompts)
            self._may_set_seed = not (is_batch or (is_sglang and params.get("n") not in (None, 1)))
        elif type(seed) is int and -(2**63) <= seed < 2**63 and seed != -1:
            self._may_set_seed = True
            unseeded = base.without(params, name)
            return (key_settings | {parent: unseeded} if parent else unseeded), seed
        return key_settings, None

    def upstream_message(self, output: SampleOutput, seed: int | None) -> HttpRequest:
        """Returns the client's request, with the call's seed if it is safe to set one."""
        body = output.spec.body
        if seed is not None and self._may_set_seed:
            parent, name = _SEED_FIELDS[self.path]
            body = body | ({parent: (body.get(parent) or {}) | {name: seed}} if parent else {name: seed})
        return HttpRequest("POST", self._target, [*self.caller.headers, *JSON_TYPE], b"", body)

    def reply_headers(self) -> Headers:
        # A stored reply has the date and the request id of the request that first got it.
        request_id = self.caller.header("x-request-id")
        return [
            (name, request_id if request_id and name.lower() == "x-request-id" else value)
            for name, value in self.upstream_headers
            if name.lower() != "date"
        ]

    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        body = b"".join(self._finished_frames(outputs[0]))
        return HttpReply(
            200, self.reply_headers(), whole_replies.with_fields(body, encoded(gateway_fields[0]))
        )

    def has_unsent(self, output: SampleOutput) -> bool:
        return self._frames_written < len(self.relayed_frames)

    async def next_events(self, output: SampleOutput, gateway_field: Json | None) -> bytes:
        frames = self._finished_frames(output) if gateway_field else self.relayed_frames
        is_first_write = not self._frames_written
        unwritten = frames[self._frames_written :]
        self._frames_written = len(frames)
        if gateway_field:
            return b"".join(whole_replies.with_last_fields(unwritten, encoded(gateway_field)))
        if is_first_write and (empty_event := whole_replies.empty_chunk(unwritten)):
            self.keep_alive_event = base.encode_events([empty_event])
        return b"".join(unwritten)

    def closing_events(self, outputs: list[SampleOutput]) -> bytes:
        return b""  # The server's own last events are among the frames.

    def error_events(self, error: Json) -> bytes:
        if not self.has_typed_events:
            return super().error_events(error)
        # These routes name each event in a line of its own, and do not end with `[DONE]`.
        event = {"type": "error"} | error
        return b"event: %b\n%b" % (str(event["type"]).encode(), base.encode_events([event]))

    def _finished_frames(self, output: SampleOutput) -> Any:
        """Returns all frames of the finished reply. For a stored reply, it also restores the headers."""
        if not self.upstream_headers:
            self.upstream_headers = [(name, value) for name, value in output.last_fields["headers"]]
        frames = output.last_fields["reply"]
        if output.reused_tokens and self.path.endswith("/responses"):
            # A response repeats fields of its request that are not in the key, so it gets this request's.
            labels = {name: self.body.get(name) for name in settings.LABELS}
            return [whole_replies.with_labels(frame, labels) for frame in frames]
        return frames
