"""Calls of a killed trainer go on in a new vLLM: in this process, and on a server."""

import asyncio
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import real_engines
import v2_setup
from real_engines import assert_logprobs_are_of_their_versions, begin, generate_all, new_capture

from rl_checkpoint.engines import EngineError
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.engines.vllm import VLLMEngine


@contextmanager
def in_process(model, settings):
    with v2_setup.async_llm(model, **settings) as (llm, run):

        async def load(folder):
            await llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

        yield SimpleNamespace(open=lambda capture: nullcontext(VLLMEngine(llm, capture)), run=run, load=load)


@contextmanager
def served(model, settings):
    routes = "enable_return_routed_experts" in settings
    with v2_setup.serve(model, enable_scale_out=True, **settings) as root:

        async def load(folder):
            body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            await asyncio.to_thread(real_engines.post, f"{root}/collective_rpc", body)

        yield SimpleNamespace(
            open=lambda capture: OpenAIEngine(f"{root}/v1", "tiny", capture, routes=routes),
            run=asyncio.run,
            load=load,
        )


class OnEachEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def killed(cls, kill):
        return kill(cls.name)

    @pytest.fixture(scope="class", params=[in_process, served])
    @classmethod
    def vllm(cls, request, killed, model):
        with request.param(model, v2_setup.ENGINES[cls.name]) as vllm:
            yield vllm

    @pytest.fixture(scope="class")
    @classmethod
    def resumed(cls, killed, vllm):
        with killed.restored() as capture:
            cls.generate(vllm, capture, capture.calls())
            yield capture

    @staticmethod
    def generate(vllm, capture, call_ids, **options):
        async def scenario():
            async with vllm.open(capture) as engine:
                return await generate_all(engine, call_ids, **options)

        return vllm.run(scenario())

    @staticmethod
    def update_in_mid_call(vllm, capture, call_ids, weights):
        async def scenario():
            async with vllm.open(capture) as engine:
                # Restored calls wait for this probe of a server, and new ones would end meanwhile.
                assert await (await engine.driver()).keys_noise()
                try:
                    await real_engines.update_in_mid_call(engine, call_ids, lambda: vllm.load(weights[1]))
                finally:
                    async with engine.weight_update(2):  # The other tests need the first weights.
                        await vllm.load(weights[0])

        vllm.run(scenario())


