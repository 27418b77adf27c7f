"""vLLM's synchronous `LLM`, as a colocated trainer holds it."""

import asyncio
import json

import pytest
import real_engines
import torch
import v2_setup
from real_engines import assert_logprobs_are_of_their_versions, begin, lengths, new_capture
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from rl_checkpoint.engines import EngineError
from rl_checkpoint.engines.transformers import fingerprint_of
from rl_checkpoint.engines.vllm import VLLMEngine
from rl_checkpoint.format.fingerprint import Fingerprint

PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.8, "logprobs_mode": "processed"}


def start(model, **settings):
    llm = LLM(**v2_setup.arguments(model, **settings))
    yield llm
    llm.llm_engine.engine_core.shutdown()


class TestWithProcessedLogProbsAndTheProcessor:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        yield from start(model, logprobs_mode="processed_logprobs", logits_processors=v2_setup.PROCESSOR)

    def test_penalties_carry_across_a_cut(self, llm, models):
        whole, cut = new_capture(), new_capture()
        for capture in (whole, cut):
            call_ids = begin(capture, {"a": PENALTIES | {"temperature": 0.7, "top_k": 30}}, 8)
        assert VLLMEngine(llm, whole).run(call_ids) == dict.fromkeys(call_ids, "length")
        for number, call_id in enumerate(call_ids):
            prefix, kept = whole.prefix(call_id), slice(2 * number + 1)
            cut.append(call_id, prefix.token_ids[kept], prefix.logprobs[kept])
        VLLMEngine(llm, cut).run(call_ids)
        for call_id in call_ids:
            prefix = cut.prefix(call_id)
            assert (
                prefix.token_ids.tolist() == whole.prefix(call_id).token_ids.tolist() and not prefix.metadata
            )
            assert_logprobs_are_of_their_versions(prefix, models)

    def test_a_timeout_leaves_calls_open_and_they_go_on_under_new_weights(self, llm, weights, models):
        capture = new_capture()
        settings = {"t1": {}, "t07": {"temperature": 0.7, "logprobs_mode": "tempered"}}
        call_ids = begin(capture, settings, 2)
        engine = VLLMEngine(llm, capture)
        while min(lengths(capture, call_ids)) < 3:
            assert engine.run(call_ids, timeout=0.02) == {}
            assert not llm.llm_engine.has_unfinished_requests()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": weights[1]})
        engine.weights_updated(1)
        assert engine.run(call_ids) == dict.fromkeys(call_ids, "length")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": weights[0]})
        engine.weights_updated(2)
        for call_id in call_ids:
            assert set(capture.prefix(call_id).policy_versions.tolist()) == {0, 1}
            assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)

    def test_its_fingerprint_agrees_with_the_models_and_tells_other_weights(self, llm, weights, models):
        engine = VLLMEngine(llm, new_capture())
        first = asyncio.run(engine.take_fingerprint())
        llm.collective_rpc("reload_weights", kwargs={"weights_path": weights[1]})
        engine.weights_updated(1)
        second = asyncio.run(engine.take_fingerprint(first))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": weights[0]})
        engine.weights_updated(2)
        found = [Fingerprint.from_stored(one) for one in (first, second, fingerprint_of(models[0], first))]
        assert found[0].differs(found[1]) and not found[0].differs(found[2])

    def test_it_shares_the_llm_with_its_owner_and_names_what_it_cannot_do(self, llm):
        capture = new_capture()
        call_ids = begin(capture, {"a": {}, "raw": {"temperature": 0.7}}, 1, limit=3)
        engine = VLLMEngine(llm, capture)
        with pytest.raises(EngineError, match="call 'raw/0': the engine gives processed log-probs"):
            engine.run(call_ids[1:])
        with pytest.raises(EngineError, match="data_parallel_rank needs AsyncLLM"):
            engine.run(call_ids[:1], data_parallel_rank=0)
        llm.llm_engine.add_request("theirs", {"prompt_token_ids": [5]}, SamplingParams(max_tokens=2))
        with pytest.raises(EngineError, match="requests of someone else"):
            engine.run(call_ids[:1])
        llm.llm_engine.abort_request(["theirs"])
        assert engine.run(call_ids[:1], priority=1, cache_salt="salt") == {"a/0": "length"}
        (theirs,) = llm.generate({"prompt_token_ids": [5]}, SamplingParams(max_tokens=2, ignore_eos=True))
        assert len(theirs.outputs[0].token_ids) == 2


def make_adapter(folder, base, seed):
    """Saves a random LoRA adapter as PEFT would. Returns the base model with the adapter merged in."""
    model, tensors = real_engines.load_model(base), {}
    generator = torch.Generator().manual_seed(seed)
    for name, layer in model.named_modules():
        if name.endswith("o_proj"):
            down = (torch.randn(8, layer.in_features, generator=generator) / 4).bfloat16()
            up = (torch.randn(layer.out_features, 8, generator=generator) / 4).bfloat16()
            layer.weight += up.float() @ down.float()
            tensors |= {f"base_model.model.{name}.lora_{x}.weight": w for x, w in (("A", down), ("B", up))}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


class TestWithLoRA:
    @pytest.fixture(scope="class")
    @classmethod
    def base(cls, tmp_path_factory):
        return real_engines.make_model(tmp_path_factory.mktemp("dense"), 0, experts=False)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, base):
        yield from start(base, enable_lora=True, max_lora_rank=8, dtype="bfloat16")

    def test_each_token_comes_from_the_adapter_of_its_version(self, llm, base, tmp_path):
        merged = [make_adapter(tmp_path / str(version), base, version) for version in (0, 1)]
        adapters = [
            LoRARequest(f"v{version}", version + 1, str(tmp_path / str(version))) for version in (0, 1)
        ]
        capture = new_capture()
        (call_id,) = begin(capture, {"a": {}}, 1, limit=12)
        engine = VLLMEngine(llm, capture, lora=adapters[0])
        engine.run([call_id], keep_open=True, max_tokens=6)
        with pytest.raises(EngineError, match="adapter 'v0', so it needs lora="):
            VLLMEngine(llm, capture).run([call_id], max_tokens=12)
        engine.weights_updated(1, lora=adapters[1])
        engine.run([call_id], max_tokens=12)
        prefix = capture.prefix(call_id)
        assert prefix.policy_versions.tolist() == [0] * 6 + [1] * 6
        # bfloat16 rounds coarsely, but far less than an adapter changes the model.
        assert_logprobs_are_of_their_versions(prefix, merged, tolerance=0.3)
        for wrong in ([real_engines.load_model(base)] * 2, merged[::-1]):
            with pytest.raises(AssertionError):
                assert_logprobs_are_of_their_versions(prefix, wrong, tolerance=1.0)
