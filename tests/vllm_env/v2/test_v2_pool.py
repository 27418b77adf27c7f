"""A pool's episodes on real vLLM: in the worker's process, and on a server."""

import asyncio
from contextlib import asynccontextmanager

import real_engines
import v2_setup
from real_engines import assert_a_pool_goes_on_across_an_update_and_a_restart

from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.vllm import VLLMEngine
from rl_checkpoint.rollouts import RolloutWorker


def test_in_process(tmp_path, model, weights, models):
    class Worker(RolloutWorker):
        @asynccontextmanager
        async def open_engine(self):
            self.llm = v2_setup.start(model)
            try:
                yield VLLMEngine(self.llm, self.capture)
            finally:
                self.llm.shutdown()

        async def load_weights(self, folder):
            await self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    assert_a_pool_goes_on_across_an_update_and_a_restart(tmp_path, Worker, weights, models)


def test_on_a_server(tmp_path, model, weights, models):
    class Worker(RolloutWorker):
        def open_engine(self):
            return OpenAIEngine(f"{root}/v1", "tiny", self.capture)

        async def load_weights(self, folder):
            body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            await asyncio.to_thread(real_engines.post, f"{root}/collective_rpc", body)

    with v2_setup.serve(model) as root:
        assert_a_pool_goes_on_across_an_update_and_a_restart(tmp_path, Worker, weights, models)
