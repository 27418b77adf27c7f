"""`/generate`, SGLang's own route."""

import uuid
from collections.abc import Sequence
from typing import Any

from rl_checkpoint.engines.driver import ABORT
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.engines.servers.sglang_stream import new_entries
from rl_checkpoint.gateway.answers import Json
from rl_checkpoint.gateway.pieces import Piece, joined
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import Ask, Exchange, NotRecordedError, Output, Reader

_DEFAULT_LIMIT = 128
_ROWS = (
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_sampling_mask",
    "output_token_sampling_logprobs",
)
_NOT_IN_KEY = (
    *("sampling_params", "stream", "rid", "lora_path", "cache_salt", "extra_key", "priority", "session_id"),
    *("routed_dp_rank", "routing_key", "conversation_id", "custom_labels", "external_trace_header"),
)
_CANNOT_CONTINUE = {
    "media": ("image_data", "video_data", "audio_data", "input_embeds"),
    "grammar": ("json_schema", "regex", "ebnf", "structural_tag"),
    "penalty": ("presence_penalty", "frequency_penalty"),
    "setting": (
        *("stop_regex", "beam_width", "token_ids_logprob", "return_hidden_states", "return_entropy"),
        *("background", "session_params", "custom_logit_processor", "bootstrap_host"),
        *("max_thinking_tokens", "require_reasoning", "return_indexer_topk", "return_bytes"),
        *("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
        "return_flat_raw_sampling_mask",
    ),
}


class _Events(Reader):
    """An event holds all tokens so far or only the new ones. The server's running count tells which."""

    def __init__(self, body: Json, request: Request) -> None:
        super().__init__(body, request)
        self.abort = "/abort_request", {"rid": body["rid"]}
        self._characters = 0

    def read(self, events: list[Json]) -> Piece:
        piece = joined([self._read(event) for event in events])
        return piece._replace(label=events[0]["meta_info"].get("weight_version"), fields=piece.fields or None)

    def _read(self, event: Json) -> Piece:
        meta, had, given = event["meta_info"], self.count, event.get("output_ids") or []
        count, finish, text = meta["completion_tokens"], meta.get("finish_reason"), event.get("text")
        # An abort in an incremental stream repeats the last id and all text.
        is_repeat = bool(finish) and finish["type"] == ABORT and count == had
        ids = [] if is_repeat else new_entries(given, "output_ids", had, count)
        rows = [new_entries(meta[name], name, had, count) if ids and meta.get(name) else [] for name in _ROWS]
        if text is not None:
            text = text[self._characters :] if is_repeat or len(given) >= count else text
            self._characters += len(text)
        self.count = self.sound = count
        self.is_over = bool(finish)
        fields: Json | None = None
        if finish or (self.is_first and not had):
            fields = {name: [] if name in _ROWS else value for name, value in meta.items()}
            if not self.is_first:  # These are about the last tokens of this request's prompt.
                fields = {name: value for name, value in fields.items() if not name.startswith("input_")}
        return Piece(ids, text, rows, fields)


class Generate(Exchange):
    """In a batch, any field may be a list with an entry for each prompt."""

    path = upstream_path = "/generate"

    async def prepare(self) -> None:
        (name,) = (name for name in ("input_ids", "text") if self.body.get(name) is not None)
        prompts, is_batch = exchange.prompts_of(self.body[name])
        shared = exchange.without(self.body, "input_ids", "text")
        exchange.pass_through_if(shared, _CANNOT_CONTINUE)
        for at, prompt in enumerate(prompts):
            body = {k: v[at] if is_batch and isinstance(v, list) else v for k, v in shared.items()}
            params = body["sampling_params"] = body.get("sampling_params") or {}
            exchange.pass_through_if(params, _CANNOT_CONTINUE)
            if params.get("repetition_penalty") not in (None, 1):  # It would forget the tokens so far.
                raise NotRecordedError("penalty")
            if body.get("return_logprob") and body.get("logprob_start_len") not in (None, -1):
                raise NotRecordedError("setting")
            n = exchange.sample_count(params.get("n"), len(prompts))
            if isinstance(prompt, str):
                prompt = (await self.caller.json("/tokenize", {"prompt": prompt}))["tokens"]
            self.asks += [self._ask(prompt, body, params)] * n
        self._is_batch = is_batch or len(self.asks) > 1
        self._rids = [uuid.uuid4().hex for _ in self.asks]
        if self.streams:
            self._is_incremental = bool(
                (await self.caller.page("/server_info")).get("incremental_streaming_output")
            )
            self._shown: dict[int, Piece] = {}

    def _ask(self, prompt: list[int], body: Json, params: Json) -> Ask:
        settings = exchange.key_settings(body, *_NOT_IN_KEY)
        settings["sampling_params"] = exchange.key_settings(params, "sampling_seed", "n")
        return Ask(
            exchange.as_ids(prompt),
            body,
            settings,
            body.get("lora_path"),
            params.get("sampling_seed"),
            params.get("max_new_tokens", _DEFAULT_LIMIT),
            params.get("min_new_tokens") or 0,
            exchange.stops_of(params.get("stop")),
            exchange.flag(params.get("no_stop_trim")),
            body.get("rid") or "",
        )

    def reader(self, ask: Ask, request: Request, seed: int | None) -> Reader:
        """An abort hits every request whose id begins with the given one, so the client's id comes first."""
        params = ask.body["sampling_params"] | {"n": 1, "max_new_tokens": request.max_tokens}
        if seed is not None:
            params["sampling_seed"] = seed
        if ask.min_tokens:
            params["min_new_tokens"] = request.min_tokens
        if ask.stops:
            params["no_stop_trim"] = True
        body = exchange.without(ask.body, "return_prompt_token_ids") | {
            "sampling_params": params,
            "stream": True,
        }
        return _Events(
            body | {"input_ids": request.ids.tolist(), "rid": ask.request_id + uuid.uuid4().hex}, request
        )

    def logprobs(self, piece: Piece) -> Sequence[float]:
        return [-float("inf") if entry[0] is None else entry[0] for entry in piece.rows[0]]

    def reason(self, fields: Json) -> str | None:
        finish = fields.get("finish_reason") or {}
        return "error" if finish.get("status_code") else finish.get("type")

    def matched(self, fields: Json) -> str | int | None:
        return (fields.get("finish_reason") or {}).get("matched")

    def ended(self, reason: str) -> Json:
        return {"finish_reason": {"type": reason}}

    def stopped(self, stop: str) -> Json:
        return {"finish_reason": {"type": "stop", "matched": stop}, "routed_experts": None}

    async def decode(self, ask: Ask, ids: list[int]) -> str:
        skips = ask.body["sampling_params"].get("skip_special_tokens", True)
        return str(
            (await self.caller.json("/detokenize", {"tokens": ids, "skip_special_tokens": skips}))["text"]
        )

    async def keys_noise(self, ask: Ask) -> bool:
        return True

    async def missing_fields(self, output: Output) -> Json | None:
        """The stream has the routes, unless we ended it ourselves, at a stop string."""
        is_given = output.last_fields.get("routed_experts") is not None
        if is_given or not output.ask.body.get("return_routed_experts"):
            return None
        ids = output.all_ids()[:-1]
        body = exchange.without(output.ask.body, "rid", "stream", "return_sampling_mask")
        body |= {"input_ids": ids.tolist(), "sampling_params": {"max_new_tokens": 1}}
        return {
            "routed_experts": (await self.caller.json(self.path, body, ids))["meta_info"].get(
                "routed_experts"
            )
        }

    def _reply(self, output: Output, piece: Piece, note: Json | None) -> Json:
        """The reply that shows `piece`, with the counts of all that has been sent."""
        ask, pieces = output.ask, output.pieces
        meta = dict(joined([*pieces[:1], *(pieces[-2:] if note else ())]).fields or {})
        meta = {name: value for name, value in meta.items() if name != "routed_experts" or value is not None}
        meta |= {name: row for name, row in zip(_ROWS, piece.rows, strict=False) if name in meta}
        meta |= {
            name: output.sent_tokens
            for name in meta
            if name.startswith("output_") and name.endswith("_length")
        }
        meta |= {"prompt_tokens": len(ask.ids), "completion_tokens": output.sent_tokens}
        meta["id"] = ask.request_id or self._rids[output.index]
        if note is None:
            meta |= {"finish_reason": None, "weight_version": pieces[-1].label}
        else:
            if self.reason(meta) == "length":
                meta["finish_reason"] = meta["finish_reason"] | {"length": output.sent_tokens}
            if "cached_tokens" in meta:
                meta["cached_tokens"] = min(meta["cached_tokens"] or 0, len(ask.ids))
            if spans := output.labelled_spans(meta):
                meta["weight_versions"] = spans
        reply = {"output_ids": piece.ids, "meta_info": meta} | (note or {})
        if ask.body.get("return_prompt_token_ids"):
            reply["prompt_token_ids"] = ask.ids.tolist()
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
        if not self._is_incremental:
            before = self._shown.get(output.index)
            piece = self._shown[output.index] = joined([before, piece]) if before else piece
        return [self._reply(output, piece, note) | ({"index": output.index} if self._is_batch else {})]
