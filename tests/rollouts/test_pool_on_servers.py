"""A pool whose workers use servers. The stand-in's log-probs tell which weights really drew a token."""

import asyncio
import threading
from contextlib import contextmanager

import aiohttp
import numpy as np
import pytest
from scripted_server import ScriptedServer, weights_of
from waiting import until

from rl_checkpoint import Capture, config, open_sink
from rl_checkpoint.engines import EngineError, WeightsError
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.rollouts import RolloutWorker


class Server:
    """A scripted server on a thread of its own."""

    def __init__(self, loop, kind, **options):
        self.run = lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
        self._loop, self.inner, self.loads = loop, ScriptedServer(kind, **options), []
        self.run(self.inner.start())

    def restart(self, **changes):
        self.run(self.inner.kill())
        vars(self.inner).update(changes)
        self.hold_at(None)
        self.run(self.inner.start())

    def hold_at(self, position):
        self._loop.call_soon_threadsafe(self.inner.hold_at, position)

    async def update(self, weights, label=None):
        body = {"weights": weights, "weight_version": label}
        async with aiohttp.request("POST", f"{self.inner.root}/collective_rpc", json=body) as response:
            assert response.status == 200

    def worker(server):
        class Worker(RolloutWorker):
            def open_engine(self):
                return OpenAIEngine(f"{server.inner.root}/v1", "m", self.capture, retries=8)

            async def load_weights(self, weights):
                server.loads.append(weights)
                await server.update(weights)

        return Worker


@pytest.fixture(params=["vllm", "sglang"])
def start_server(request, monkeypatch):
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0.01))
    loop, servers = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield lambda **options: servers.append(Server(loop, request.param, **options)) or servers[-1]
    for server in servers:
        server.run(server.inner.kill())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


async def play(episode, task):
    try:
        await episode.generate([task], max_tokens=8)
    except EngineError:
        return "an error became a reward"


@contextmanager
def in_mid_answer(server, pool):
    """The block runs while the second group has three tokens. Afterwards its list has the take's outcome."""
    pool.take(1)
    server.hold_at(4)
    before = server.inner.generated
    taken = []
    taking = threading.Thread(target=lambda: taken.append(_outcome(pool)))
    taking.start()
    until(lambda: server.inner.generated == before + 3)
    yield taken
    server.hold_at(None)
    taking.join()


def _outcome(pool):
    try:
        return pool.take(1)[0]
    except WeightsError as error:
        return error


def assert_right(group):
    (call,) = group.prefixes
    assert weights_of(call.logprobs) == call.policy_versions.tolist() and group.results == [None]


def test_the_weights_are_loaded_again_for_a_server_that_has_restarted(open_pool, start_server):
    server = start_server()
    server.inner.scores_alike = True
    with open_pool(play, workers=[server.worker()]) as pool:
        pool.update_weights(3, 3)
        with in_mid_answer(server, pool) as taken:
            server.restart()
        assert_right(taken[0])
        assert server.loads == [3, 3]


def test_a_server_that_restarts_before_any_update_just_goes_on(open_pool, start_server, caplog):
    server = start_server()
    with open_pool(play, workers=[server.worker()]) as pool, in_mid_answer(server, pool) as taken:
        server.restart()
    assert_right(taken[0])
    assert not server.loads and "not whole" not in caplog.text


def test_an_update_around_the_pool_is_refused_until_the_pool_makes_one(open_pool, start_server):
    server = start_server()
    server.inner.scores_alike = True
    with open_pool(play, workers=[server.worker()]) as pool:
        with in_mid_answer(server, pool) as taken:
            server.run(server.update(9, "not-ours"))
        for outcome in (taken[0], _outcome(pool)):
            assert "not inside weight_update" in str(outcome)
        pool.update_weights(1, 1)
        assert_right(pool.take(1)[0])


def test_no_token_of_an_update_around_the_pool_is_recorded_even_for_a_moment(
    open_pool, start_server, monkeypatch
):
    """A kill at that moment would make it last."""
    monkeypatch.setattr(config, "LABEL_CHECK_SILENCE", 60)
    server, recorded, append = start_server(), [], Capture.append
    server.inner.scores_alike = True

    def spy(capture, call_id, token_ids, logprobs, *others, **keywords):
        recorded.extend(logprobs)
        append(capture, call_id, token_ids, logprobs, *others, **keywords)

    monkeypatch.setattr(Capture, "append", spy)
    with open_pool(play, workers=[server.worker()]) as pool, in_mid_answer(server, pool) as taken:
        until(lambda: len(recorded) >= 10)
        server.run(server.update(9, "not-ours"))
    assert isinstance(taken[0], WeightsError) and set(weights_of(np.array(recorded))) == {0}


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("saves_first", [False, True])
def test_a_restart_on_other_weights_for_the_saved_step_is_refused(open_pool, start_server, step, saves_first):
    server = start_server()
    with open_pool(play, workers=[server.worker()]) as pool:
        if saves_first:
            pool.save(step, {"ours": 5})
        pool.update_weights(step, step)
        if not saves_first:
            pool.save(step, {"ours": 5})
        (first,) = pool.take(1)
    with open_pool(play, workers=[server.worker()]) as pool:
        assert pool.state == {"ours": 5}
        pool.update_weights(step, 7)
        with pytest.raises(WeightsError, match="other log-probs"):
            pool.take(1)
        pool.update_weights(step, step)
        assert pool.take(1)[0].prefixes == first.prefixes


def test_workers_whose_servers_have_different_checkpoints_are_refused(open_pool, start_server):
    servers = [start_server(), start_server(first_weights=7)]
    with open_pool(play, workers=[server.worker() for server in servers]) as pool:
        with pytest.raises(WeightsError, match="other log-probs"):
            pool.take(2)
        assert not any(server.inner.requests for server in servers)
        pool.update_weights(0, 0)
        for group in pool.take(2):
            assert_right(group)


def test_a_load_that_does_not_bring_the_weights_back_is_noticed(open_pool, start_server, monkeypatch):
    server = start_server()
    with open_pool(play, workers=[server.worker()]) as pool:
        pool.update_weights(3, 3)
        with in_mid_answer(server, pool) as taken:
            monkeypatch.setattr(server, "update", lambda _: asyncio.sleep(0))
            server.restart()
        assert "other log-probs" in str(taken[0]) and server.loads == [3, 3]


def test_an_adapter_that_is_replaced_around_an_engine_is_refused(start_server):
    server, capture = start_server(), Capture(open_sink("memory://"))

    async def load(weights):
        url, body = f"{server.inner.root}/load_lora_adapter", {"lora_name": "a", "weights": weights}
        async with aiohttp.request("POST", url, json=body) as response:
            assert response.status == 200

    async def scenario():
        await load(1)
        async with OpenAIEngine(f"{server.inner.root}/v1", "m", capture, lora="a") as engine:
            await engine.generate("first")
            await load(2)
            with pytest.raises(WeightsError, match="not inside weight_update"):
                await engine.generate("second")
            async with engine.weight_update(1):
                pass
            await engine.generate("second")

    for call_id in ("first", "second"):
        capture.begin(call_id, [1], max_new_tokens=4)
    asyncio.run(scenario())
    calls = list(map(capture.prefix, ("first", "second")))
    assert [weights_of(call.logprobs) for call in calls] == [[1] * 4, [2] * 4]
    assert [call.policy_versions.tolist() for call in calls] == [[0] * 4, [1] * 4]
