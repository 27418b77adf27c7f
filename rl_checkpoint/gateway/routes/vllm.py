"""vLLM's `/v1/completions` and its own token route, and what its chat route shares with them."""

import base64
import dataclasses
import time
import uuid
from abc import abstractmethod
from collections import Counter
from typing import Any

import msgspec
import numpy as np

from rl_checkpoint.gateway.answer_text import VLLMText
from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.outputs import Output, SampleSpec
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Exchange, NotContinuedError
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.traits import first_choice, with_nulls_of
from rl_checkpoint.wire import requests, settings, tokenizer, vllm
from rl_checkpoint.wire.client import Answer
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json, Piece, Stream, joined, labelled_spans

NOT_IN_KEY = ("model", "seed", "n", "stream", "stream_options", "output_kind", *settings.LABELS)
_DEFAULT_LIMIT = 16
_BY_ID = "token_id:"
_OF_A_CHOICE = (
    *("index", "token_ids", "logprobs", "sampling_mask", "weight_versions"),
    *("finish_reason", "stop_reason", "routed_experts"),
)
"""The fields of a choice on the token route that we can make from a stream."""
_PRIME_ROUTES = {"data", "shape", "start", "dtype"}
"""The fields of the object in which prime-rl's server gives a whole reply's expert routes."""


def packed_routes(encoded: str, *dtypes: str) -> Json:
    """vLLM's expert routes as raw bytes, in the first of these types that holds them."""
    routes = vllm.decoded_routes(encoded)
    dtype = next(name for name in dtypes if routes.max(initial=0) <= np.iinfo(name).max)
    data = base64.b64encode(routes.astype(dtype).tobytes()).decode()
    return {"data": data, "shape": routes.shape, "dtype": dtype}


