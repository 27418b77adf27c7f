import asyncio

import pytest
import real_engines
import sglang_setup
from manual import function_in_the_manual
from real_engines import assert_logprobs_are_of_their_versions, begin, generate_all, lengths, new_capture
from sglang_setup import ROUTES
from tiny_llama import save_byte_tokenizer

from rl_checkpoint.engines import EngineError
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.sglang import SGLangEngine
from rl_checkpoint.rollouts import RolloutWorker

PROCESSED = {"logprobs_mode": "processed", "top_k": 20, "top_logprobs": 4, "sampling_mask": True}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folders = [real_engines.make_model(tmp_path_factory.mktemp("moe"), seed, experts=True) for seed in (0, 1)]
    save_byte_tokenizer(folders[0])
    return folders


@pytest.fixture(scope="module")
def models(weights):
    return [real_engines.load_model(folder) for folder in weights]


@pytest.fixture(scope="module")
def killed(tmp_path_factory, weights):
    """The trainer and its server are both killed."""
    with sglang_setup.serve(weights[0]) as root:
        return real_engines.killed_run(sglang_setup.__file__, tmp_path_factory.mktemp("killed"), root)


def generate(engine, call_ids, **options):
    async def scenario():
        async with engine:
            return await generate_all(engine, call_ids, **options)

    return asyncio.run(scenario())


async def admin(root, route, **body):
    await asyncio.to_thread(real_engines.post, f"{root}/{route}", body, sglang_setup.ADMIN_KEY)


def through_openai(root, capture, **options):
    return OpenAIEngine(f"{root}/v1", "tiny", capture, **options)


each_engine = pytest.mark.parametrize("make", [SGLangEngine, through_openai])


class OnAnyServer:
    @pytest.fixture
    def first_weights_afterwards(self, root, weights):
        yield
        asyncio.run(admin(root, "update_weights_from_disk", model_path=weights[0], weight_version="0"))

    @each_engine
    def test_8_of_8_equal_the_uninterrupted_run_routes_included(self, killed, root, models, make):
        with killed.restored() as capture:
            generate(make(root, capture, routes=ROUTES), capture.calls())
            assert killed.count_identical(capture, "seeded") == 8
            for call_id, whole in killed.whole.items():
                assert capture.prefix(call_id).columns["routes"].tolist() == whole.columns["routes"].tolist()
                real_engines.assert_routes_are_the_models(whole, models[0])

    @pytest.mark.usefixtures("first_weights_afterwards")
    @pytest.mark.parametrize("key", [sglang_setup.ADMIN_KEY, ""], ids=["we may abort", "we can only hang up"])
    def test_log_probs_are_of_the_weights_of_their_version(
        self, killed, root, weights, models, key, monkeypatch
    ):
        monkeypatch.setenv("OPENAI_API_KEY", key)

        async def scenario(capture):
            settings = {"t1": {"top_logprobs": 3}, "truncated": PROCESSED | {"temperature": 0.7}}
            call_ids = killed.calls("seeded")[:2] + begin(capture, settings, 2, limit=100)
            async with SGLangEngine(root, capture) as engine:
                await real_engines.update_in_mid_call(
                    engine, call_ids, lambda: admin(root, "update_weights_from_disk", model_path=weights[1])
                )
            return call_ids

        with killed.restored() as capture:
            for call_id in asyncio.run(scenario(capture)):
                assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)

    @pytest.mark.usefixtures("first_weights_afterwards")
    @pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
    def test_tokens_get_the_servers_version_when_a_trainer_updates_it_directly(
        self, root, weights, models, mode
    ):
        capture = new_capture()
        call_ids = begin(capture, {"a": {}}, 4, limit=64)

        async def scenario():
            async with SGLangEngine(root, capture, server_versions=True) as engine:
                running = asyncio.ensure_future(generate_all(engine, call_ids))
                await real_engines.until_longer(capture, call_ids, 2, running)
                await admin(root, "pause_generation", mode=mode)
                update = {"model_path": weights[1], "weight_version": "1", "flush_cache": mode != "in_place"}
                await admin(root, "update_weights_from_disk", **update)
                await admin(root, "continue_generation")
                assert await running == ["abort" if mode == "abort" else "length"] * 4
                assert await generate_all(engine, call_ids) == ["length"] * 4

        asyncio.run(scenario())
        for call_id in call_ids:
            assert set(capture.prefix(call_id).policy_versions.tolist()) == {0, 1}
            if mode != "in_place":  # That mode keeps the KV cache of the old weights on purpose.
                assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)


