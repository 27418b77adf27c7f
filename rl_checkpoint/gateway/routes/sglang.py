"""The handler of `/generate`, SGLang's own route. It takes and gives token ids, so its samples are continued.

A request has one prompt or a batch of them, as `text` or as `input_ids`. In a batch, any other field may be a
list with an entry for each prompt. The gateway sends each sample upstream as a request of its own.
"""

import dataclasses
import uuid

import msgspec

from rl_checkpoint.gateway.answer_text import SGLangText
from rl_checkpoint.gateway.error_replies import suppress_unsupported
from rl_checkpoint.gateway.outputs import SampleOutput, SampleSpec
from rl_checkpoint.gateway.routes import base
from rl_checkpoint.gateway.routes.base import ContinuedHandler
from rl_checkpoint.wire import probes, requests, settings, sglang, tokenizer
from rl_checkpoint.wire.client import HttpReply
from rl_checkpoint.wire.streams import Json, Piece, Stream, joined

_NOT_IN_KEY = ("sampling_params", "stream", "lora_path", *settings.LABELS)
"""The top-level fields that are not copied into a sample's `key_settings`."""


class SGLangHandler(ContinuedHandler):
    """Handles one request to `/generate`."""

    path = sglang.GenerateStream.path
    stream_type = sglang.GenerateStream
    text_rules = SGLangText

    # Parsing the request

    async def prepare(self) -> None:
        # This raises `ValueError` unless the request has exactly one of the two fields.
        (prompt_field,) = (name for name in ("input_ids", "text") if self.body.get(name) is not None)
        prompts, is_batch = base.prompts_of(self.body[prompt_field])
        other_fields = base.without(self.body, "input_ids", "text")
        self._server_info = sglang.ServerInfo.of(await self.caller.page(sglang.SERVER_INFO))
        for position, prompt in enumerate(prompts):
            body = {
                name: value[position] if is_batch and isinstance(value, list) else value
                for name, value in other_fields.items()
            }
            await self._add_specs(prompt, body, len(prompts))
        self._replies_with_list = is_batch or len(self.specs) > 1
        self._default_request_ids = [uuid.uuid4().hex for _ in self.specs]
        self._sent_so_far: dict[int, Piece] = {}
        """For each sample, all that a stream has been sent, if each of its events repeats that."""

    async def _add_specs(self, prompt: object, body: Json, prompt_count: int) -> None:
        """Adds the samples of one prompt. `body` has the request's other fields for that prompt."""
        params = body.get("sampling_params") or {}
        body["sampling_params"] = params
        base.check_continuable(body)
        effective_params = self._server_info.sampling_defaults | params
        base.check_continuable(effective_params, penalises_prompt=False)
        request = msgspec.convert(body, requests.SGLangRequestFields)
        sampling = msgspec.convert(effective_params, requests.SGLangSamplingFields)
        n = base.samples_per_prompt(sampling.n, prompt_count)
        if isinstance(prompt, str):
            prompt = await tokenizer.encode(self.caller.json, prompt)
        key_settings = base.non_null_fields(body, *_NOT_IN_KEY)
        key_settings["sampling_params"] = base.non_null_fields(params, "sampling_seed", "n")
        spec = SampleSpec.of(prompt, body, key_settings, request, sampling)
        seeds = [None if spec.seed is None else sglang.seed_of_sample(spec.seed, index) for index in range(n)]
        self.specs += [dataclasses.replace(spec, seed=seed) for seed in seeds]
        base.check_prompt_tokens(self.specs)

    # Generating

    def upstream_request(self, output: SampleOutput, seed: int | None, *, one_token: bool) -> Stream:
        body = base.without(output.spec.body, "return_prompt_token_ids")
        overrides = base.continuation_settings(
            output, seed, requests.SGLangSamplingFields, one_token=one_token
        )
        params = {"max_new_tokens": None} | body["sampling_params"] | overrides
        body |= {"input_ids": output.all_ids(), "sampling_params": params}
        longest_prompt = self._server_info.longest_prompt
        return sglang.GenerateStream(body, is_first=not output.tokens, longest_prompt=longest_prompt)

    async def missing_fields(self, output: SampleOutput) -> Json:
        fields = {}
        last_fields = output.last_fields
        was_continued = last_fields.get("prompt_tokens") != len(output.spec.prompt_ids)
        if was_continued and "ignored_stop" in last_fields["finish_reason"]:
            ignored_stop = await self._first_ignored_stop(output)
            fields["finish_reason"] = last_fields["finish_reason"] | {"ignored_stop": ignored_stop}
        # The stream has the expert routes, unless we ended the answer ourselves. A prefill then gives them.
        if output.spec.body.get("return_routed_experts") and sglang.encoded_routes(last_fields) is None:
            ids = output.all_ids()[:-1]
            body = base.without(output.spec.body, "rid", "stream", "return_sampling_mask")
            body |= {"input_ids": ids, "sampling_params": sglang.ONE_TOKEN}
            reply = await self.caller.json(self.path, body, ids, output.spec.model)
            fields["routed_experts"] = sglang.routes_of(reply)
        return fields

    async def _first_ignored_stop(self, output: SampleOutput) -> Json | None:
        """Returns SGLang's `ignored_stop`: where the answer would have ended without `ignore_eos`.

        The server's own value covers only the last request's tokens, so the whole answer is searched here.
        """
        params = self._server_info.sampling_defaults | output.spec.body["sampling_params"]
        if not params.get("ignore_eos"):
            return None
        ids = output.answer_ids()
        end_tokens = set(params.get("stop_token_ids") or ())
        server_fields = next(piece.fields for piece in output.pieces if piece.ends and piece.fields)
        if reported := server_fields["finish_reason"].get("ignored_stop"):
            # The token that the server has found is an end token. Its position counts from 1.
            last_request_ids = ids[server_fields["prompt_tokens"] - len(output.spec.prompt_ids) :]
            end_tokens.update(last_request_ids[reported["position"] - 1 :][:1])
        with suppress_unsupported(500):  # A server without a tokenizer cannot name its special tokens.
            for token in await tokenizer.special_on_sglang(self.caller.json, sorted(set(ids))):
                if await self._is_end_token(token):
                    end_tokens.add(token)
        return next(
            ({"position": position} for position, token in enumerate(ids, 1) if token in end_tokens), None
        )

    async def _is_end_token(self, token: int) -> bool:
        """Forces the server to generate the token, and sees whether it stops there. The result is cached."""

        async def probe() -> bool:
            forced = {"logit_bias": {str(token): 100}, "stop": [], "stop_token_ids": [], "ignore_eos": False}
            body = {"input_ids": probes.START, "sampling_params": sglang.ONE_TOKEN | forced}
            reply = await self.caller.json(self.path, body)
            reason, _ = self.stream_type.ending(reply["meta_info"])
            return reason == "stop"

        return await self.caller.upstreams.findings.get(("ends", token), probe)

    # Formatting the reply

    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        replies = [
            self._format(output, joined(output.take_unsent()), gateway_field)
            for output, gateway_field in zip(outputs, gateway_fields, strict=True)
        ]
        answer = HttpReply.of(replies if self._replies_with_list else replies[0])
        return answer._replace(headers=self.reply_headers())

    async def next_events(self, output: SampleOutput, gateway_field: Json | None) -> bytes:
        piece = joined(output.take_unsent())
        if not self._server_info.is_incremental:
            if earlier := self._sent_so_far.get(output.index):
                piece = joined([earlier, piece])
            self._sent_so_far[output.index] = piece
        event = self._format(output, piece, gateway_field)
        if self._replies_with_list:
            event["index"] = output.index
        return base.encode_events([event])

    def _format(self, output: SampleOutput, piece: Piece, gateway_field: Json | None) -> Json:
        """Returns a reply or an event with the tokens of `piece`, and the counts of all that was sent."""
        spec = output.spec
        counts = (len(spec.prompt_ids), output.sent_tokens)
        is_last = gateway_field is not None
        meta_info = sglang.meta_info(output.pieces, piece, counts, output.newest_version, is_last=is_last)
        meta_info["id"] = spec.request_id or self._default_request_ids[output.index]
        reply: Json = {"output_ids": piece.ids, "meta_info": meta_info} | (gateway_field or {})
        if spec.body.get("return_prompt_token_ids"):
            reply["prompt_token_ids"] = spec.prompt_ids
        has_text = piece.text is not None or not output.pieces or output.has_text
        return {"text": piece.text or ""} | reply if has_text else reply
