import asyncio
import json
from unittest.mock import AsyncMock

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm_setup import MODEL, SETTINGS, assert_same, start_llm

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.engines import EngineError
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.engines.vllm import KeyedSampler, VLLMEngine


@pytest.fixture(scope="module")
def run():
    """`AsyncLLM` belongs to one event loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def llm(killed, run):
    async def start():
        return start_llm()

    async def stop():
        llm.shutdown()

    llm = run(start())
    yield llm
    run(stop())


@pytest.fixture
def capture():
    return Capture(open_sink("memory://"))


@pytest.fixture
def story(tokenizer):
    return tokenizer.encode("Once upon a time")


async def generate_all(engine, capture):
    return await asyncio.gather(*map(engine.generate, capture.calls()))


async def until_tokens(capture, call_id, count):
    while len(capture.prefix(call_id).token_ids) < count:
        await asyncio.sleep(0.005)


@pytest.fixture(scope="module")
def resumed(killed, llm, run):
    with killed.reopen("in-process") as checkpointer:
        capture = checkpointer.capture("worker")
        checkpointer.restore([capture])
        engine = VLLMEngine(llm, capture)
        run(generate_all(engine, capture))
        assert engine.tokens_generated == killed.tokens_left
        yield capture


@pytest.mark.parametrize("setting", SETTINGS)
def test_16_of_16_equal_the_uninterrupted_run_after_a_kill(killed, resumed, setting):
    assert killed.check(resumed, setting) == 16


def test_transformers_continues_a_call_of_vllm_with_the_same_tokens_and_raw_logprobs(killed, capture):
    torch.set_num_threads(1)
    engine = TransformersEngine(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), None, capture
    )
    for call_id in ("greedy/tea", "seeded/tea", "penalties/tea"):
        capture.resume(killed.saved[call_id])
        engine.submit(call_id)
    for call_id in engine.run():
        assert_same(capture.prefix(call_id), killed.whole[call_id])


def without_processor(llm, capture):
    """An engine that does not use the processor, which then leaves its requests to vLLM's own sampler."""
    engine = VLLMEngine(llm, capture)
    engine._driver._processor = False
    return engine


@pytest.mark.parametrize("make", [VLLMEngine, without_processor])
def test_samples_of_one_prompt_differ(llm, run, capture, story, make):
    for sample in range(4):
        capture.begin(f"p/{sample}", story, max_new_tokens=8, sampling={"temperature": 1.5})
    run(generate_all(make(llm, capture), capture))
    assert len({capture.prefix(call_id).token_ids.tobytes() for call_id in capture.calls()}) == 4


def test_without_the_processor_only_penalties_start_over(killed, llm, run, capture):
    for call_id in ("greedy/tea", "seeded/tea", "penalties/tea"):
        capture.resume(killed.saved[call_id])
    run(generate_all(without_processor(llm, capture), capture))
    assert_same(capture.prefix("greedy/tea"), killed.whole["greedy/tea"])
    seeded = capture.prefix("seeded/tea")
    assert seeded.token_ids.tobytes().startswith(killed.saved["seeded/tea"].token_ids.tobytes())
    assert seeded.metadata == {}
    assert "penalties" in capture.prefix("penalties/tea").metadata["engine_restarts"][0]["reason"]


def test_without_the_processor_a_repetition_penalty_and_a_stop_string_carry(
    llm, run, capture, tokenizer, story
):
    def generate(call_id, saved=(), **sampling):
        sampling |= {"temperature": 0, "repetition_penalty": 1.5}
        capture.begin(call_id, story, max_new_tokens=12, sampling=sampling)
        capture.append(call_id, saved, [0.0] * len(saved))
        run(without_processor(llm, capture).generate(call_id))
        return capture.prefix(call_id).token_ids.tolist()

    whole = generate("whole")
    assert generate("cut", whole[:5], stop=tokenizer.decode(whole[3:10])) == whole[:10]


def test_an_abort_leaves_the_call_open_and_an_update_stamps_later_tokens(llm, run, capture, story):
    capture.begin("a", story, max_new_tokens=24, sampling={"ignore_eos": True})
    engine = VLLMEngine(llm, capture, policy_version=2)

    async def scenario():
        running = asyncio.create_task(engine.generate("a"))
        await until_tokens(capture, "a", 3)
        await llm.pause_generation(mode="abort")
        assert await running == "abort" and capture.prefix("a").finish_reason is None
        await llm.resume_generation()
        running = asyncio.create_task(engine.generate("a"))
        await until_tokens(capture, "a", len(capture.prefix("a").token_ids) + 2)
        async with engine.weight_update(3):
            assert not llm.output_processor.has_unfinished_requests()
            old = len(capture.prefix("a").token_ids)
        assert await running == "length"
        return old

    old = run(scenario())
    assert old < 24 and capture.prefix("a").policy_versions.tolist() == [2] * old + [3] * (24 - old)
    whole = Capture(open_sink("memory://"))
    whole.begin("a", story, max_new_tokens=24, sampling={"ignore_eos": True})
    run(VLLMEngine(llm, whole).generate("a"))
    assert_same(capture.prefix("a"), whole.prefix("a"))