class VLLMExchange(Exchange):
    """A request to vLLM. Its `prepare` ends with `learn_form`."""

    def __init__(self, body: Json, caller: Caller) -> None:
        super().__init__(body, caller)
        request = msgspec.convert(body, requests.Request)
        options = request.stream_options or requests.StreamOptions()
        if request.stream_options and not self.streams:
            raise ValueError("stream_options needs a stream")
        self.gives_usage = bool(options.include_usage)
        self._counts_always = self.gives_usage and options.continuous_usage_stats
        self._given_id = caller.header("x-request-id") or request.request_id
        self.request_id = self._given_id or uuid.uuid4().hex
        self.created = int(time.time())

    async def learn_form(self, like: str | None = None) -> None:
        """Asks the server what it adds to a reply on this route, or on the route `like`."""
        # Only its first event shows whether an unknown server gives token ids.
        self.opens_at_once = (await self.traits.listing()).kind == VLLM
        path = like or self.path
        self.example = await self.traits.example(path, is_streamed=False)
        if self.streams and (await self.traits.example(path, is_streamed=True)).get("usage"):
            self.gives_usage = self._counts_always = True  # It has --enable-force-include-usage.

    def may_come_in_chunks(self) -> bool:
        """A flush aborts all requests with one id, and only an id that the server has chosen is unique."""
        return not (self.streams or self._given_id)

    @abstractmethod
    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        """A reply or an event with these choices."""

    def openai_envelope(self, id_prefix: str, kind: str, outputs: list[Output], choices: list[Json]) -> Json:
        return {
            "id": f"{id_prefix}-{self.request_id}",
            "object": kind,
            "created": self.created,
            "model": self.model(outputs),
            "choices": choices,
        }

    def add_specs(self, prompt: object, body: Json, key: Json, sampling: requests.Sampling, n: int) -> None:
        """vLLM gives the samples of a prompt the seeds that follow the request's. The seed -1 is none."""
        request = requests.Request(msgspec.convert(body, requests.Request).model, self.request_id)
        spec = SampleSpec.of(prompt, body, key, request, sampling)
        seeds = [None] * n if spec.seed is None or spec.seed == -1 else range(spec.seed, spec.seed + n)
        self.specs += [dataclasses.replace(spec, seed=seed) for seed in seeds]
        exchange.check_size(self.specs)

    def text(self, spec: SampleSpec) -> VLLMText:
        return VLLMText(self.caller, spec)

    async def missing_fields(self, output: Output) -> Json | None:
        """vLLM gives routes whether or not a request asks, but most of its streams lack them."""
        spec = output.spec
        if self.streams or output.last_fields.get("routed_experts"):
            return None
        if not first_choice(self.example).get("routed_experts"):
            return None
        ids = output.all_ids()[:-1]
        path, body = self.routes_request(spec, ids)
        body |= {"model": spec.model, "cache_salt": spec.body.get("cache_salt")}
        return {"routed_experts": vllm.routes_of(await self.caller.json(path, body, ids, spec.model))[0]}

    @abstractmethod
    def routes_request(self, spec: SampleSpec, ids: np.ndarray) -> tuple[str, Json]:
        """The path and the body of a request for the expert routes of these ids."""

    def model(self, outputs: list[Output]) -> Any:
        first = outputs[0].pieces[0].fields if outputs[0].pieces else None
        if (asked := self.body.get("model")) in self.caller.upstreams.view.versions.adapters:
            return asked
        return vllm.Fields.of(first).model or asked or self.example.get("model")

    def usage(self, outputs: list[Output]) -> Json:
        """The samples of one prompt share its ids, and it is counted once."""
        prompts = sum({id(output.spec.ids): len(output.spec.ids) for output in outputs}.values())
        tokens = sum(output.sent_tokens for output in outputs)
        return {"prompt_tokens": prompts, "completion_tokens": tokens, "total_tokens": prompts + tokens}

    def prompt_details(self, output: Output) -> Json | None:
        """A request that went on had more in its prompt, and so more in its cache."""
        details = vllm.Fields.of(output.last_fields).prompt_tokens_details
        shown = (self.example.get("usage") or {}).get("prompt_tokens_details") or {}
        if not (details := {name: 0 for name, value in shown.items() if value is not None} | (details or {})):
            return None
        most = len(output.spec.ids)
        return {
            name: min(value, most) if isinstance(value, int) else value for name, value in details.items()
        }

    def totals(self, outputs: list[Output]) -> Json:
        """What only a whole reply or a stream's last event has."""
        details = self.prompt_details(outputs[0])
        totals = {"usage": self.usage(outputs) | ({"prompt_tokens_details": details} if details else {})}
        metrics = vllm.Fields.of(outputs[0].last_fields).metrics if len(outputs) == 1 else None
        return totals | self._fingerprint(outputs[0]) | ({"metrics": metrics} if metrics else {})

    def _fingerprint(self, output: Output) -> Json:
        name = "system_fingerprint"
        found = output.last_fields.get(name) or self.example.get(name)
        return {name: found} if found else {}

    def spans(self, output: Output, *, is_last: bool) -> list[Json] | None:
        return labelled_spans(output.pieces, output.last_fields if is_last else {}, output.newest_version)

    def with_spans(self, output: Output, choice: Json, *, is_last: bool) -> Json:
        """The OpenAI routes have them only on request."""
        is_asked = is_last and self.body.get("return_weight_versions")
        return (
            choice | {"weight_versions": spans}
            if is_asked and (spans := self.spans(output, is_last=True))
            else choice
        )

    def reply(self, outputs: list[Output], choices: list[Json], notes: list[Json], more: Json) -> Answer:
        choices = [with_nulls_of(first_choice(self.example), choice) for choice in choices]
        reply = self.envelope(outputs, choices, is_chunk=False) | self.totals(outputs) | more
        ours = {REPLY_FIELD: [call for note in notes for call in note[REPLY_FIELD]]}
        return Answer.of(with_nulls_of(self.example, reply) | ours)._replace(headers=self.headers())

    def chunk(self, output: Output, choice: Json, note: Json | None) -> Json:
        event = self.envelope([output], [choice], is_chunk=True)
        if self._counts_always:
            event["usage"] = self.usage([output])
        if note and not self.gives_usage:
            event |= self._fingerprint(output)
        return event | note if note else event

    def last_frames(self, outputs: list[Output]) -> bytes:
        usage = self.envelope(outputs, [], is_chunk=True) | self.totals(outputs)
        return exchange.framed([usage] if self.gives_usage else []) + exchange.DONE


