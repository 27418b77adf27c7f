"""A scripted vLLM that decodes at a GPU's pace. It keys its noise, and honours `stream_interval` and aborts.

With `--labelled` it is in development mode, as in training: it labels its weights, and takes updates.
"""

import asyncio
import itertools
import json
import sys
import time
import zlib

from aiohttp import web

STEP = 0.02
"""The seconds of one decoding step, which gives each request a token."""
_NUMBERS = itertools.count()
_RUNNING = {}


def _logprob(token):
    return -3 - token / 30_011


class _Request:
    """Its `events` are ready to be sent. The last is followed by None."""

    def __init__(self, body):
        self.body, self.id, self.events = body, f"cmpl-{next(_NUMBERS):016x}", asyncio.Queue()
        self.seed = body.get("seed", self.id)
        self.waiting, self.count = [], 0
        _RUNNING[f"{self.id}-0"] = self

    def step(self):
        position = len(self.body["prompt"]) + self.count
        self.waiting.append(1_000 + zlib.crc32(f"{self.seed} {position}".encode()) % 40_000)
        self.count += 1
        if self.count == self.body["max_tokens"]:
            self.send("length")
        elif self.count == 1 or len(self.waiting) >= self.body.get("stream_interval", 1):
            self.send(None)

    def send(self, reason):
        """As vLLM writes it."""
        ids, self.waiting = self.waiting, []
        logprobs = {
            "text_offset": list(range(5 * (self.count - len(ids)), 5 * self.count, 5)),
            "token_logprobs": list(map(_logprob, ids)),
            "tokens": [" word"] * len(ids),
            "top_logprobs": [{" word": _logprob(token)} for token in ids],
        }
        prompt = self.body["prompt"]
        choice = {"index": 0, "text": " word" * len(ids), "logprobs": logprobs, "finish_reason": reason}
        choice |= {"stop_reason": None, "prompt_token_ids": prompt if self.count == 1 else None}
        event = {"id": self.id, "object": "text_completion", "created": 1, "model": "m"}
        event["choices"] = [choice | {"token_ids": ids}]
        if self.body.get("stream_options"):
            total = len(prompt) + self.count
            event["usage"] = {
                "prompt_tokens": len(prompt),
                "total_tokens": total,
                "completion_tokens": self.count,
            }
        self.events.put_nowait(b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode())
        if reason:
            self.events.put_nowait(None)
            del _RUNNING[f"{self.id}-0"]


async def _complete(request):
    body = await request.json()
    if body.get("min_tokens", 0) > body["max_tokens"]:
        message = f"min_tokens must be less than or equal to max_tokens={body['max_tokens']}"
        return web.json_response({"error": {"message": message}}, status=400)
    if not body.get("stream"):  # Only the gateway's probes ask so.
        rows = [{token: {"logprob": _logprob(token)}} for token in body["prompt"]]
        return web.json_response(
            {"choices": [{"text": "", "finish_reason": "length", "prompt_logprobs": rows}]}
        )
    running, response = _Request(body), web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        await response.prepare(request)
        while event := await running.events.get():
            await response.write(event)
        await response.write_eof(b"data: [DONE]\n\n")
    finally:
        _RUNNING.pop(f"{running.id}-0", None)
    return response


async def _abort(request):
    for name in _RUNNING.keys() & (await request.json())["request_ids"]:
        _RUNNING[name].send("abort")
    return web.Response()


def _page(text):
    async def answer(_):
        return web.Response(text=text)

    return answer


async def _serve(*, is_labelled):
    app = web.Application()
    app.router.add_post("/v1/completions", _complete)
    app.router.add_post("/inference/v1/abort_requests", _abort)
    model = {"id": "m", "owned_by": "vllm", "root": "m", "max_model_len": 2**17}
    app.router.add_get("/v1/models", _page(json.dumps({"data": [model]})))
    app.router.add_get("/metrics", _page(f"process_start_time_seconds {time.time()}\n"))
    if is_labelled:
        app.router.add_get("/weight_info", _page('{"weight_version": "default"}'))
        app.router.add_post("/collective_rpc", _page("{}"))
    await (runner := web.AppRunner(app, access_log=None, handler_cancellation=True)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1_024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    due = time.monotonic()
    while True:
        due = max(due + STEP, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        for running in list(_RUNNING.values()):
            running.step()


if __name__ == "__main__":
    asyncio.run(_serve(is_labelled="--labelled" in sys.argv))