class TestWithCumulativeStreams(OnAnyServer):
    @pytest.fixture(scope="class")
    @classmethod
    def root(cls, killed, weights):
        with sglang_setup.serve(weights[0]) as root:
            yield root

    def test_a_pool_goes_on_across_an_update_and_a_restart(self, tmp_path, root, weights, models):
        class Worker(RolloutWorker):
            def open_engine(self):
                return SGLangEngine(root, self.capture)

            async def load_weights(self, folder):
                await admin(root, "update_weights_from_disk", model_path=folder)

        real_engines.assert_a_pool_goes_on_across_an_update_and_a_restart(tmp_path, Worker, weights, models)

    @each_engine
    @pytest.mark.parametrize(
        ("sampling", "cause"),
        [
            ({"repetition_penalty": 1.5}, "repetition penalty"),
            ({"presence_penalty": 1.5}, "penalties"),
            ({"structured_outputs": {"choice": ["a.b", "c+d"]}, "ignore_eos": False}, "grammar"),
        ],
    )
    def test_what_it_cannot_continue_starts_over(self, root, weights, make, sampling, cause):
        whole, cut = new_capture(), new_capture()
        for capture in (whole, cut):
            (call_id,) = begin(capture, {"a": sampling | {"logprobs_mode": "tempered"}}, 1, limit=8)
        cut.append(call_id, [5, 6], [0.0, 0.0])
        for capture in (whole, cut):
            generate(make(root, capture), [call_id])
        tokens = cut.prefix(call_id).token_ids.tolist()
        assert tokens == whole.prefix(call_id).token_ids.tolist()
        assert cause in cut.prefix(call_id).metadata["engine_restarts"][0]["reason"]
        assert cause != "grammar" or bytes(tokens) in (b"a.b\x02", b"c+d\x02")

    @pytest.mark.parametrize(
        ("sampling", "options", "cause"),
        [
            ({"temperature": 0.7}, {}, "gives tempered log-probs.*SGLANG_RETURN_ORIGINAL_LOGPROB"),
            ({"top_p": 0.9, "logprobs_mode": "processed"}, {}, "need a top_k"),
            ({"top_k": 1, "temperature": 0.7, "logprobs_mode": "tempered"}, {}, "gives adjusted"),
            ({"top_p": 0.9, "sampling_mask": True}, {}, "sampling_mask needs a top_k"),
            ({"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, {}, "no options"),
            ({}, {"lora": "absent"}, "LoRA"),
        ],
    )
    def test_what_it_cannot_give_is_refused_by_name(self, root, sampling, options, cause):
        capture = new_capture()
        with pytest.raises(EngineError, match=f"call 'a/0'.*{cause}"):
            generate(SGLangEngine(root, capture), begin(capture, {"a": sampling}, 1), **options)
        assert lengths(capture, ["a/0"]) == [0]

    def test_top_k_1_gives_raw_log_probs_beside_calls_that_sample(self, root, models):
        capture = new_capture()
        call_ids = begin(capture, {"a": {"top_k": 1, "temperature": 0.7}, "b": {}}, 1)
        generate(SGLangEngine(root, capture), call_ids)
        assert_logprobs_are_of_their_versions(capture.prefix("a/0"), models)

    def test_openai_engine_refuses_log_probs_of_another_stage(self, root):
        capture = new_capture()
        with pytest.raises(EngineError, match="gives tempered log-probs, which differ from raw"):
            generate(through_openai(root, capture), begin(capture, {"a": {"temperature": 0.7}}, 1, limit=2))

    def test_a_call_ends_at_the_same_length_wherever_it_is_cut_near_the_contexts_end(self, root):
        capture = new_capture()
        for saved in range(0, 22, 3):
            capture.begin(str(saved), [9] * 100, sampling={"ignore_eos": True})
            capture.append(str(saved), [9] * saved, [0.0] * saved)
        assert set(generate(SGLangEngine(root, capture), capture.calls())) == {"length"}
        assert set(lengths(capture, capture.calls())) == {22}

    def test_each_turn_has_its_own_limit_and_sampling_and_gets_its_routes(self, root, models):
        capture = new_capture()
        (call_id,) = begin(capture, {"a": {"logprobs_mode": "tempered"}}, 1)
        options = {
            "keep_open": True,
            "max_tokens": 3,
            "cache_salt": "salt",
            "priority": 1,
            "data_parallel_rank": 0,
        }
        assert generate(SGLangEngine(root, capture, routes=ROUTES), [call_id], **options) == ["length"]
        capture.append_context(call_id, [5, 6])
        forced = {"logit_bias": {77: 100}, "stop_token_ids": [77], "min_tokens": 2}
        assert generate(SGLangEngine(root, capture, routes=ROUTES), [call_id], sampling=forced) == ["stop"]
        prefix = capture.prefix(call_id)
        assert prefix.loss_mask.tolist() == [1, 1, 1, 0, 0, 1, 1, 1] and prefix.token_ids[-1] == 77
        real_engines.assert_routes_are_the_models(prefix, models[0])

    def test_a_wrong_shape_of_routes_is_named(self, root):
        capture = new_capture()
        with pytest.raises(EngineError, match=r"check routes=\(3, 2\)"):
            generate(SGLangEngine(root, capture, routes=(3, 2)), begin(capture, {"a": {}}, 1, limit=2))

    def test_the_example_in_the_manual(self, root):
        capture = new_capture()
        call_ids = begin(capture, {"a": {}}, 2, limit=4)
        asyncio.run(function_in_the_manual("generate_on_sglang")(root, capture))
        assert lengths(capture, call_ids) == [4, 4]


class TestWithIncrementalStreams(OnAnyServer):
    @pytest.fixture(scope="class")
    @classmethod
    def root(cls, killed, weights):
        with sglang_setup.serve(weights[0], {"incremental-streaming-output": True}) as root:
            yield root


def test_a_server_that_leaves_the_temperature_out_gives_raw_log_probs(weights, models):
    capture = new_capture()
    settings = {"raw": {"temperature": 0.7, "top_logprobs": 3}, "truncated": PROCESSED | {"temperature": 0.7}}
    call_ids = begin(capture, settings, 2)
    with sglang_setup.serve(weights[0], SGLANG_RETURN_ORIGINAL_LOGPROB="1") as root:
        generate(SGLangEngine(root, capture), call_ids)
    for call_id in call_ids:
        assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)
