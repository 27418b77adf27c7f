"""`TransformersEngine`, awaited like the other engines."""

import asyncio
import threading

import pytest
import torch
from real_engines import (
    assert_logprobs_are_of_their_versions,
    begin,
    generate_all,
    lengths,
    load_model,
    make_model,
    new_capture,
    until_longer,
    update_in_mid_call,
)

from rl_checkpoint.engines.transformers import TransformersEngine

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return [make_model(tmp_path_factory.mktemp("weights"), seed, experts=False) for seed in (0, 1)]


@pytest.fixture
def model(weights):
    return load_model(weights[0])


def tokens(capture):
    return {call_id: capture.prefix(call_id).token_ids.tolist() for call_id in capture.calls()}


@pytest.fixture
def stepped(model):
    capture = new_capture()
    engine = TransformersEngine(model, None, capture)
    for call_id in begin(capture, {"a": {}}, 4):
        engine.submit(call_id)
    engine.run()
    return tokens(capture)


def test_awaited_calls_share_their_steps_and_leave_the_loop_free(model, capture, stepped):
    threads = []
    model.register_forward_pre_hook(lambda *_: threads.append(threading.current_thread()))
    engine, call_ids = TransformersEngine(model, None, capture), begin(capture, {"a": {}}, 4)
    assert asyncio.run(generate_all(engine, call_ids, keep_open=True, max_tokens=10)) == ["length"] * 4
    assert len(threads) == 10 and threading.current_thread() not in threads
    asyncio.run(generate_all(engine, call_ids, max_tokens=99))  # A trainer may run a new loop each step.
    assert tokens(capture) == stepped and not engine.pending


def test_a_cancelled_call_stays_open_and_gets_no_more_tokens(model, capture, stepped):
    engine, call_ids = TransformersEngine(model, None, capture), begin(capture, {"a": {}}, 4)

    async def scenario():
        first, others = asyncio.ensure_future(engine.generate("a/0")), generate_all(engine, call_ids[1:])
        others = asyncio.ensure_future(others)
        await until_longer(capture, call_ids, 2, first)
        with pytest.raises(ValueError, match="already submitted"):
            await engine.generate("a/0")
        first.cancel()
        await asyncio.wait([first])
        stopped = lengths(capture, ["a/0"])
        await others
        assert first.cancelled() and lengths(capture, ["a/0"]) == stopped < [24]
        await engine.generate("a/0")

    asyncio.run(scenario())
    assert tokens(capture) == stepped


def test_log_probs_and_columns_are_of_the_weights_of_their_version(model, capture, weights):
    rich = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05, "logit_bias": {9: 3}, "top_logprobs": 5}
    settings = {mode: rich | {"logprobs_mode": mode} for mode in (None, "tempered", "processed")}
    call_ids = begin(
        capture, settings | {"masked": settings["processed"] | {"sampling_mask": True}, "plain": {}}, 2
    )
    models = [load_model(folder) for folder in weights]

    async def change():
        before = lengths(capture, call_ids)
        model.load_state_dict(models[1].state_dict())
        await asyncio.sleep(0.05)
        assert lengths(capture, call_ids) == before

    asyncio.run(update_in_mid_call(TransformersEngine(model, None, capture), call_ids, change))
    for call_id in call_ids:
        assert_logprobs_are_of_their_versions(capture.prefix(call_id), models)


def test_after_a_failed_update_calls_wait_for_one_that_succeeds(model, capture):
    engine, call_ids = (
        TransformersEngine(model, None, capture, policy_version=1),
        begin(capture, {"a": {}}, 1),
    )

    async def scenario():
        with pytest.raises(ValueError, match="at least 1"):
            async with engine.weight_update(0):
                pass
        with pytest.raises(KeyError):
            async with engine.weight_update(2):
                raise KeyError
        running = asyncio.ensure_future(engine.generate("a/0"))
        await asyncio.sleep(0.05)
        async with engine.weight_update(3):
            assert lengths(capture, call_ids) == [0]
        await running

    asyncio.run(scenario())
    assert set(capture.prefix("a/0").policy_versions.tolist()) == {3}


def test_a_step_that_raises_fails_the_awaited_calls_and_loses_nothing(model, capture, stepped):
    engine, call_ids = TransformersEngine(model, None, capture), begin(capture, {"a": {}}, 4)

    def fail(*_):
        if engine.tokens_generated >= 12:
            raise torch.OutOfMemoryError

    hook = model.register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        asyncio.run(generate_all(engine, call_ids))
    hook.remove()
    assert lengths(capture, call_ids) == [3] * 4 and not engine.pending
    asyncio.run(generate_all(engine, call_ids))
    assert tokens(capture) == stepped


def test_a_second_cancellation_still_waits_for_the_running_step(model, capture):
    in_step, go_on = threading.Event(), threading.Event()
    model.register_forward_pre_hook(lambda *_: (in_step.set(), go_on.wait(), None)[-1])
    engine, (call_id,) = TransformersEngine(model, None, capture), begin(capture, {"a": {}}, 1)

    async def scenario():
        running = asyncio.create_task(engine.generate(call_id))
        await asyncio.to_thread(in_step.wait)
        for _ in range(2):
            running.cancel()
            await asyncio.sleep(0.01)
        ended_early = running.done()
        go_on.set()
        await asyncio.wait([running])
        return ended_early, running.cancelled(), engine.pending

    assert asyncio.run(scenario()) == (False, True, 0)


def test_a_failed_update_holds_calls_in_a_later_event_loop_too(model, capture):
    engine, (call_id,) = TransformersEngine(model, None, capture), begin(capture, {"a": {}}, 1, limit=2)

    async def fail():
        async with engine.weight_update(1):
            raise OSError("half of the weights came")

    async def scenario():
        running = asyncio.create_task(engine.generate(call_id))
        await asyncio.wait([running], timeout=0.1)
        async with engine.weight_update(1):
            pass
        await running

    with pytest.raises(OSError, match="half"):
        asyncio.run(fail())
    asyncio.run(scenario())
    assert capture.prefix(call_id).policy_versions.tolist() == [1, 1]


def test_a_refused_turn_leaves_no_settings_behind(model, capture):
    engine, (call_id,) = TransformersEngine(model, None, capture), begin(capture, {"a": {}}, 1, limit=4)
    with pytest.raises(ValueError, match="9999"):
        engine.submit(call_id, max_tokens=2, sampling={"logit_bias": {9999: 1}})
    engine.submit(call_id)
    assert engine.run() == {call_id: "length"} and lengths(capture, [call_id]) == [4]