class OnTokenRoute(VLLMExchange):
    """A request whose samples go on on the token route, where the sampling settings are an object."""

    wire = vllm.Tokens

    def prepare_from(self, given: Json, key: Json) -> None:
        body, params = exchange.without(given, "token_ids", "token_offsets"), given["sampling_params"]
        sampling = msgspec.convert(params, requests.Sampling)
        key = exchange.key_settings(body, *NOT_IN_KEY) | key
        key["sampling_params"] = exchange.key_settings(params, *NOT_IN_KEY)
        self.add_specs(given["token_ids"], body, key, sampling, exchange.sample_count(sampling.n, 1))
        self.placeholders = (body.get("features") or {}).get("mm_placeholders") or {}

    def stream(self, output: Output, seed: int | None, *, is_bridge: bool) -> Stream:
        body = exchange.without(output.spec.body, "return_token_ids")
        params = body["sampling_params"] | exchange.rest_of(output, seed, is_bridge=is_bridge)
        body |= {"token_ids": output.all_ids(), "sampling_params": params}
        return vllm.Tokens(body, params.get("max_tokens"), is_first=not output.tokens)

    def routes_request(self, spec: SampleSpec, ids: np.ndarray) -> tuple[str, Json]:
        first = spec.body["sampling_params"].get("routed_experts_prompt_start") or 0
        params = vllm.ONE_TOKEN | {"routed_experts_prompt_start": first}
        body = {"token_ids": ids, "sampling_params": params, "features": spec.body.get("features")}
        return vllm.Tokens.path, body

    async def tokens_to_keep(self, output: Output) -> int:
        """A placeholder that the model has written would be read as a part of an image."""
        ranges = [where for ranges in self.placeholders.values() for where in ranges]
        parts = [output.spec.ids[where["offset"] :][: where["length"]].tolist() for where in ranges]
        marks = {Counter(part).most_common(1)[0][0] for part in parts}
        return 0 if marks and marks & set(output.answer_ids()) else output.tokens

    def prompt_ids(self, output: Output) -> Json:
        return {"prompt_token_ids": output.spec.ids} if self.body.get("return_token_ids") else {}


class Tokens(OnTokenRoute):
    """vLLM's route from token ids to token ids."""

    path = vllm.Tokens.path

    async def prepare(self) -> None:
        params, mode = self.body["sampling_params"], self.body.get("output_mode", "tokens")
        exchange.check_continuable(self.body)
        exchange.check_continuable(params)
        if mode != "tokens" and (mode != "text" or params.get("logprobs") is not None):
            raise NotContinuedError(settings.SETTING, "'output_mode'")
        self.prepare_from(self.body, {})
        self._has_sent = False
        await self.learn_form()
        self._check_form()
        if "max_tokens" not in params and (context := (await self.traits.listing()).context_length):
            room = context - len(self.specs[0].ids)
            limit = min(room, await self.traits.default_limit() or room)
            self.specs = [
                dataclasses.replace(spec, limit=limit if limit > 0 else None) for spec in self.specs
            ]

    def _check_form(self) -> None:
        """A trainer's own build of the server may add to a choice what no stream has."""
        for name, value in first_choice(self.example).items():
            is_known = name in _OF_A_CHOICE or name == "text"
            if name == "routed_experts" and value and not isinstance(value, str):
                is_known = isinstance(value, dict) and value.keys() == _PRIME_ROUTES
            if value and not is_known:
                raise NotContinuedError(settings.SETTING, f"the server's own {name!r:.60} in their replies")

    def _whole_routes(self, output: Output) -> Any:
        routes = output.last_fields.get("routed_experts")
        if isinstance(routes, str) and isinstance(first_choice(self.example).get("routed_experts"), dict):
            start = output.spec.body["sampling_params"].get("routed_experts_prompt_start") or 0
            return packed_routes(routes, "uint8", "uint16") | {"start": start}
        return routes

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        mode = self.body.get("output_mode", "tokens")
        event = {"request_id": f"generate-tokens-{self.request_id}", "output_mode": mode, "choices": choices}
        return event if is_chunk else event | {"model": self.model(outputs), "created": self.created}

    def _choice(self, output: Output, *, is_last: bool) -> Json:
        piece, fields = joined(output.take_unsent()), output.last_fields if is_last else {}
        content, masks = piece.rows or ([], [])
        has_logprobs = output.spec.body["sampling_params"].get("logprobs") is not None
        choice = {
            "index": output.index,
            "token_ids": piece.ids,
            "logprobs": {"content": content} if has_logprobs else None,
            "sampling_mask": masks or None,
            "weight_versions": self.spans(output, is_last=is_last),
        } | {name: fields.get(name) for name in ("finish_reason", "stop_reason", "routed_experts")}
        return choice | {"text": piece.text or ""} if self.body.get("output_mode") == "text" else choice

    def prompt_ids(self, output: Output) -> Json:
        shown = super().prompt_ids(output)
        return shown | {"mm_placeholders": self.placeholders} if shown and self.placeholders else shown

    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        choices = [
            self._choice(output, is_last=True) | {"routed_experts": self._whole_routes(output)}
            for output in outputs
        ]
        return self.reply(outputs, choices, notes, self.prompt_ids(outputs[0]))

    async def frames(self, output: Output, note: Json | None) -> bytes:
        event = self.chunk(output, self._choice(output, is_last=note is not None), note)
        event["usage"] = (
            event.get("usage") and dict.fromkeys(self.example.get("usage") or ()) | event["usage"]
        )
        prompt, self._has_sent = {} if self._has_sent else self.prompt_ids(output), True
        return exchange.framed([event | prompt])


