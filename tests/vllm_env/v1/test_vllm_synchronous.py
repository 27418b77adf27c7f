"""The synchronous `LLM` on the V1 runner, with processed log-probs, as colocated trainers start it."""

import pytest
import real_engines
from real_engines import assert_logprobs_are_of_their_versions, begin, lengths, new_capture
from vllm import LLM
from vllm_setup import ENGINE

from rl_checkpoint.engines.vllm import VLLMEngine

PROCESSED = {"logprobs_mode": "processed", "top_k": 20, "top_logprobs": 4}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return [real_engines.make_model(tmp_path_factory.mktemp("dense"), seed, experts=False) for seed in (0, 1)]


@pytest.fixture(scope="module")
def llm(weights):
    tiny = {"model": weights[0], "max_model_len": real_engines.CONTEXT, "skip_tokenizer_init": True}
    llm = LLM(**ENGINE | tiny, logprobs_mode="processed_logprobs")
    yield llm
    llm.llm_engine.engine_core.shutdown()


def test_log_probs_are_of_the_weights_of_their_version(llm, weights):
    capture = new_capture()
    biased = PROCESSED | {"temperature": 0.7, "min_p": 0.05, "logit_bias": {9: 3.0}}
    call_ids = begin(capture, {"t1": PROCESSED, "t07": biased}, 2)
    engine = VLLMEngine(llm, capture)
    engine.run(call_ids, keep_open=True, max_tokens=5, priority=0, cache_salt="salt")
    llm.collective_rpc("reload_weights", kwargs={"weights_path": weights[1]})
    engine.weights_updated(1)
    engine.run(call_ids, max_tokens=12)
    assert lengths(capture, call_ids) == [12] * 4
    models = [real_engines.load_model(folder) for folder in weights]
    for call_id in call_ids:
        assert capture.prefix(call_id).policy_versions.tolist() == [0] * 5 + [1] * 7
        assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)
