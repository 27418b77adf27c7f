"""A stand-in for vLLM or SGLang, to inject faults. Its tokens are bytes, and 256 ends an answer.

A token depends only on the seed, its position and the weights, and its log-prob names those weights. With
`script` set, the token at position p is `script[p]` instead. Weights are whole numbers: an update names the
new ones in the field `weights` of its body.

A request whose ids begin with 0 is a *probe*, by which the library learns about the server. Only a pause or a
sleep holds it, it takes none of `errors`, and it is counted only in `probes`.
"""

import asyncio
import codecs
import functools
import hashlib
import itertools
import json
import math
import zlib

from aiohttp import web

END = 256
CONTEXT_LENGTH = 2**20
_GENERATION_ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/inference/v1/generate",
    "/generate",
    "/v1/messages",
)
_unseeded = itertools.count(10**6)
_request_numbers = itertools.count()
_start_times = itertools.count(1_700_000_000)


def token_at(seed, position, weights=0):
    return 97 + zlib.crc32(f"{seed} {position} {weights}".encode()) % 26


def weights_of(logprobs):
    return [round(-logprob) - 1 for logprob in logprobs]


def text_of(ids):
    return bytes(token for token in ids if token < END).decode(errors="replace")


def _uniform(*key):
    """A number from 0 to 1 that depends only on the key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest()) / 2**48


class _Generation:
    """One request that the server is working on."""

    def __init__(self, request, body):
        self.body, self.transport = body, request.transport
        self.ids = _ids_of(body)
        self.id = body.get("rid") or body.get("request_id") or ""
        self.params = body.get("sampling_params", body)
        self.model = body.get("lora_path") or body.get("model")
        self.is_probe = _is_probe(body)
        self.is_aborted = self.has_begun = False
        self.event_id = f"id-{self.id or next(_request_numbers)}"
        self.engine_id = self.event_id + "-0" * ("prompt" in body)
        """vLLM's name for it, which an abort must give."""
        self.waiting = []
        """The events that wait for their chunk to be full."""


