"""A pool's episodes on real vLLM: in the worker's process, and on a server."""

import asyncio
import signal
import time
from contextlib import asynccontextmanager, suppress

import psutil
import real_engines
import v2_setup
from real_engines import assert_a_pool_goes_on_across_an_update_and_a_restart

from rl_checkpoint import Checkpointer
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.vllm import VLLMEngine
from rl_checkpoint.rollouts import RolloutPool, RolloutWorker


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


def engine_cores():
    children = psutil.Process().children(recursive=True)
    return [
        child for child in children if "EngineCor" in child.name() and child.status() != psutil.STATUS_ZOMBIE
    ]


def test_episodes_leave_a_server_whose_engine_core_gets_sigstop(tmp_path, model, models, caplog):
    engines, cores, stopped_at = [], [], []

    class Worker(RolloutWorker):
        def open_engine(self):
            engines.append(OpenAIEngine(f"{roots[self.capture.name == 'worker-1']}/v1", "tiny", self.capture))
            return engines[-1]

    async def play(episode, task):
        turn = asyncio.ensure_future(episode.generate([10, 20, task], max_tokens=100))
        if episode.id == "0/0" and not stopped_at:
            while episode.worker.engine.tokens_generated < 10:
                await asyncio.sleep(0.002)
            cores[0].send_signal(signal.SIGSTOP)
            stopped_at.append(time.monotonic())
        return len((await turn).token_ids)

    with v2_setup.serve(model) as first:
        cores += engine_cores()
        with v2_setup.serve(model) as second, Checkpointer(tmp_path) as run:
            roots, options = (
                [first, second],
                {"samples": 2, "sampling": {"ignore_eos": True}, "stall_seconds": 20},
            )
            with RolloutPool(run, [Worker] * 2, play, range(30, 40), **options) as pool:
                groups = pool.take(2, timeout=300)
                print(f"the groups came {time.monotonic() - stopped_at[0]:.1f} s after the stop")
                assert "worker-0 has got no token from its engine" in caplog.text
                pool.take(2, timeout=300)
                assert (
                    pool.metrics()["workers"] == 1
                )  # Its replacement has the same server, and gets no work.
                generated = sum(engine.tokens_generated for engine in engines)
                cores[0].send_signal(signal.SIGCONT)
                while pool.metrics()["workers"] < 2:
                    with suppress(TimeoutError):
                        assert pool.evaluate([5], timeout=60)
    assert [group.results for group in groups] == [[100, 100]] * 2 and generated == 800
    for group in groups:
        for prefix in group.prefixes:
            real_engines.assert_logprobs_are_of_their_versions(prefix, models)


def test_a_worker_whose_own_engine_core_gets_sigstop_is_replaced_with_it(tmp_path, model, models):
    cores = []

    class Worker(RolloutWorker):
        @asynccontextmanager
        async def open_engine(self):
            llm = v2_setup.start(model)
            try:
                yield VLLMEngine(llm, self.capture)
            finally:
                llm.shutdown()

    async def play(episode, task):
        turn = asyncio.ensure_future(episode.generate([10, 20, task], max_tokens=40))
        if episode.id == "0/0" and not cores:
            while episode.worker.engine.tokens_generated < 10:
                await asyncio.sleep(0.002)
            cores.extend(engine_cores())
            cores[0].send_signal(signal.SIGSTOP)
        await turn

    options = {"samples": 2, "sampling": {"ignore_eos": True}, "stall_seconds": 20}
    with Checkpointer(tmp_path) as run, RolloutPool(run, [Worker], play, [30], **options) as pool:
        (group,) = pool.take(1, timeout=600)
        assert cores[0] not in engine_cores() and pool.metrics()["tokens_saved"] <= 70
    for prefix in group.prefixes:
        assert len(prefix.token_ids) == 40
        real_engines.assert_logprobs_are_of_their_versions(prefix, models)