def test_an_abort_that_comes_together_with_tokens_keeps_their_log_probs(
    llm, run, capture, story, monkeypatch
):
    """vLLM merges the outputs that wait for a slow reader."""
    generate, merged = llm.generate, []

    async def read_slowly(*arguments, **keywords):
        async for result in generate(*arguments, **keywords):
            merged.append(result.outputs[0])
            yield result
            if len(merged) == 1:
                (state,) = llm.output_processor.request_states.values()
                while state.queue.output is None:
                    await asyncio.sleep(0.005)
                await llm.pause_generation(mode="abort")
                await llm.resume_generation()

    for call_id in ("cut", "whole"):
        capture.begin(call_id, story, max_new_tokens=24, sampling={"ignore_eos": True, "temperature": 0})
    run(VLLMEngine(llm, capture).generate("whole"))
    monkeypatch.setattr(llm, "generate", read_slowly)
    assert run(VLLMEngine(llm, capture).generate("cut")) == "abort" and merged[-1].token_ids
    cut, whole = capture.prefix("cut").logprobs, capture.prefix("whole").logprobs
    assert len(cut) > 1 and cut.tolist() == pytest.approx(whole[: len(cut)].tolist(), abs=1e-3)


def test_an_update_drops_offloaded_kv_too(llm, run, capture, monkeypatch):
    monkeypatch.setattr(llm, "reset_prefix_cache", AsyncMock(wraps=llm.reset_prefix_cache))

    async def update():
        async with VLLMEngine(llm, capture).weight_update(1):
            llm.reset_prefix_cache.assert_not_called()

    run(update())
    llm.reset_prefix_cache.assert_awaited_once_with(reset_running_requests=True, reset_connector=True)


def test_a_cut_grammar_starts_over_and_gives_one_json_object(llm, run, capture, tokenizer, story):
    grammar = {"regex": r'\{"ok": (true|false)\}'}  # A JSON schema would allow endless white space.
    capture.begin("a", story, max_new_tokens=40, sampling={"temperature": 0, "structured_outputs": grammar})
    cut = tokenizer.encode('{"ok":')
    capture.append("a", cut, [0.0] * len(cut))
    assert run(VLLMEngine(llm, capture).generate("a")) == "stop"
    prefix = capture.prefix("a")
    assert json.loads(tokenizer.decode(prefix.token_ids.tolist(), skip_special_tokens=True)).keys() == {"ok"}
    assert "grammar" in prefix.metadata["engine_restarts"][0]["reason"]


def test_the_end_token_and_the_context_end_a_call(llm, run, capture, tokenizer, story):
    capture.begin("ended", story)
    capture.append("ended", [30, tokenizer.eos_token_id], [0.0, 0.0])
    capture.begin("full", [30] * 512)
    engine = VLLMEngine(llm, capture)
    assert run(generate_all(engine, capture)) == ["stop", "length"] and engine.tokens_generated == 0
    capture.begin("nearly", [30] * 505, sampling={"ignore_eos": True})
    capture.append("nearly", [30] * 4, [0.0] * 4)
    assert run(engine.generate("nearly")) == "length" and engine.tokens_generated == 3


def test_a_refusal_names_the_call_and_spares_the_engine(llm, run, capture, story):
    capture.begin("bad", story, max_new_tokens=2, sampling={"structured_outputs": {"regex": "("}})
    capture.begin("good", story, max_new_tokens=2)
    engine = VLLMEngine(llm, capture)
    with pytest.raises(EngineError, match="call 'bad': vLLM"):
        run(engine.generate("bad"))
    assert run(engine.generate("good")) == "length"


@pytest.mark.parametrize("told", ["", "[]", "{}", 3, '{"call_id": "a", "sampling": 1}'])
def test_the_processor_refuses_bad_arguments_on_admission(told):
    with pytest.raises(ValueError, match="bad rl_checkpoint argument"):
        KeyedSampler.validate_params(SamplingParams(extra_args={"rl_checkpoint": told}))
