"""`/generate`, SGLang's own route."""

import dataclasses
import uuid

import msgspec

from rl_checkpoint.gateway.answer_text import SGLangText
from rl_checkpoint.gateway.caller import unless_unsupported
from rl_checkpoint.gateway.outputs import Output, SampleSpec
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Exchange
from rl_checkpoint.wire import probes, requests, settings, sglang, tokenizer
from rl_checkpoint.wire.client import Answer
from rl_checkpoint.wire.streams import Json, Piece, Stream, joined

_NOT_IN_KEY = ("sampling_params", "stream", "lora_path", *settings.LABELS)


class Generate(Exchange):
    """In a batch, any field may be a list with an entry for each prompt."""

    path = sglang.Generate.path
    wire = sglang.Generate

    async def prepare(self) -> None:
        (name,) = (name for name in ("input_ids", "text") if self.body.get(name) is not None)
        prompts, is_batch = exchange.prompts_of(self.body[name])
        shared = exchange.without(self.body, "input_ids", "text")
        self._info = sglang.ServerInfo.of(await self.caller.page(sglang.SERVER_INFO))
        for at, prompt in enumerate(prompts):
            body = {k: v[at] if is_batch and isinstance(v, list) else v for k, v in shared.items()}
            params = body["sampling_params"] = body.get("sampling_params") or {}
            exchange.check_continuable(body)
            exchange.check_continuable(self._info.sampling_defaults | params, penalises_prompt=False)
            request = msgspec.convert(body, requests.SGLangRequest)
            sampling = msgspec.convert(self._info.sampling_defaults | params, requests.SGLangSampling)
            n = exchange.sample_count(sampling.n, len(prompts))
            if isinstance(prompt, str):
                prompt = await tokenizer.encode(self.caller.json, prompt)
            key = exchange.key_settings(body, *_NOT_IN_KEY)
            key["sampling_params"] = exchange.key_settings(params, "sampling_seed", "n")
            spec = SampleSpec.of(prompt, body, key, request, sampling)
            seeds = [None if spec.seed is None else sglang.seed_of_sample(spec.seed, i) for i in range(n)]
            self.specs += [dataclasses.replace(spec, seed=seed) for seed in seeds]
            exchange.check_size(self.specs)
        self._is_batch = is_batch or len(self.specs) > 1
        self._rids = [uuid.uuid4().hex for _ in self.specs]
        self._shown: dict[int, Piece] = {}

    def stream(self, output: Output, seed: int | None, *, is_bridge: bool) -> Stream:
        body = exchange.without(output.spec.body, "return_prompt_token_ids")
        rest = exchange.rest_of(output, seed, requests.SGLangSampling, is_bridge=is_bridge)
        params = {"max_new_tokens": None} | body["sampling_params"] | rest
        body |= {"input_ids": output.all_ids(), "sampling_params": params}
        return sglang.Generate(body, is_first=not output.tokens, longest_prompt=self._info.longest_prompt)

    def text(self, spec: SampleSpec) -> SGLangText:
        return SGLangText(self.caller, spec)

    async def missing_fields(self, output: Output) -> Json | None:
        fields, last = {}, output.last_fields
        if last.get("prompt_tokens") != len(output.spec.ids) and "ignored_stop" in last["finish_reason"]:
            ignored = await self._first_end_token(output)
            fields["finish_reason"] = last["finish_reason"] | {"ignored_stop": ignored}
        # The stream has the routes, unless we have ended it ourselves.
        if output.spec.body.get("return_routed_experts") and sglang.encoded_routes(last) is None:
            ids = output.all_ids()[:-1]
            body = exchange.without(output.spec.body, "rid", "stream", "return_sampling_mask")
            body |= {"input_ids": ids, "sampling_params": sglang.ONE_TOKEN}
            reply = await self.caller.json(self.path, body, ids, output.spec.model)
            fields["routed_experts"] = sglang.routes_of(reply)
        return fields

    async def _first_end_token(self, output: Output) -> Json | None:
        """Where the answer would have ended but for `ignore_eos`. A request sees only its own tokens."""
        params, ids = self._info.sampling_defaults | output.spec.body["sampling_params"], output.answer_ids()
        if not params.get("ignore_eos"):
            return None
        ends = set(params.get("stop_token_ids") or ())
        last = next(piece.fields for piece in output.pieces if piece.ends and piece.fields)
        if seen := last["finish_reason"].get("ignored_stop"):
            before = last["prompt_tokens"] - len(output.spec.ids)
            ends.update(ids[before:][seen["position"] - 1 :][:1])
        with unless_unsupported(500):  # A server without a tokenizer cannot name its special tokens.
            for token in await tokenizer.special_on_sglang(self.caller.json, sorted(set(ids))):
                ends |= {token} if await self._is_end_token(token) else set()
        return next(({"position": at + 1} for at, token in enumerate(ids) if token in ends), None)

    async def _is_end_token(self, token: int) -> bool:
        async def probe() -> bool:
            forced = {"logit_bias": {str(token): 100}, "stop": [], "stop_token_ids": [], "ignore_eos": False}
            body = {"input_ids": probes.START, "sampling_params": sglang.ONE_TOKEN | forced}
            return self.wire.ending((await self.caller.json(self.path, body))["meta_info"])[0] == "stop"

        return await self.caller.upstreams.findings.get(("ends", token), probe)

    def _reply(self, output: Output, piece: Piece, note: Json | None) -> Json:
        """The reply that shows `piece`, with the counts of all that has been sent."""
        spec, pieces = output.spec, output.pieces
        counts = len(spec.ids), output.sent_tokens
        meta = sglang.meta_info(pieces, piece, counts, output.newest_version, is_last=note is not None)
        meta["id"] = spec.request_id or self._rids[output.index]
        reply: Json = {"output_ids": piece.ids, "meta_info": meta} | (note or {})
        if spec.body.get("return_prompt_token_ids"):
            reply["prompt_token_ids"] = spec.ids
        has_text = piece.text is not None or not pieces or output.has_text
        return {"text": piece.text or ""} | reply if has_text else reply

    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        pairs = zip(outputs, notes, strict=True)
        replies = [self._reply(output, joined(output.take_unsent()), note) for output, note in pairs]
        return Answer.of(replies if self._is_batch else replies[0])._replace(headers=self.headers())

    async def frames(self, output: Output, note: Json | None) -> bytes:
        piece = joined(output.take_unsent())
        if not self._info.is_incremental:
            before = self._shown.get(output.index)
            piece = self._shown[output.index] = joined([before, piece]) if before else piece
        index = {"index": output.index} if self._is_batch else {}
        return exchange.framed([self._reply(output, piece, note) | index])
