"""The handlers of vLLM's `/v1/completions` and of its *token route*, `/inference/v1/generate`.

The token route takes token ids and returns token ids. Chats (chat.py) and SkyRL's route (skyrl.py) are
continued on it too, so this file also has their base classes:

    VLLMHandler               builds what all of vLLM's replies share: usage, ids, model name
      CompletionsHandler
      TokenRouteHandler       continues samples on the token route
        ChatHandler
        TokensHandler
          SkyRLHandler

A reply may be put together from several upstream requests, or from the store, and must still look like the
server's own. vLLM's fields vary with its release and flags, so the handlers copy them from an example reply.
"""

import base64
import dataclasses
import time
import uuid
from abc import abstractmethod
from collections import Counter
from typing import Any

import msgspec
import numpy as np

from rl_checkpoint.gateway.answer_text import LOGPROB_CONTEXT_TOKENS, VLLMText
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.outputs import SampleOutput, SampleSpec
from rl_checkpoint.gateway.routes import base
from rl_checkpoint.gateway.routes.base import ContinuedHandler, NotContinuedError
from rl_checkpoint.gateway.settings import REPLY_FIELD
from rl_checkpoint.gateway.traits import first_choice, with_nulls_of
from rl_checkpoint.wire import requests, settings, tokenizer, vllm
from rl_checkpoint.wire.client import HttpReply
from rl_checkpoint.wire.streams import SGLANG, VLLM, Json, Piece, Stream, joined, labelled_spans

_NOT_IN_KEY = ("model", "seed", "n", "stream", "stream_options", "output_kind", *settings.LABELS)
"""The fields that are left out of a sample's `key_settings`."""
_DEFAULT_COMPLETION_TOKENS = 16
_TOKEN_ID_PREFIX = "token_id:"
"""In log-probs, vLLM writes this and the id in the place of a token's text, if the request asks for ids."""
_KNOWN_CHOICE_FIELDS = (
    *("index", "token_ids", "text", "logprobs", "sampling_mask", "weight_versions"),
    *("finish_reason", "stop_reason", "routed_experts"),
)
"""The fields of a choice on the token route that we can make from a stream."""
_PRIME_RL_EXPERT_FIELDS = {"data", "shape", "start", "dtype"}
"""The fields of the object in which prime-rl's server gives a whole reply's expert routes."""


def packed_expert_routes(encoded: str, *dtypes: str) -> Json:
    """Converts vLLM's `routed_experts` to base64 of raw bytes, in the first of these types that fits."""
    routes = vllm.decoded_routes(encoded)
    dtype = next(name for name in dtypes if routes.max(initial=0) <= np.iinfo(name).max)
    data = base64.b64encode(routes.astype(dtype).tobytes()).decode()
    return {"data": data, "shape": routes.shape, "dtype": dtype}


