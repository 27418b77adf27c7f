"""The scripted server with the faults of a fleet: it hangs, dies under a request, and has more routes."""

import asyncio
import json

from aiohttp import web
from scripted_server import ScriptedServer, _ids_of

DEADLY = 255
"""A prompt that begins with this token kills its server, once its sequence has the length that comes next."""
_LIKE = {
    "/areal_update_weights": "/update_weights",
    "/areal_update_weights_xccl": "/update_weights",
    "/my_update": "/update_weights",
    "/skyrl/v1/load_lora_adapter": "/load_lora_adapter",
    "/areal_pause_generation": "/pause_generation",
    "/areal_continue_generation": "/resume",
    **dict.fromkeys(("/my_reset", "/weight_checker", "/init_weight_transfer_engine"), "/flush_cache"),
}
_OF_THE_ENGINE = ("/weight_info", "/is_paused", "/server_info", "/pause", "/resume", "/collective_rpc")
_PAUSED = {"error": {"message": "Generation is paused. Please retry after it resumes.", "code": 503}}


class FleetServer(ScriptedServer):
    def __init__(self, *arguments, pace=0.0, **options):
        self.pace = pace
        """The seconds that a token takes."""
        self.deaths = self.refused_in_a_pause = 0
        self.refuses_in_a_pause = None
        """How it says that it is paused, as vLLM 0.36 does: by "status" or by "event"."""
        self.is_prefilling = False
        """While it is set no request gets a token, and the cache fills."""
        self.never_answers = None
        """A path whose next request gets no answer. It is None again once that has come."""
        self._cache = 0
        self._dying = None
        super().__init__(*arguments, **options)

    def _reset(self):
        super()._reset()
        self.is_hung = self.is_stopped = False

    def hang(self, *, wholly=False):
        """The engine stands still, as under SIGSTOP. With `wholly`, so does its HTTP server."""
        self.is_hung, self.is_stopped = True, wholly

    def go_on(self):
        self.is_hung = self.is_stopped = self.is_prefilling = False
        self._wake()

    async def _handle(self, request):
        if request.path == self.never_answers:
            self.never_answers = None
            await asyncio.Event().wait()
        if self.is_stopped or (self.is_hung and request.path in _OF_THE_ENGINE):
            await self._until(lambda: not self.is_hung)
        if request.path == "/metrics" and self.kind == "vllm":
            self._cache += self.is_prefilling
            start = f"process_start_time_seconds {self.start_time:.9e}"
            return web.Response(text=f"{start}\nvllm:kv_cache_usage_perc {self._cache}\n")
        if request.path == "/ready":
            return web.Response(status=503 if self.is_paused else 200)
        if request.path == "/skyrl/v1/generate":
            return await self._generate(request, await request.json())
        return await super()._handle(request)

    async def _administer(self, path, body, query):
        return await super()._administer(_LIKE.get(path, path), body, query)

    async def _generate(self, request, body):
        if self.is_paused and self.refuses_in_a_pause:
            self.refused_in_a_pause += 1
            if self.refuses_in_a_pause == "status":
                return web.json_response(_PAUSED, status=503)
            return web.Response(text=f"data: {json.dumps(_PAUSED)}\n\n", content_type="text/event-stream")
        return await super()._generate(request, body)

    async def _may_go_on(self, generation, position):
        await asyncio.sleep(0 if generation.is_probe else self.pace)
        await self._until(lambda: not (self.is_hung or self.is_prefilling))
        ids = _ids_of(generation.body)
        if ids[0] == DEADLY and position >= ids[1]:
            await asyncio.sleep(100 * self.pace * (ids[1] > 0))  # The tokens so far reach the gateway first.
            if self._dying is None:
                self.deaths += 1
                self._dying = asyncio.create_task(self.kill())
            await asyncio.Event().wait()
        return await super()._may_go_on(generation, position)
