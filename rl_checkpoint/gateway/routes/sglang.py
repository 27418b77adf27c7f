"""`/generate`, SGLang's own route."""

import uuid
from typing import Any

import msgspec

from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Exchange, Output, SampleSpec
from rl_checkpoint.wire import requests, sglang, tokenizer
from rl_checkpoint.wire.streams import Json, Piece, Stream, joined

_NOT_IN_KEY = (
    *("sampling_params", "stream", "rid", "lora_path", "cache_salt", "extra_key", "priority", "session_id"),
    *("routed_dp_rank", "routing_key", "conversation_id", "custom_labels", "external_trace_header"),
)


class Generate(Exchange):
    """In a batch, any field may be a list with an entry for each prompt."""

    path = sglang.Generate.path
    wire = sglang.Generate

    async def prepare(self) -> None:
        (name,) = (name for name in ("input_ids", "text") if self.body.get(name) is not None)
        prompts, is_batch = exchange.prompts_of(self.body[name])
        shared = exchange.without(self.body, "input_ids", "text")
        for at, prompt in enumerate(prompts):
            body = {k: v[at] if is_batch and isinstance(v, list) else v for k, v in shared.items()}
            params = body["sampling_params"] = body.get("sampling_params") or {}
            exchange.check_continuable(body)
            exchange.check_continuable(params, penalises_prompt=False)
            request = msgspec.convert(body, requests.SGLangRequest)
            sampling = msgspec.convert(params, requests.SGLangSampling)
            n = exchange.sample_count(sampling.n, len(prompts))
            if isinstance(prompt, str):
                prompt = await tokenizer.encode(self.caller.json, prompt)
            key = exchange.key_settings(body, *_NOT_IN_KEY)
            key["sampling_params"] = exchange.key_settings(params, "sampling_seed", "n")
            self.specs += [SampleSpec.of(prompt, body, key, request, sampling)] * n
        self._is_batch = is_batch or len(self.specs) > 1
        self._rids = [uuid.uuid4().hex for _ in self.specs]
        self._info = sglang.ServerInfo.of(await self.caller.page(sglang.SERVER_INFO))
        self._shown: dict[int, Piece] = {}

    def stream(self, output: Output, seed: int | None) -> Stream:
        body = exchange.without(output.spec.body, "return_prompt_token_ids")
        params = body["sampling_params"] | exchange.rest_of(output, seed, requests.SGLangSampling)
        body |= {"input_ids": output.all_ids().tolist(), "sampling_params": params}
        return sglang.Generate(body, is_first=not output.tokens, longest_prompt=self._info.longest_prompt)

    async def decode(self, spec: SampleSpec, ids: list[int]) -> str:
        return await tokenizer.decode_on_sglang(self.caller.json, ids, spec.body["sampling_params"])

    async def keys_noise(self, spec: SampleSpec) -> bool:
        return True

    async def missing_fields(self, output: Output) -> Json | None:
        """The stream has the routes, unless we ended it ourselves, at a stop string."""
        is_given = sglang.encoded_routes(output.last_fields) is not None
        if is_given or not output.spec.body.get("return_routed_experts"):
            return None
        ids = output.all_ids()[:-1]
        body = exchange.without(output.spec.body, "rid", "stream", "return_sampling_mask")
        body |= {"input_ids": ids.tolist(), "sampling_params": sglang.ONE_TOKEN}
        reply = await self.caller.json(self.path, body, ids, output.spec.model)
        return {"routed_experts": sglang.routes_of(reply)}

    def _reply(self, output: Output, piece: Piece, note: Json | None) -> Json:
        """The reply that shows `piece`, with the counts of all that has been sent."""
        spec, pieces = output.spec, output.pieces
        counts = len(spec.ids), output.sent_tokens
        meta = sglang.meta_info(pieces, piece, counts, output.newest_version, is_last=note is not None)
        meta["id"] = spec.request_id or self._rids[output.index]
        reply = {"output_ids": piece.ids, "meta_info": meta} | (note or {})
        if spec.body.get("return_prompt_token_ids"):
            reply["prompt_token_ids"] = spec.ids.tolist()
        has_text = piece.text is not None or not pieces or pieces[0].text is not None
        return {"text": piece.text or ""} | reply if has_text else reply

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        pairs = zip(outputs, notes, strict=True)
        replies = [
            self._reply(output, await self.unsent(output, is_last=True), note) for output, note in pairs
        ]
        return replies if self._is_batch else replies[0]

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        piece = await self.unsent(output, is_last=note is not None)
        if not self._info.is_incremental:
            before = self._shown.get(output.index)
            piece = self._shown[output.index] = joined([before, piece]) if before else piece
        return [self._reply(output, piece, note) | ({"index": output.index} if self._is_batch else {})]
