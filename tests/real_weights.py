"""One real server that is updated around us, restarted, and replaced, under a gateway and a pool at once.

Each token's log-prob is checked against a forward pass of the weights that its version names. A server takes
long to start, so the tests of `OnARealServer` follow one story, in order.
"""

import json
import os
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import real_engines
from real_engines import assert_logprobs_are_of_their_versions, status, until_generated
from waiting import until

from rl_checkpoint import Checkpointer, config
from rl_checkpoint.engines import WeightsError
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.rollouts import RolloutPool, RolloutWorker
from rl_checkpoint.site import Preemption

PROMPT = [10, 20, 30]


async def play(episode, tokens):
    await episode.generate(PROMPT, max_tokens=tokens)


class OnARealServer:
    """A subclass says how to `serve` a folder, `update` and `pause` a server, and `ask` for an answer."""

    tokens, context = 100, real_engines.CONTEXT
    """An answer must be long enough for a fault to come in its middle."""

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        folders = [
            real_engines.make_model(tmp_path_factory.mktemp("model"), n, experts=False, context=cls.context)
            for n in range(3)
        ]
        port, stores, running = real_engines.free_port(), tmp_path_factory.mktemp("stores"), ExitStack()
        root, loads, engines = f"http://127.0.0.1:{port}", [], []

        def restart(folder):
            running.close()
            running.enter_context(cls.serve(folder, port))

        class Worker(RolloutWorker):
            def open_engine(self):
                engines.append(OpenAIEngine(f"{root}/v1", "tiny", self.capture, retries=20))
                return engines[-1]

            def load_weights(self, step):
                loads.append(step)
                cls.update(root, folders[step], f"step-{step}")

        @contextmanager
        def pool(name):
            options = {"sampling": {"ignore_eos": True}, "preemption": Preemption()}
            with (
                Checkpointer(stores / name) as run,
                RolloutPool(run, [Worker], play, [cls.tokens] * 20, **options) as opened,
            ):
                yield opened

        with running, ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
            patch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(longest=15))
            restart(folders[0])
            # These two stores have tokens of the first checkpoint, and have seen no update.
            with real_engines.gateway(stores / "replayed", [root]) as gateway, pool("first") as first:
                cls.ask(gateway, PROMPT, 4)
                first.take(1)
            yield SimpleNamespace(
                gateway=stack.enter_context(real_engines.gateway(stores / "gateway", [root])),
                pool=stack.enter_context(pool("pool")),
                threads=stack.enter_context(ThreadPoolExecutor()),
                models=list(map(real_engines.load_model, folders)),
                root=root,
                folders=folders,
                stores=stores,
                loads=loads,
                engines=engines,
                restart=restart,
                open_pool=pool,
            )

    def check(self, answer, models):
        """`models` has the weights of each version. Returns the versions."""
        ids, logprobs, note = answer
        versions = [span["version"] for span in note["versions"] for _ in range(span["start"], span["end"])]
        call = SimpleNamespace(prompt_ids=np.array(PROMPT), token_ids=np.array(ids), sampling={})
        by_version = {
            version: real_engines.expected_logprobs(models[version], call) for version in set(versions)
        }
        expected = [by_version[version][at, ids[at]] for at, version in enumerate(versions)]
        np.testing.assert_allclose(logprobs, expected, atol=2e-3)
        return versions

    def in_mid_answer(self, job):
        """Starts an answer through the gateway and one through the pool, and waits until both have tokens."""
        # The first request may wait for a fingerprint, which would outlast the pool's answer.
        self.ask(job.gateway, PROMPT, 4)
        before = job.engines[-1].tokens_generated
        taking = job.threads.submit(job.pool.take, 1)
        until(lambda: job.engines[-1].tokens_generated > before or taking.done(), lambda: time.sleep(0.002))
        asking = job.threads.submit(self.ask, job.gateway, PROMPT, self.tokens)
        until_generated(job.gateway, 2)
        assert not taking.done(), "the pool's answer has ended before the fault"
        return asking, taking

    def test_an_update_with_a_new_label_that_goes_straight_to_the_server(self, job):
        asking, taking = self.in_mid_answer(job)
        with self.pause(job.root):
            time.sleep(10 * config.LABEL_CHECK_EVERY)  # As a real update would, it takes a moment.
            self.update(job.root, job.folders[1], "not-ours")
        assert set(self.check(asking.result(), job.models)) == {0, 1}
        with pytest.raises(WeightsError, match="not inside weight_update"):
            taking.result()
        job.pool.update_weights(1, 1)
        (call,) = job.pool.take(1)[0].prefixes
        assert set(call.policy_versions.tolist()) == {0, 1}
        assert_logprobs_are_of_their_versions(call, job.models)

    def test_a_server_that_restarts_on_its_first_weights(self, job):
        asking, taking = self.in_mid_answer(job)
        job.pool._workers.check_weights, check = lambda: None, job.pool._workers.check_weights
        job.restart(job.folders[0])
        with pytest.raises(urllib.error.HTTPError) as refusal:
            asking.result(timeout=30)
        assert refusal.value.code == 503 and "has restarted" in json.load(refusal.value)["error"]["message"]
        job.pool._workers.check_weights = check  # The pool's reload would have mended it for the gateway too.
        (call,) = taking.result()[0].prefixes
        assert job.loads == [1, 1] and set(call.policy_versions.tolist()) == {1}
        assert_logprobs_are_of_their_versions(call, job.models)
        until(lambda: status(job.gateway)["upstreams"][0]["state"] == "serving", lambda: time.sleep(0.1))
        version = status(job.gateway)["version"]
        self.check(self.ask(job.gateway, PROMPT, 20), {version: job.models[1]})

    def test_another_checkpoint_under_the_same_name_and_path(self, job):
        cause = "other log-probs"
        first, other = (f"{folder}/model.safetensors" for folder in (job.folders[0], job.folders[2]))
        os.replace(other, first)
        job.restart(job.folders[0])
        with real_engines.gateway(job.stores / "replayed", [job.root], "--replay") as gateway:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                self.ask(gateway, PROMPT, 4)
            assert refusal.value.code == 503 and cause in json.load(refusal.value)["error"]["message"]
        with job.open_pool("first") as pool, pytest.raises(WeightsError, match=cause):
            pool.take(1)