class Completions(VLLMExchange):
    """Its prompts are text or ids, one or a list."""

    path = vllm.Completions.path
    wire = vllm.Completions

    async def prepare(self) -> None:
        exchange.check_continuable(self.body)
        body = exchange.without(self.body, "prompt")
        prompts, _ = exchange.prompts_of(self.body["prompt"])
        sampling = msgspec.convert(body, requests.Sampling)
        n = exchange.sample_count(sampling.n, len(prompts))
        if (await self.traits.listing()).kind == SGLANG:
            raise exchange.without_token_ids()
        for name in ("presence_penalty", "frequency_penalty"):
            if body.get(name) is None and await self.traits.has_default_penalty(name):
                raise NotContinuedError(settings.PENALTY, f"the server's own {name!r}")
        limit = sampling.max_tokens or _DEFAULT_LIMIT
        limit = min(limit, await self.traits.highest_limit() or limit)
        sampling = msgspec.structs.replace(sampling, max_tokens=limit)
        key = exchange.key_settings(body, *NOT_IN_KEY)
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = await tokenizer.encode(self.caller.json, prompt, body)
            self.add_specs(prompt, body, key, sampling, n)
        prompt = None  # The list of its ids would take ten times the memory of their array.
        self._offsets = [0] * len(self.specs)
        await self.learn_form()

    def _needs_names(self, output: Output) -> bool:
        names = next((piece.rows[1] for piece in output.pieces if piece.rows and piece.rows[1]), None)
        return names is not None and not names[0].startswith(_BY_ID)

    def stream(self, output: Output, seed: int | None, *, is_bridge: bool) -> Stream:
        spec, rest = output.spec, exchange.rest_of(output, seed, is_bridge=is_bridge)
        body: Json = spec.body | rest | {"prompt": output.all_ids(), "return_token_ids": True}
        if not output.tokens:  # The server checks the client's own limit against its context.
            body["max_tokens"] = spec.body.get("max_tokens") or _DEFAULT_LIMIT
        if is_bridge and self._needs_names(output):
            body |= vllm.Completions.IDS_ONLY
        return vllm.Completions(body, body["max_tokens"], is_first=not output.tokens)

    async def with_names(self, output: Output, piece: Piece) -> Piece:
        """vLLM would name a token that completes a character without the bytes in the prompt."""
        if not (piece.rows and self._needs_names(output)):
            return piece
        text, before = self.text(output.spec), output.answer_ids()[-4:]

        async def named(name: str) -> str:
            is_id = name.startswith(_BY_ID)
            return await text.name_of(int(name.removeprefix(_BY_ID)), before) if is_id else name

        logprobs, tokens, tops = piece.rows
        tops = [{await named(name): value for name, value in top.items()} for top in tops]
        return piece._replace(rows=[logprobs, [await named(name) for name in tokens], tops])

    def routes_request(self, spec: SampleSpec, ids: np.ndarray) -> tuple[str, Json]:
        return self.path, vllm.routes_request(ids, spec.body.get("routed_experts_prompt_start") or 0)

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        return self.openai_envelope("cmpl", "text_completion", outputs, choices)

    def _choice(self, output: Output, *, is_last: bool) -> Json:
        is_first, piece = not output.sent, joined(output.take_unsent())
        fields = vllm.Fields.of(output.last_fields if is_last else None)
        gives_ids = self.body.get("return_token_ids")
        logprobs = None
        if self.body.get("logprobs") is not None:
            offset = self._offsets[output.index]
            logprobs, self._offsets[output.index] = vllm.Completions.logprobs_object(piece, offset)
        choice = {
            "index": output.index,
            "text": piece.text or "",
            "logprobs": logprobs,
            "finish_reason": fields.finish_reason,
            "stop_reason": fields.stop_reason,
            "prompt_token_ids": output.spec.ids if gives_ids and is_first else None,
            "token_ids": piece.ids if gives_ids else None,
        }
        return self.with_spans(output, choice, is_last=is_last)

    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        choices = [
            self._choice(output, is_last=True) | {"routed_experts": output.last_fields.get("routed_experts")}
            for output in outputs
        ]
        return self.reply(outputs, choices, notes, {})

    async def frames(self, output: Output, note: Json | None) -> bytes:
        return exchange.framed([self.chunk(output, self._choice(output, is_last=note is not None), note)])
