"""A request that is recorded whole: any that generates, and cannot go on from its tokens.

It is one call, however many samples it asks for. The client gets the server's own bytes, and our field.
"""

import re
from typing import Any

import numpy as np

from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.outputs import Output, SampleSpec
from rl_checkpoint.gateway.routes import exchange, skyrl
from rl_checkpoint.gateway.routes.exchange import Recorded
from rl_checkpoint.wire import settings, sglang, vllm, vllm_chat, whole_replies
from rl_checkpoint.wire.client import JSON_TYPE, Answer, Headers, Message, encoded
from rl_checkpoint.wire.streams import SGLANG, Json

GENERATES = re.compile(
    r".*/(generate|\w+_generate|completions|completions/batch|chat|responses|messages|invocations)"
)
"""The paths of the routes that generate, on the servers and in the trainers' own additions to them."""

_SEEDS = {
    vllm.Completions.path: ("seed",),
    vllm_chat.PATH: ("seed",),
    "/v1/responses": ("seed",),
    vllm.Tokens.path: ("sampling_params", "seed"),
    skyrl.PATH: ("sampling_params", "seed"),
    sglang.Generate.path: ("sampling_params", "sampling_seed"),
}
"""Where a route takes its seed."""


class Whole(Recorded):
    """`target` is its path and query. The last piece of its call has the reply in the field `reply`."""

    def __init__(self, path: str, target: str, body: Json, caller: Caller) -> None:
        super().__init__(body, caller)
        self.path = path
        self._target = target
        self.has_typed_events = path.endswith(("/messages", "/responses"))
        self.passed_on: list[bytes] = []
        """The events that a streaming client has been given, or will be at once."""
        self._written = 0
        self._takes_seed = False
        self.shows_its_end = self.has_typed_events or path in _SEEDS
        """Whether we know the event with which a stream on its route ends."""

    async def prepare(self) -> None:
        is_sglang = (await self.traits.listing()).kind == SGLANG
        key, seed = self._key_and_seed(is_sglang)
        info = sglang.ServerInfo.of(await self.caller.page(sglang.SERVER_INFO) if is_sglang else {})
        self.is_cumulative = self.path == sglang.Generate.path and not info.is_incremental
        model = self.body.get("lora_path") or self.body.get("model")
        request_id = self.caller.header("x-request-id") or self.body.get("request_id") or self.body.get("rid")
        self.specs = [
            SampleSpec(
                np.zeros(0, np.uint32),
                self.body,
                {"whole": key},
                model if isinstance(model, str) else None,
                request_id if isinstance(request_id, str) else "",
                seed,
            )
        ]

    def _key_and_seed(self, is_sglang: bool) -> tuple[Json, int | None]:
        """It also decides whether we may put a seed into the request."""
        key = exchange.key_settings(self.body, "model", "lora_path", *settings.LABELS)
        if isinstance(nested := key.get("sampling_params"), dict):  # prime-rl's cache salt can be there.
            key["sampling_params"] = exchange.without(nested, *settings.LABELS)
        *outer, name = _SEEDS.get(self.path, ("seed",))
        params = key.get(outer[0], {}) if outer else key
        if self.path not in _SEEDS or not isinstance(params, dict):
            return key, None
        if (seed := params.get(name)) is None:
            # One seed would give equal prompts equal answers, and on older SGLangs all of a prompt's samples.
            prompts = [self.body.get(field) for field in ("prompt", "input_ids", "text")]
            has_several = any(isinstance(given, list) and len(given) > 1 for given in prompts)
            self._takes_seed = not (has_several or (is_sglang and params.get("n") not in (None, 1)))
        elif type(seed) is int and -(2**63) <= seed < 2**63 and seed != -1:
            self._takes_seed = True
            unseeded = exchange.without(params, name)
            return key | {outer[0]: unseeded} if outer else unseeded, seed
        return key, None

    def message(self, output: Output, seed: int | None) -> Message:
        body = output.spec.body
        if seed is not None and self._takes_seed:
            *outer, name = _SEEDS[self.path]
            body = body | ({outer[0]: (body.get(outer[0]) or {}) | {name: seed}} if outer else {name: seed})
        return Message("POST", self._target, [*self.caller.headers, *JSON_TYPE], b"", body)

    def headers(self) -> Headers:
        own = self.caller.header("x-request-id")
        given = [(name, value) for name, value in self.reply_headers if name.lower() != "date"]
        return [(name, own if own and name.lower() == "x-request-id" else value) for name, value in given]

    def _stored(self, output: Output) -> Any:
        self.reply_headers = self.reply_headers or [
            (name, value) for name, value in output.last_fields["headers"]
        ]
        frames = output.last_fields["reply"]
        if output.reused and self.path.endswith("/responses"):
            labels = {name: self.body.get(name) for name in settings.LABELS}
            return [whole_replies.with_labels(frame, labels) for frame in frames]
        return frames

    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        body = b"".join(self._stored(outputs[0]))
        return Answer(200, self.headers(), whole_replies.with_fields(body, encoded(notes[0])))

    def has_unsent(self, output: Output) -> bool:
        return self._written < len(self.passed_on)

    def error_frames(self, event: Json) -> bytes:
        """The Messages and Responses routes name each event, and have no last line."""
        if not self.has_typed_events:
            return super().error_frames(event)
        event = {"type": "error"} | event
        return b"event: %b\n%b" % (str(event["type"]).encode(), exchange.framed([event]))

    async def frames(self, output: Output, note: Json | None) -> bytes:
        frames = self._stored(output) if note else self.passed_on
        unwritten, self._written = frames[self._written :], len(frames)
        if note:
            return b"".join(whole_replies.with_last_fields(unwritten, encoded(note)))
        if self._written == len(unwritten) and (chunk := whole_replies.empty_chunk(unwritten)):
            self.keep_alive = exchange.framed([chunk])
        return b"".join(unwritten)