class ScriptedServer:
    def __init__(self, kind="vllm", first_weights=0, path="/models/first"):
        self.kind, self.port, self.is_up = kind, 0, False
        self.first_weights, self.path = first_weights, path
        """What each start loads, and from where."""
        self.script = None
        self.keys_noise = self.renders = True
        self.end_chance, self.ends_from = 0.0, 0
        """The chance that a token ends its answer, and the first position at which it may."""
        self.hides_start_time = self.refuses_scoring = self.hangs_on_scoring = False
        self.scores_alike = False
        """Whether all weights give a probe the same log-probs, as nearby versions do in bfloat16."""
        self.fails_next_update = False
        """The next update changes the weights, and then answers 400."""
        self.requests, self.admin, self.headers = [], [], []
        self.errors = []
        """Each generation takes the next of these in place of an answer: a status and a body."""
        self.drops_token = None
        self.sends_chunks = False
        """Whether it takes `stream_interval` in a request, as newer releases of vLLM do."""
        self.abort_path = None
        """The route on which it aborts requests by vLLM's names for them, if it has one."""
        self.aborts = []
        """How many running requests each request to that route has named."""
        self.running = self.generated = self.probes = self.scorings = 0
        self.asked_asleep = 0
        """Requests, probes too, that came during a sleep. They wait here, and may crash a real server."""
        self._limit, self._moved, self._generations = math.inf, asyncio.Event(), []
        self._waiting_updates = 0
        self._reset()

    def _reset(self):
        self.weights, self.adapters, self.label = self.first_weights, {}, "default"
        self.is_paused = self.is_asleep = False
        self._loaded_path, self._name, self._adapter_paths = self.path, "m", {}

    @property
    def root(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        self._reset()
        self.start_time = float(next(_start_times))
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port, self.is_up = self._runner.addresses[0][1], True
        return self

    async def kill(self):
        """It comes back with its first weights."""
        if self.is_up:
            self.is_up = False
            for site in self._runner.sites:
                await site.stop()
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()
            self._reset()

    def hold_at(self, position):
        """No sequence grows beyond this length, its prompt included. None lets them all go on."""
        self._limit = math.inf if position is None else position
        self._wake()

    def abort_all(self):
        self._abort("")

    @property
    def tokens_waiting(self):
        """Those that it has drawn, and holds back until their chunks are full."""
        return sum(len(generation.waiting) for generation in self._generations)

    def break_stream(self):
        """Cuts the connection of the oldest running request, and stays up. Returns whether there was one."""
        for generation in self._generations:
            if not generation.is_probe and not generation.transport.is_closing():
                generation.transport.abort()
                return True
        return False

    def _abort(self, id_prefix):
        for generation in self._generations:
            generation.is_aborted |= generation.id.startswith(id_prefix)
        self._wake()

    def _abort_named(self, request_ids):
        if named := [each for each in self._generations if each.engine_id in request_ids]:
            self.aborts.append(len(named))
        for generation in named:
            generation.is_aborted = True
        self._wake()
        return web.Response()

    def _wake(self):
        self._moved.set()
        self._moved = asyncio.Event()

    async def _until(self, condition):
        while not condition():
            await self._moved.wait()

    async def _handle(self, request):
        self.headers.append(request.headers)
        try:
            body = json.loads(await request.read() or "{}")
            if not self.is_up:  # The request was read just as the server died.
                request.transport.abort()
                return web.Response(status=500)
            if request.path in _GENERATION_ROUTES:
                return await self._generate(request, body)
            if request.path == "/metrics" and self.kind == "vllm":
                start = "" if self.hides_start_time else f"process_start_time_seconds {self.start_time:.9e}\n"
                return web.Response(text=f"# TYPE process_start_time_seconds gauge\n{start}")
            if request.path == self.abort_path:
                return self._abort_named(body["request_ids"])
            if (page := self._page(request.path, body)) is not None:
                return web.json_response(page)
            status, answer = await self._administer(request.path, body, request.query)
            return web.json_response(answer, status=status)
        except (ValueError, LookupError, TypeError) as error:
            return web.json_response({"error": {"message": f"bad request: {error!r}"}}, status=400)

    def _page(self, path, body):
        """The answer of a route that changes nothing, or None."""
        is_vllm = self.kind == "vllm"
        match path:
            case "/health":
                return {}
            case "/v1/models":
                return {"data": self._models()}
            case "/weight_info" if is_vllm:
                return {"weight_version": self.label}
            case "/is_sleeping" if is_vllm:
                return {"is_sleeping": self.is_asleep}
            case "/is_paused" if is_vllm:
                return {"is_paused": self.is_paused}
            case "/model_info" if self.kind == "sglang":
                return {"weight_version": self.label, "model_path": self._loaded_path}
            case "/server_info" if self.kind == "sglang":
                durations = {"load_weight": 1.5, "tokenizer_e2e": self.start_time % 10**6 / 7}
                shown = {} if self.hides_start_time else {"startup_time": durations}
                return shown | {"max_req_input_len": CONTEXT_LENGTH - 6}
            case "/tokenize":
                return {"tokens": list(body["prompt"].encode())}
            case "/detokenize":
                return dict.fromkeys(("prompt", "text"), text_of(body["tokens"]))
            case "/v1/chat/completions/render" if self.renders:
                params = {name: body[name] for name in ("max_tokens", "seed", "n", "stop") if name in body}
                return {"model": body.get("model"), "token_ids": _ids_of(body), "sampling_params": params}
            case "/v1/chat/completions/derender" if body.get("stream"):
                (choice,) = body["generate_chunk"]["choices"]
                before = body["stream_state"] or []
                ids = before + choice["token_ids"]
                text, given = (text_of(some).rstrip("\ufffd") for some in (ids, before))
                return {
                    "chunk": {"choices": [{"delta": {"content": text[len(given) :]}}]},
                    "stream_state": ids,
                }
            case "/v1/chat/completions/derender":
                (choice,) = body["generate_response"]["choices"]
                message = {"role": "assistant", "content": text_of(choice["token_ids"])}
                return {"model": "m", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        return None

    def _models(self):
        """SGLang's `root` is the served name, and an update from disk sets that name to its path."""
        root = self._name if self.kind == "sglang" else self._loaded_path
        base = {"id": self._name, "root": root, "parent": None, "max_model_len": CONTEXT_LENGTH}
        adapters = [
            {"id": name, "root": self._adapter_paths.get(name, name), "parent": self._name}
            for name in self.adapters
        ]
        return [model | {"owned_by": self.kind} for model in [base, *adapters]]

    async def _administer(self, path, body, query):
        if body.get("refuse"):
            return 400, {"error": {"message": "no such weights"}}
        if body.get("abort_all") or body.get("abort_all_requests"):
            self.abort_all()
        match path:
            case "/collective_rpc" | "/update_weights_from_disk" | "/update_weights":
                if not await self._update(path, body):
                    return 400, {"success": False, "message": "the weights are partially updated"}
            case "/v1/load_lora_adapter" | "/load_lora_adapter":
                name = body["lora_name"]
                self.adapters[name] = body["weights"]
                self._adapter_paths[name] = body.get("lora_path", f"/adapters/{body['weights']}")
            case "/v1/unload_lora_adapter" | "/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/pause" | "/pause_generation":
                # The real vLLM also aborts when no mode is named.
                mode = query.get("mode", "keep") if path == "/pause" else body.get("mode", "abort")
                self.is_paused = True
                if mode == "abort":
                    self.abort_all()
            case "/resume" | "/continue_generation":
                self.is_paused = False
            case "/sleep" | "/release_memory_occupation":
                self.is_asleep = True
                if query.get("mode", "abort") == "abort":
                    self.abort_all()
            case "/wake_up" | "/resume_memory_occupation":
                self.is_asleep = False
            case "/abort_request":
                if body.get("rid"):
                    self._abort(body["rid"])
            case "/reset_prefix_cache" | "/flush_cache" | "/start_weight_update" | "/finish_weight_update":
                pass
            case _:
                return 404, {"detail": "Not Found"}
        if body.get("weight_version") is not None:
            self.label = body["weight_version"]
        self.admin.append(path)
        self._wake()
        return 200, {"success": True}

    async def _update(self, path, body):
        """Loads new weights, and returns whether that succeeded.

        vLLM swaps them under its running requests. SGLang, unless it is paused, lets those end first, and
        begins no other meanwhile.
        """
        weights = body.get("weights", self.weights) if path == "/update_weights" else body["weights"]
        if path == "/update_weights_from_disk":
            self._waiting_updates += 1
            try:
                await self._until(lambda: self.is_paused or not any(g.has_begun for g in self._generations))
            finally:
                self._waiting_updates -= 1
                self._wake()
        self.weights = weights
        if self.fails_next_update:
            self.fails_next_update = False
            return False
        if self.kind == "sglang" and "model_path" in body:
            self._loaded_path = self._name = body["model_path"]
        return True

    def _weights_for(self, generation):
        return self.adapters.get(generation.model, self.weights)

    def _score(self, token, position, weights):
        """The log-prob of a probe's token, whether it is drawn or scored."""
        return -5.0 - 2 * _uniform(token, position, None if self.scores_alike else weights)

    def _logprob(self, generation, answer, noise, weights):
        """The log-prob of the last token of `answer`, which was drawn with that seed and position."""
        if generation.is_probe:
            return self._score(answer[-1], len(generation.ids) + len(answer) - 1, weights)
        return -1.0 - weights

    def _limit_for(self, generation):
        return self._limit

    async def _may_go_on(self, generation, position):
        """Waits for the turn of the token at that position. Returns False if the request is aborted."""

        def is_held():
            is_queued = self._waiting_updates and not generation.has_begun
            is_at_limit = position >= self._limit_for(generation) and not generation.is_probe
            return self.is_paused or self.is_asleep or is_queued or is_at_limit

        await self._until(lambda: generation.is_aborted or not is_held())
        generation.has_begun = True
        return not generation.is_aborted

    async def _tokens(self, generation):
        """Yields each token with its log-prob and its text, and the ending or None."""
        params, is_probe = generation.params, generation.is_probe
        seed = params.get("seed", params.get("sampling_seed"))
        seed = next(_unseeded) if seed is None else seed
        limit = params.get("max_tokens", params.get("max_new_tokens", 16))
        may_end = not is_probe and not params.get("ignore_eos")
        decoder, text, shown = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
        stops = params.get("stop") or ()
        answer = []
        for count, position in enumerate(itertools.count(len(generation.ids)), 1):
            if not await self._may_go_on(generation, position):
                yield None, None, "", ("abort", None)
                return
            weights = self._weights_for(generation)
            noise_position = position if self.keys_noise else count
            token = token_at(seed, noise_position, weights)
            end_chance = self.end_chance if may_end and position >= self.ends_from else 0
            if end_chance and _uniform(seed, noise_position, weights) < end_chance:
                token = END
            token = self.script[position] if self.script and not is_probe else token
            self.generated += not is_probe
            text += "" if token == END else decoder.decode(bytes([token]))
            stop = next((stop for stop in stops if stop in text), None)
            ending = ("stop", stop) if stop or token == END else ("length", None) if count == limit else None
            # As vLLM does, it holds back the text in which a stop string may begin.
            held = 0 if ending else max(map(len, stops), default=1) - 1
            end = text.index(stop) if stop else max(shown, len(text) - held)
            new, shown = text[shown:end], end
            answer.append(token)
            yield token, self._logprob(generation, answer, (seed, noise_position), weights), new, ending
            if ending:
                return
            await asyncio.sleep(0)

    async def _generate(self, request, body):
        if self.errors and not _is_probe(body):
            status, answer = self.errors.pop(0)
            return web.json_response(answer, status=status)
        generation = _Generation(request, body)
        if generation.is_probe and body.get("min_tokens", 0) > (limit := body.get("max_tokens", 16)):
            message = f"min_tokens must be less than or equal to max_tokens={limit}"
            return web.json_response({"error": {"message": message}}, status=400)
        if generation.is_probe:
            self.probes += 1
        else:
            self.requests.append(body)
        self.asked_asleep += self.is_asleep
        self._generations.append(generation)
        try:
            if body.get("stream"):
                return await self._stream(request, generation)
            if body.get("prompt_logprobs") is not None or body.get("logprob_start_len") == 0:
                return await self._score_prompt(request, generation)
            if request.path == "/generate":
                return web.json_response([event async for _, event in self._sglang_events(generation)][-1])
            drawn = [parts async for parts in self._tokens(generation)]
            ids, text = (
                [token for token, *_ in drawn if token is not None],
                "".join(parts[2] for parts in drawn),
            )
            choice = {"index": 0, "token_ids": ids, "text": text, "finish_reason": drawn[-1][3][0]}
            return web.json_response({"choices": [choice], "usage": {"completion_tokens": len(ids)}})
        finally:
            self._generations.remove(generation)
            self._wake()

    async def _score_prompt(self, request, generation):
        self.scorings += 1
        if self.refuses_scoring:
            return web.json_response({"error": {"message": "prompt log-probs are not supported"}}, status=400)
        await self._until(lambda: not self.hangs_on_scoring)
        if not await self._may_go_on(generation, 0):
            return web.json_response({"error": {"message": "the request was aborted"}}, status=503)
        ids, weights = generation.ids, self._weights_for(generation)
        scored = [(token, self._score(token, at, weights)) for at, token in enumerate(ids) if at]
        if request.path == "/generate":
            triples = [[None, ids[0], None], *([logprob, token, None] for token, logprob in scored)]
            meta = {"input_token_logprobs": triples, "weight_version": self.label}
            return web.json_response({"text": "", "output_ids": [], "meta_info": meta})
        rows = [None, *({str(token): {"logprob": logprob}} for token, logprob in scored)]
        choice = {"index": 0, "text": "a", "finish_reason": "length", "prompt_logprobs": rows}
        return web.json_response({"choices": [choice]})

    async def _stream(self, request, generation):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        events = (self._sglang_events if request.path == "/generate" else self._vllm_events)(generation)
        if self.sends_chunks and self.kind == "vllm":
            events = _in_chunks(events, generation)
        self.running += not generation.is_probe
        try:
            await response.prepare(request)
            async for count, event in events:
                if count == self.drops_token and not generation.is_probe:
                    self.drops_token = None
                else:
                    await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        finally:
            self.running -= not generation.is_probe
        return response

    async def _vllm_events(self, generation):
        body, count = generation.body, 0
        async for token, logprob, text, ending in self._tokens(generation):
            ids = [] if token is None else [token]
            count += len(ids)
            choice = {"index": 0, "token_ids": ids, "finish_reason": ending and ending[0]}
            choice["stop_reason"] = ending and ending[1]
            if "messages" in body:
                choice["delta"] = {"content": text}
            elif "prompt" in body:
                choice["text"] = text
                if ids and body.get("logprobs") is not None:
                    choice["logprobs"] = {"token_logprobs": [logprob], "tokens": [text], "top_logprobs": [{}]}
            elif ids and body["sampling_params"].get("logprobs") is not None:
                choice |= {"logprobs": {"content": [{"logprob": logprob}]}, "sampling_mask": [[token, END]]}
            usage = {"usage": {"completion_tokens": count}} if body.get("stream_options") else {}
            kind = {"object": "chat.completion.chunk"} if "messages" in body else {}
            name = {"request_id" if "token_ids" in body else "id": generation.event_id}
            yield count, name | {"model": "m", "choices": [choice]} | kind | usage

    async def _sglang_events(self, generation):
        body = generation.body
        ids, triples, whole = [], [], ""
        async for token, logprob, text, ending in self._tokens(generation):
            if token is not None:
                ids, triples, whole = [*ids, token], [*triples, [logprob, token, None]], whole + text
            meta = {"id": generation.id, "prompt_tokens": len(generation.ids), "completion_tokens": len(ids)}
            meta["finish_reason"] = ending and {"type": ending[0], "matched": ending[1]}
            meta["weight_version"] = self.label
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = triples
            if body.get("top_logprobs_num"):
                meta["output_top_logprobs"] = [[best, [best[0] - 1, END, None]] for best in triples]
            yield len(ids), {"text": whole, "output_ids": ids, "meta_info": meta}


async def _in_chunks(events, generation):
    """As in vLLM, the first token and any ending leave at once. An abort is an ending too."""
    async for count, event in events:
        generation.waiting.append(event["choices"][0])
        is_full = len(generation.waiting) >= generation.params.get("stream_interval", 1)
        if count == 1 or is_full or event["choices"][0]["finish_reason"]:
            choice, generation.waiting = functools.reduce(_merged, generation.waiting), []
            yield count, event | {"choices": [choice]}


def _merged(first, second):
    if isinstance(first, dict):
        return first | {name: _merged(first.get(name), value) for name, value in second.items()}
    return first + second if isinstance(first, list | str) else second


def _ids_of(body):
    if "messages" in body:
        return list("".join(message["content"] for message in body["messages"]).encode())
    ids = body.get("prompt") or body.get("token_ids") or body["input_ids"]
    return ids[0] if isinstance(ids[0], list) else ids


def _is_probe(body):
    return _ids_of(body)[0] == 0 or "routed_experts_prompt_start" in body.get("sampling_params", body)
