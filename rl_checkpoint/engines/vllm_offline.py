"""Gives vLLM's synchronous `LLM` the two methods of `AsyncLLM` that `VLLMEngine` uses."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from rl_checkpoint.errors import EngineError


class OfflineLLM:
    """Steps an `LLM` while any of our requests is on it.

    The steps run on the event loop's own thread, since a trainer has chosen the GPU for that thread.
    """

    def __init__(self, llm: Any) -> None:
        self._engine = llm.llm_engine
        self.vllm_config, self.tokenizer = self._engine.vllm_config, self._engine.tokenizer
        self._results: dict[str, asyncio.Queue[Any]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def reset_prefix_cache(self, **options: bool) -> bool:
        return bool(self._engine.reset_prefix_cache(**options))

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        if "data_parallel_rank" in options:
            raise EngineError("data_parallel_rank needs AsyncLLM or a server: an LLM is one rank")
        if not self._results and self._engine.has_unfinished_requests():
            raise EngineError("the LLM holds requests of someone else, whose outputs our steps would take")
        self._engine.add_request(request_id, prompt, params, **options)
        results = self._results[request_id] = asyncio.Queue()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        finished = False
        try:
            while not finished:
                if isinstance(result := await results.get(), Exception):
                    raise result
                finished = result.finished
                yield result
        finally:
            del self._results[request_id]
            if not finished:
                self._engine.abort_request([request_id])

    async def _step(self) -> None:
        try:
            while self._results and self._engine.has_unfinished_requests():
                for result in self._engine.step():
                    self._results[result.request_id].put_nowait(result)
                await asyncio.sleep(0)
        except Exception as error:
            for results in self._results.values():
                results.put_nowait(error)
