"""Stands in for vLLM in the gateway's demo: a real model on the CPU, behind greedy, streamed completions.

The demo runs this module as a process of its own, with a model's name. The server takes prompts as token ids,
and prints its address once it serves. Its capture is only the engine's working memory: the server saves
nothing, so whatever survives the demo's kill was saved by the gateway.
"""

import asyncio
import json
import sys
import uuid

import torch
from aiohttp import web

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.generate import pretrained

_POLL_SECONDS = 0.01


async def _serve(name: str) -> None:
    model = pretrained.load("AutoModelForCausalLM", name, dtype=torch.float32)
    capture = Capture(open_sink("memory://"))
    engine = TransformersEngine(model, pretrained.load("AutoTokenizer", name), capture)

    async def complete(request: web.Request) -> web.StreamResponse:
        """Streams the answer's new tokens every `_POLL_SECONDS`, in the events that vLLM sends."""
        body = await request.json()
        call_id = uuid.uuid4().hex
        capture.begin(call_id, body["prompt"], max_new_tokens=body["max_tokens"], sampling={"temperature": 0})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        generating = asyncio.create_task(engine.generate(call_id))
        sent = 0
        reason = None
        while reason is None:
            await asyncio.wait([generating], timeout=_POLL_SECONDS)
            reason = generating.result() if generating.done() else None
            ids = capture.prefix(call_id).token_ids[sent:].tolist()
            if ids or reason:
                sent += len(ids)
                event = {"choices": [{"index": 0, "token_ids": ids, "finish_reason": reason}]}
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def count(_: web.Request) -> web.Response:
        """Tells the demo how many tokens this process has sampled."""
        return web.json_response({"generated": engine.tokens_generated})

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/count", count)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"serving on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
