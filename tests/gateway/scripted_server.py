"""A stand-in for vLLM or SGLang, to inject faults. Its tokens are bytes, and 256 ends an answer.

A token depends only on the seed, its position and the weights, and its log-prob names those weights. With
`script` set, the token at position p is `script[p]` instead.
"""

import asyncio
import codecs
import itertools
import json
import math
import zlib

from aiohttp import web

END = 256
_unseeded = itertools.count(10**6)


def token_at(seed, position, weights=0):
    return 97 + zlib.crc32(f"{seed} {position} {weights}".encode()) % 26


def weights_of(logprobs):
    return [round(-logprob) - 1 for logprob in logprobs]


def text_of(ids):
    return bytes(token for token in ids if token != END).decode(errors="replace")


class ScriptedServer:
    def __init__(self, kind="vllm"):
        self.kind, self.port, self.is_up = kind, 0, False
        self.weights, self.adapters, self.script = 0, {}, None
        self.keys_noise = self.renders = True
        self.requests, self.admin, self.headers = [], [], []
        self.errors = []
        """Each generation takes the next of these in place of an answer: a status and a body."""
        self.drops_token = None
        self.running = self.generated = 0
        self._limit, self._aborts, self._moved = math.inf, 0, asyncio.Event()

    @property
    def root(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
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
            self.is_up, self.weights, self.adapters = False, 0, {}
            for site in self._runner.sites:
                await site.stop()
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    def hold_at(self, position):
        """No sequence grows beyond this length, its prompt included. None lets them all go on."""
        self._limit = math.inf if position is None else position
        self._wake()

    def abort_all(self):
        self._aborts += 1
        self._wake()

    def _wake(self):
        self._moved.set()
        self._moved = asyncio.Event()

    async def _handle(self, request):
        self.headers.append(request.headers)
        try:
            body = json.loads(await request.read() or "{}")
            if answer := self._plain(request.path, body):
                return web.json_response(answer[1], status=answer[0])
            return await self._generate(request, body)
        except (ValueError, LookupError, TypeError) as error:
            return web.json_response({"error": {"message": f"bad request: {error!r}"}}, status=400)

    def _plain(self, path, body):
        match path:
            case "/health":
                return 200, {}
            case "/v1/models":
                return 200, {"data": [{"id": "m", "owned_by": self.kind}]}
            case "/tokenize":
                return 200, {"tokens": list(body["prompt"].encode())}
            case "/detokenize":
                return 200, dict.fromkeys(("prompt", "text"), text_of(body["tokens"]))
            case "/v1/chat/completions":
                return 200, {"choices": [{"message": {"content": "unrecorded"}}]}
            case "/v1/chat/completions/render" if self.renders:
                ids = list("".join(message["content"] for message in body["messages"]).encode())
                params = {name: body[name] for name in ("max_tokens", "seed", "n", "stop") if name in body}
                return 200, {"model": body["model"], "token_ids": ids, "sampling_params": params}
            case "/v1/chat/completions/derender":
                (choice,) = body["generate_response"]["choices"]
                message = {"role": "assistant", "content": text_of(choice["token_ids"])}
                choice = {
                    "index": choice["index"],
                    "message": message,
                    "finish_reason": choice["finish_reason"],
                }
                return 200, {"model": "m", "choices": [choice]}
            case "/v1/completions" | "/inference/v1/generate" | "/generate":
                return self.errors.pop(0) if self.errors and not _is_probe(body) else None
        return self._administer(path, body)

    def _administer(self, path, body):
        if body.get("refuse"):
            return 400, {"error": {"message": "no such weights"}}
        if path in ("/collective_rpc", "/update_weights_from_disk"):
            self.weights = body["weights"]
        elif path == "/v1/load_lora_adapter":
            self.adapters[body["lora_name"]] = body["weights"]
        elif path == "/abort_request" and body.get("abort_all"):
            self.abort_all()
        elif path not in ("/pause", "/resume", "/abort_request", "/update_weights", "/reset_prefix_cache"):
            return 404, {"detail": "Not Found"}
        self.admin.append(path)
        return 200, {"success": True}

    async def _tokens(self, ids, params, model, is_probe):
        """Yields each token with its log-prob and its text, and the ending or None."""
        seed = params.get("seed", params.get("sampling_seed"))
        seed, aborts = next(_unseeded) if seed is None else seed, self._aborts
        limit = params.get("max_tokens", params.get("max_new_tokens", 16))
        decoder, text = codecs.getincrementaldecoder("utf-8")("replace"), ""
        for count, position in enumerate(itertools.count(len(ids)), 1):
            while position >= self._limit and aborts == self._aborts and not is_probe:
                await self._moved.wait()
            if aborts != self._aborts:
                yield None, None, "", ("abort", None)
                return
            weights = self.adapters.get(model, self.weights)
            token = token_at(seed, position if self.keys_noise else count, weights)
            token = self.script[position] if self.script and not is_probe else token
            self.generated += not is_probe
            text += (new := "" if token == END else decoder.decode(bytes([token])))
            stop = next((stop for stop in params.get("stop") or () if stop in text), None)
            ending = ("stop", stop) if stop or token == END else ("length", None) if count == limit else None
            yield token, -9.0 if is_probe else -1.0 - weights, new, ending
            if ending:
                return
            await asyncio.sleep(0)

    async def _generate(self, request, body):
        ids = body.get("prompt") or body.get("token_ids") or body["input_ids"]
        if not (is_probe := _is_probe(body)):
            self.requests.append(body)
        tokens = self._tokens(ids, body.get("sampling_params", body), body.get("model"), is_probe)
        if not body.get("stream"):
            return web.json_response({"choices": [{"token_ids": [token async for token, *_ in tokens]}]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        events = (_sglang_events if request.path == "/generate" else _vllm_events)(body, tokens)
        self.running += 1
        try:
            async for count, event in events:
                if count == self.drops_token:
                    self.drops_token = None
                else:
                    await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await response.write_eof(b"data: [DONE]\n\n")
        finally:
            self.running -= 1
        return response


def _is_probe(body):
    return body.get("temperature") == 2 or "routed_experts_prompt_start" in body or body.get("prompt") == [0]


async def _vllm_events(body, tokens):
    count = 0
    async for token, logprob, text, ending in tokens:
        ids = [] if token is None else [token]
        count += len(ids)
        choice = {"index": 0, "token_ids": ids, "finish_reason": ending and ending[0]}
        choice["stop_reason"] = ending and ending[1]
        if "prompt" in body:
            choice["text"] = text
            if ids and body.get("logprobs") is not None:
                choice["logprobs"] = {"token_logprobs": [logprob], "tokens": [text], "top_logprobs": [{}]}
        elif ids and body["sampling_params"].get("logprobs") is not None:
            choice |= {"logprobs": {"content": [{"logprob": logprob}]}, "sampling_mask": [[token, END]]}
        yield count, {"model": "m", "choices": [choice], "usage": {"completion_tokens": count}}


async def _sglang_events(body, tokens):
    ids, triples, whole = [], [], ""
    async for token, logprob, text, ending in tokens:
        if token is not None:
            ids, triples, whole = [*ids, token], [*triples, [logprob, token, None]], whole + text
        meta = {"id": body["rid"], "prompt_tokens": len(body["input_ids"]), "completion_tokens": len(ids)}
        meta |= {"finish_reason": ending and {"type": ending[0], "matched": ending[1]}, "weight_version": "w"}
        meta |= {"output_token_logprobs": triples} if body.get("return_logprob") else {}
        yield len(ids), {"text": whole, "output_ids": ids, "meta_info": meta}