class VLLMHandler(ContinuedHandler):
    """What the handlers of all vLLM routes share. A subclass's `prepare` must call `load_example_reply`.

    Attributes:
        example: A real reply on this route, which shows the fields that the server adds.
        includes_usage: Whether a stream ends with an event that has the token counts.
    """

    text_rules = VLLMText
    example: Json

    def __init__(self, body: Json, caller: UpstreamCaller) -> None:
        super().__init__(body, caller)
        request = msgspec.convert(body, requests.RequestFields)
        options = request.stream_options or requests.StreamOptions()
        if request.stream_options and not self.is_streamed:
            raise ValueError("stream_options needs a stream")
        self.includes_usage = bool(options.include_usage)
        self._has_usage_in_each_event = self.includes_usage and options.continuous_usage_stats
        self._client_request_id = caller.header("x-request-id") or request.request_id
        self.request_id = self._client_request_id or uuid.uuid4().hex
        self.created = int(time.time())

    # Parsing the request

    async def load_example_reply(self, path: str) -> None:
        """Finds out what the server adds to its replies on this path."""
        # An unknown server may turn out to give no token ids, which only its first event shows. The request
        # can then still be recorded whole, provided that no headers have been sent.
        self.sends_headers_early = (await self.traits.listing()).kind == VLLM
        self.example = await self.traits.example_reply(path, is_streamed=False)
        if self.is_streamed and (await self.traits.example_reply(path, is_streamed=True)).get("usage"):
            # The server runs with --enable-force-include-usage.
            self.includes_usage = True
            self._has_usage_in_each_event = True

    def add_specs(
        self, prompt: object, body: Json, key_settings: Json, sampling: requests.SamplingFields, n: int
    ) -> None:
        """Adds `n` samples of a prompt. As in vLLM, seeds count up from the request's, and -1 is no seed."""
        request = requests.RequestFields(msgspec.convert(body, requests.RequestFields).model, self.request_id)
        spec = SampleSpec.of(prompt, body, key_settings, request, sampling)
        seeds = [None] * n if spec.seed is None or spec.seed == -1 else range(spec.seed, spec.seed + n)
        self.specs += [dataclasses.replace(spec, seed=seed) for seed in seeds]
        base.check_prompt_tokens(self.specs)

    # Generating

    def allows_chunks(self) -> bool:
        # A flush aborts all requests with one id, and only an id that the server has chosen is unique.
        return not (self.is_streamed or self._client_request_id)

    async def missing_fields(self, output: SampleOutput) -> Json:
        # A vLLM that records expert routes puts them into every whole reply, but into few of its streams. A
        # prefill of the finished sequence gives them.
        if self.is_streamed or output.last_fields.get("routed_experts"):
            return {}
        if not first_choice(self.example).get("routed_experts"):
            return {}
        spec = output.spec
        ids = output.all_ids()[:-1]
        path, body = self.expert_routes_request(spec, ids)
        body |= {"model": spec.model, "cache_salt": spec.body.get("cache_salt")}
        reply = await self.caller.json(path, body, ids, spec.model)
        return {"routed_experts": vllm.routes_of(reply)[0]}

    @abstractmethod
    def expert_routes_request(self, spec: SampleSpec, ids: np.ndarray) -> tuple[str, Json]:
        """Makes a request whose reply has the experts to which a mixture-of-experts model routes each token.

        Args:
            spec: The sample.
            ids: Its prompt and its answer, without the last token.

        Returns:
            The request's path and body.
        """

    # Formatting the reply

    @abstractmethod
    def envelope(self, outputs: list[SampleOutput], choices: list[Json], *, is_event: bool) -> Json:
        """Wraps choices in the route's top-level fields, such as the id and the model.

        Args:
            outputs: The samples that the choices are of.
            choices: The formatted choices.
            is_event: Whether this is one event of a stream. Otherwise it is a whole reply.

        Returns:
            The reply or the event, without its usage.
        """

    def openai_envelope(
        self, id_prefix: str, object_type: str, outputs: list[SampleOutput], choices: list[Json]
    ) -> Json:
        """Returns the `envelope` of an OpenAI-compatible route."""
        return {
            "id": f"{id_prefix}-{self.request_id}",
            "object": object_type,
            "created": self.created,
            "model": self.model_name(outputs),
            "choices": choices,
        }

    def model_name(self, outputs: list[SampleOutput]) -> Any:
        """Returns the reply's `model`. The request's adapter wins, as a stored call may name an old one."""
        requested = self.body.get("model")
        if requested in self.caller.upstreams.view.versions.adapters:
            return requested
        first_fields = outputs[0].pieces[0].fields if outputs[0].pieces else None
        return vllm.Fields.of(first_fields).model or requested or self.example.get("model")

    def usage(self, outputs: list[SampleOutput]) -> Json:
        """Returns the token counts of what has been sent. A prompt counts once for all its samples."""
        # The samples of one prompt share one array.
        prompt_lengths = {id(output.spec.prompt_ids): len(output.spec.prompt_ids) for output in outputs}
        prompt_tokens = sum(prompt_lengths.values())
        completion_tokens = sum(output.sent_tokens for output in outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def prompt_tokens_details(self, output: SampleOutput) -> Json | None:
        """Returns the usage's details, such as `cached_tokens`, if the server gives any."""
        in_example = (self.example.get("usage") or {}).get("prompt_tokens_details") or {}
        zeros = {name: 0 for name, value in in_example.items() if value is not None}
        details = zeros | (vllm.Fields.of(output.last_fields).prompt_tokens_details or {})
        if not details:
            return None
        # A continuation has a longer prompt, so its counts could exceed the length of the client's.
        prompt_length = len(output.spec.prompt_ids)
        return {
            name: min(value, prompt_length) if isinstance(value, int) else value
            for name, value in details.items()
        }

    def weight_versions(self, output: SampleOutput, *, is_last: bool) -> list[Json] | None:
        """Returns vLLM's `weight_versions` for the whole answer, if the server gives that field."""
        return labelled_spans(output.pieces, output.last_fields if is_last else {}, output.newest_version)

    def with_weight_versions(self, output: SampleOutput, last_choice: Json) -> Json:
        """Adds `weight_versions` to a sample's last choice on an OpenAI route, if the client wants it."""
        if self.body.get("return_weight_versions") and (spans := self.weight_versions(output, is_last=True)):
            return last_choice | {"weight_versions": spans}
        return last_choice

    def build_reply(
        self, outputs: list[SampleOutput], choices: list[Json], gateway_fields: list[Json], extra_fields: Json
    ) -> HttpReply:
        """Returns a whole reply with these choices, and with the null fields of the example reply."""
        choices = [with_nulls_of(first_choice(self.example), choice) for choice in choices]
        reply = self.envelope(outputs, choices, is_event=False) | self._totals(outputs) | extra_fields
        calls = [call for field in gateway_fields for call in field[REPLY_FIELD]]
        reply = with_nulls_of(self.example, reply) | {REPLY_FIELD: calls}
        return HttpReply.of(reply)._replace(headers=self.reply_headers())

    def build_event(self, output: SampleOutput, choice: Json, gateway_field: Json | None) -> Json:
        """Returns a stream's event with this choice. Only a sample's last event has a `gateway_field`."""
        event = self.envelope([output], [choice], is_event=True)
        if self._has_usage_in_each_event:
            event["usage"] = self.usage([output])
        if gateway_field:
            if not self.includes_usage:  # Otherwise the fingerprint comes in the usage's event.
                event |= self._system_fingerprint(output)
            event |= gateway_field
        return event

    def closing_events(self, outputs: list[SampleOutput]) -> bytes:
        if not self.includes_usage:
            return base.DONE_EVENT
        usage_event = self.envelope(outputs, [], is_event=True) | self._totals(outputs)
        return base.encode_events([usage_event]) + base.DONE_EVENT

    def _totals(self, outputs: list[SampleOutput]) -> Json:
        """Returns the fields that only a whole reply or a stream's last event has."""
        usage = self.usage(outputs)
        if details := self.prompt_tokens_details(outputs[0]):
            usage["prompt_tokens_details"] = details
        totals = {"usage": usage} | self._system_fingerprint(outputs[0])
        if len(outputs) == 1 and (metrics := vllm.Fields.of(outputs[0].last_fields).metrics):
            totals["metrics"] = metrics
        return totals

    def _system_fingerprint(self, output: SampleOutput) -> Json:
        name = "system_fingerprint"
        value = output.last_fields.get(name) or self.example.get(name)
        return {name: value} if value else {}


class TokenRouteHandler(VLLMHandler):
    """A handler whose samples are continued on the token route, whichever route the client has used.

    Attributes:
        placeholders: For each kind of media, the ranges of the prompt that stand for an image or the like.
    """

    stream_type = vllm.TokenIdStream
    placeholders: Json

    def add_specs_from(self, token_request: Json, extra_key_settings: Json) -> None:
        """Adds the samples of a request in the token route's form."""
        body = base.without(token_request, "token_ids", "token_offsets")
        params = token_request["sampling_params"]
        sampling = msgspec.convert(params, requests.SamplingFields)
        key_settings = base.non_null_fields(body, *_NOT_IN_KEY) | extra_key_settings
        key_settings["sampling_params"] = base.non_null_fields(params, *_NOT_IN_KEY)
        prompt = token_request["token_ids"]
        self.add_specs(prompt, body, key_settings, sampling, base.samples_per_prompt(sampling.n, 1))
        self.placeholders = (body.get("features") or {}).get("mm_placeholders") or {}

    def upstream_request(self, output: SampleOutput, seed: int | None, *, one_token: bool) -> Stream:
        body = base.without(output.spec.body, "return_token_ids")
        params = body["sampling_params"] | base.continuation_settings(output, seed, one_token=one_token)
        body |= {"token_ids": output.all_ids(), "sampling_params": params}
        return vllm.TokenIdStream(body, params.get("max_tokens"), is_first=not output.tokens)

    def expert_routes_request(self, spec: SampleSpec, ids: np.ndarray) -> tuple[str, Json]:
        start = spec.body["sampling_params"].get("routed_experts_prompt_start") or 0
        params = vllm.ONE_TOKEN | {"routed_experts_prompt_start": start}
        body = {"token_ids": ids, "sampling_params": params, "features": spec.body.get("features")}
        return vllm.TokenIdStream.path, body

    async def tokens_to_keep(self, output: SampleOutput) -> int:
        # If the model has written a placeholder token, a continuation would read it as a part of an image. So
        # such an answer starts over. The placeholder token is the commonest one in an image's range.
        placeholder_tokens = set()
        for ranges in self.placeholders.values():
            for media in ranges:
                tokens = output.spec.prompt_ids[media["offset"] :][: media["length"]].tolist()
                commonest, _ = Counter(tokens).most_common(1)[0]
                placeholder_tokens.add(commonest)
        return 0 if placeholder_tokens and placeholder_tokens & set(output.answer_ids()) else output.tokens

    def prompt_fields(self, output: SampleOutput) -> Json:
        """Returns the fields that repeat the prompt in the reply, if the client has asked for them."""
        return {"prompt_token_ids": output.spec.prompt_ids} if self.body.get("return_token_ids") else {}


class TokensHandler(TokenRouteHandler):
    """Handles a request to the token route itself."""

    path = vllm.TokenIdStream.path

    async def prepare(self) -> None:
        params = self.body["sampling_params"]
        mode = self.body.get("output_mode", "tokens")
        base.check_continuable(self.body)
        base.check_continuable(params)
        if not (mode == "tokens" or (mode == "text" and params.get("logprobs") is None)):
            raise NotContinuedError(settings.SETTING, "'output_mode'")
        self.add_specs_from(self.body, {})
        self._has_sent_prompt = False
        await self.load_example_reply(self.path)
        self._check_example_reply()
        # The default limit would start over with each continuation, so it is made explicit.
        if "max_tokens" not in params and (context_length := (await self.traits.listing()).context_length):
            room = context_length - len(self.specs[0].prompt_ids)
            limit = min(room, await self.traits.default_max_tokens() or room)
            self.specs = [
                dataclasses.replace(spec, max_tokens=limit if limit > 0 else None) for spec in self.specs
            ]

    def _check_example_reply(self) -> None:
        """A trainer's own build of the server may give a choice fields that no stream has."""
        for name, value in first_choice(self.example).items():
            is_known = name in _KNOWN_CHOICE_FIELDS
            if name == "routed_experts" and value and not isinstance(value, str):
                is_known = isinstance(value, dict) and value.keys() == _PRIME_RL_EXPERT_FIELDS
            if value and not is_known:
                raise NotContinuedError(settings.SETTING, f"the server's own {name!r:.60} in their replies")

    def envelope(self, outputs: list[SampleOutput], choices: list[Json], *, is_event: bool) -> Json:
        mode = self.body.get("output_mode", "tokens")
        event = {"request_id": f"generate-tokens-{self.request_id}", "output_mode": mode, "choices": choices}
        return event if is_event else event | {"model": self.model_name(outputs), "created": self.created}

    def prompt_fields(self, output: SampleOutput) -> Json:
        fields = super().prompt_fields(output)
        return fields | {"mm_placeholders": self.placeholders} if fields and self.placeholders else fields

    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        choices = [
            self._next_choice(output, is_last=True) | {"routed_experts": self._expert_routes(output)}
            for output in outputs
        ]
        return self.build_reply(outputs, choices, gateway_fields, self.prompt_fields(outputs[0]))

    async def next_events(self, output: SampleOutput, gateway_field: Json | None) -> bytes:
        choice = self._next_choice(output, is_last=gateway_field is not None)
        event = self.build_event(output, choice, gateway_field)
        # On this route, vLLM writes out the null fields of an event and of its usage.
        usage = event.get("usage")
        event["usage"] = dict.fromkeys(self.example.get("usage") or ()) | usage if usage else None
        if not self._has_sent_prompt:
            self._has_sent_prompt = True
            event |= self.prompt_fields(output)
        return base.encode_events([event])

    def _next_choice(self, output: SampleOutput, *, is_last: bool) -> Json:
        """Formats the tokens that the client has not been sent."""
        piece = joined(output.take_unsent())
        fields = output.last_fields if is_last else {}
        logprobs, masks = piece.rows or ([], [])
        wants_logprobs = output.spec.body["sampling_params"].get("logprobs") is not None
        choice = {
            "index": output.index,
            "token_ids": piece.ids,
            "logprobs": {"content": logprobs} if wants_logprobs else None,
            "sampling_mask": masks or None,
            "weight_versions": self.weight_versions(output, is_last=is_last),
        } | {name: fields.get(name) for name in ("finish_reason", "stop_reason", "routed_experts")}
        return choice | {"text": piece.text or ""} if self.body.get("output_mode") == "text" else choice

    def _expert_routes(self, output: SampleOutput) -> Any:
        """Returns a whole reply's `routed_experts`, in prime-rl's form if the server is prime-rl's."""
        routes = output.last_fields.get("routed_experts")
        if isinstance(routes, str) and isinstance(first_choice(self.example).get("routed_experts"), dict):
            start = output.spec.body["sampling_params"].get("routed_experts_prompt_start") or 0
            return packed_expert_routes(routes, "uint8", "uint16") | {"start": start}
        return routes


class CompletionsHandler(VLLMHandler):
    """Handles `/v1/completions`, whose `prompt` is a text or token ids, or a list of either."""

    path = vllm.CompletionsStream.path
    stream_type = vllm.CompletionsStream

    async def prepare(self) -> None:
        base.check_continuable(self.body)
        body = base.without(self.body, "prompt")
        prompts, _ = base.prompts_of(self.body["prompt"])
        sampling = msgspec.convert(body, requests.SamplingFields)
        n = base.samples_per_prompt(sampling.n, len(prompts))
        if (await self.traits.listing()).kind == SGLANG:
            raise base.no_token_ids_error()
        for name in ("presence_penalty", "frequency_penalty"):
            if body.get(name) is None and await self.traits.has_default_penalty(name):
                raise NotContinuedError(settings.PENALTY, f"the server's own {name!r}")
        # The server's default and its cap would start over with each continuation, so they are made explicit.
        limit = sampling.max_tokens or _DEFAULT_COMPLETION_TOKENS
        limit = min(limit, await self.traits.max_tokens_cap() or limit)
        sampling = msgspec.structs.replace(sampling, max_tokens=limit)
        key_settings = base.non_null_fields(body, *_NOT_IN_KEY)
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = await tokenizer.encode(self.caller.json, prompt, body)
            self.add_specs(prompt, body, key_settings, sampling, n)
        prompt = (
            None  # The list of its ids takes ten times the memory of their array, and the next step may wait.
        )
        self._text_offsets = [0] * len(self.specs)
        await self.load_example_reply(self.path)

    def upstream_request(self, output: SampleOutput, seed: int | None, *, one_token: bool) -> Stream:
        spec = output.spec
        body = spec.body | base.continuation_settings(output, seed, one_token=one_token)
        body |= {"prompt": output.all_ids(), "return_token_ids": True}
        if not output.tokens:  # The server must check the client's own limit against its context length.
            body["max_tokens"] = spec.body.get("max_tokens") or _DEFAULT_COMPLETION_TOKENS
        if one_token and self._has_logprob_texts(output):
            body |= vllm.CompletionsStream.IDS_ONLY  # `with_logprob_texts` turns the ids into texts.
        return vllm.CompletionsStream(body, body["max_tokens"], is_first=not output.tokens)

    async def with_logprob_texts(self, output: SampleOutput, piece: Piece) -> Piece:
        # For a token that completes a character, vLLM would not use the first bytes, which are in the prompt.
        if not (piece.rows and self._has_logprob_texts(output)):
            return piece
        text_rules = VLLMText(self.caller, output.spec)
        before = output.answer_ids()[-LOGPROB_CONTEXT_TOKENS:]

        async def text_of(token: str) -> str:
            if not token.startswith(_TOKEN_ID_PREFIX):
                return token
            return await text_rules.logprob_text(int(token.removeprefix(_TOKEN_ID_PREFIX)), before)

        logprobs, tokens, top_logprobs = piece.rows
        top_logprobs = [{await text_of(token): value for token, value in top.items()} for top in top_logprobs]
        return piece._replace(rows=[logprobs, [await text_of(token) for token in tokens], top_logprobs])

    def _has_logprob_texts(self, output: SampleOutput) -> bool:
        """Whether the sample's log-probs so far give each token as its text, and not as its id."""
        tokens = next((piece.rows[1] for piece in output.pieces if piece.rows and piece.rows[1]), None)
        return tokens is not None and not tokens[0].startswith(_TOKEN_ID_PREFIX)

    def expert_routes_request(self, spec: SampleSpec, ids: np.ndarray) -> tuple[str, Json]:
        return self.path, vllm.routes_request(ids, spec.body.get("routed_experts_prompt_start") or 0)

    def envelope(self, outputs: list[SampleOutput], choices: list[Json], *, is_event: bool) -> Json:
        return self.openai_envelope("cmpl", "text_completion", outputs, choices)

    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        choices = [
            self._next_choice(output, is_last=True)
            | {"routed_experts": output.last_fields.get("routed_experts")}
            for output in outputs
        ]
        return self.build_reply(outputs, choices, gateway_fields, {})

    async def next_events(self, output: SampleOutput, gateway_field: Json | None) -> bytes:
        choice = self._next_choice(output, is_last=gateway_field is not None)
        return base.encode_events([self.build_event(output, choice, gateway_field)])

    def _next_choice(self, output: SampleOutput, *, is_last: bool) -> Json:
        """Formats the tokens that the client has not been sent."""
        is_first = not output.sent_pieces
        piece = joined(output.take_unsent())
        fields = vllm.Fields.of(output.last_fields if is_last else None)
        wants_ids = self.body.get("return_token_ids")
        logprobs = None
        if self.body.get("logprobs") is not None:
            offset = self._text_offsets[output.index]
            logprobs, self._text_offsets[output.index] = vllm.CompletionsStream.logprobs_object(piece, offset)
        choice = {
            "index": output.index,
            "text": piece.text or "",
            "logprobs": logprobs,
            "finish_reason": fields.finish_reason,
            "stop_reason": fields.stop_reason,
            "prompt_token_ids": output.spec.prompt_ids if wants_ids and is_first else None,
            "token_ids": piece.ids if wants_ids else None,
        }
        return self.with_weight_versions(output, choice) if is_last else choice