class TestWithNoProcessor(OnEachEngine):
    name = "plain"

    def test_16_of_16_equal_the_uninterrupted_run(self, killed, resumed):
        assert killed.count_identical(resumed, "seeded") == 16

    def test_the_routes_are_those_of_the_uninterrupted_run_and_of_the_model(self, killed, resumed, models):
        for call_id, whole in killed.whole.items():
            assert resumed.prefix(call_id).columns["routes"].tolist() == whole.columns["routes"].tolist()
            real_engines.assert_routes_are_the_models(whole, models[0])

    def test_raw_log_probs_are_of_the_weights_of_their_version(self, killed, vllm, weights, models):
        with killed.restored() as capture:
            settings = {"t1": {"top_logprobs": 3}, "t07": {"temperature": 0.7}}
            call_ids = begin(capture, settings, 1) + killed.calls("seeded")[:2]
            # Its prompt fills a block of the prefix cache, which the update must drop.
            capture.begin("long", list(range(10, 110)), max_new_tokens=16, sampling={"ignore_eos": True})
            self.update_in_mid_call(vllm, capture, [*call_ids, "long"], weights)
            for call_id in [*call_ids, "long"]:
                assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)

    def test_each_turn_has_its_own_limit_and_sampling_and_gets_its_routes(self, vllm, models):
        capture = new_capture()
        (call_id,) = begin(capture, {"a": {}}, 1)
        options = {"priority": 0, "cache_salt": "salt", "data_parallel_rank": 0}
        assert self.generate(vllm, capture, [call_id], keep_open=True, max_tokens=3, **options) == ["length"]
        capture.append_context(call_id, [5, 6])
        forced = {"logit_bias": {77: 100}, "stop_token_ids": [77], "min_tokens": 2}
        assert self.generate(vllm, capture, [call_id], sampling=forced) == ["stop"]
        prefix = capture.prefix(call_id)
        assert prefix.loss_mask.tolist() == [1, 1, 1, 0, 0, 1, 1, 1] and prefix.token_ids[-1] == 77
        real_engines.assert_routes_are_the_models(prefix, models[0])

    def test_penalties_start_over_and_so_end_as_the_uninterrupted_run(self, vllm):
        whole, cut = new_capture(), new_capture()
        for capture in (whole, cut):
            (call_id,) = begin(capture, {"a": v2_setup.PENALTIES}, 1, limit=6)
        cut.append(call_id, [5, 6], [0.0, 0.0])
        for capture in (whole, cut):
            self.generate(vllm, capture, [call_id])
        assert cut.prefix(call_id).token_ids.tolist() == whole.prefix(call_id).token_ids.tolist()
        assert "penalties" in cut.prefix(call_id).metadata["engine_restarts"][0]["reason"]

    @pytest.mark.parametrize(
        ("sampling", "options", "cause"),
        [
            ({"temperature": 0.7, "logprobs_mode": "processed"}, {}, "gives raw log-probs"),
            ({"top_k": 5, "sampling_mask": True}, {}, "sampling_mask"),
            ({"top_logprobs": 21}, {}, "21"),
            ({"min_tokens": 2, "stop_token_ids": list(range(200))}, {}, "stop_token_ids"),
            ({}, {"data_parallel_rank": 3}, "data_parallel_rank"),
        ],
    )
    def test_what_it_cannot_give_is_refused_by_name(self, vllm, sampling, options, cause):
        capture = new_capture()
        call_ids = begin(capture, {"bad": sampling, "good": {}}, 1, limit=3)
        with pytest.raises(EngineError, match=f"call 'bad/0'.*{cause}"):
            self.generate(vllm, capture, call_ids[:1], **options)
        assert self.generate(vllm, capture, call_ids[1:]) == ["length"]
        assert real_engines.lengths(capture, call_ids) == [0, 3]


class TestWithTheProcessor(OnEachEngine):
    name = "processor"

    @pytest.mark.parametrize("setting", ["seeded", "penalties"])
    def test_16_of_16_equal_the_uninterrupted_run_routes_included(self, killed, resumed, setting):
        assert killed.count_identical(resumed, setting) == 16
        for call_id in killed.calls(setting):
            routes = resumed.prefix(call_id).columns["routes"]
            assert routes.tolist() == killed.whole[call_id].columns["routes"].tolist()

    def test_transformers_draws_the_same_tokens(self, killed, models):
        with killed.restored() as capture:
            engine = TransformersEngine(models[0], None, capture)
            asyncio.run(generate_all(engine, capture.calls()))
            assert [killed.count_identical(capture, name) for name in ("seeded", "penalties")] == [16, 16]


class TestWithProcessedLogProbs(OnEachEngine):
    name = "masks"

    def test_they_and_the_masks_are_of_the_weights_of_their_version(self, killed, vllm, weights, models):
        with killed.restored() as capture:
            self.update_in_mid_call(vllm, capture, capture.calls(), weights)
            for call_id in capture.calls():
                assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)

    def test_calls_equal_the_uninterrupted_run(self, killed, resumed):
        assert [killed.count_identical(resumed, name) for name in ("t1", "t07")] == [2, 2]

    def test_a_call_that_asks_for_raw_ones_is_refused(self, vllm):
        capture = new_capture()
        with pytest.raises(EngineError, match="gives processed log-probs"):
            self.generate(vllm, capture, begin(capture, {"a": {"top_k": 5, "logprobs_mode": "raw"}}, 1))
