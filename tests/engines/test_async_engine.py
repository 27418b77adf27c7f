import asyncio
import math
import threading
from unittest import mock

import numpy as np
import pytest
import xxhash

from rl_checkpoint import Capture, config, restore
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import Delta, Driver
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.errors import CheckpointError, EngineError, TransientError

GRAMMAR = {"structured_outputs": {"regex": "a+"}}


class Scripted(StreamingEngine, Driver):
    """Each request plays the next script. A script's None waits for ever, and its errors are raised."""

    facts, processor, keyed, stage = ModelFacts(), False, False, "raw"

    def __init__(self, capture, *scripts, **options):
        super().__init__(capture, **options)
        self.scripts, self.prompts, self.open = list(scripts), [], 0
        self.submissions = []
        self.waiting = asyncio.Event()

    async def driver(self):
        return self

    async def has_processor(self):
        return self.processor

    async def keys_noise(self):
        return self.keyed

    async def logprobs_stages(self, sampling):
        return [self.stage]

    async def stream(self, submission):
        self.prompts.append(submission.request.ids.tolist())
        self.submissions.append(submission)
        self.open += 1
        try:
            for step in self.scripts.pop(0):
                if step is None:
                    self.waiting.set()
                    await asyncio.Event().wait()
                elif isinstance(step, Exception):
                    raise step
                yield step
        finally:
            self.open -= 1


def delta(*ids, **rest):
    return Delta(ids, [-1.0] * len(ids), **rest)


def two_turns(capture, sampling=None):
    routes = {"routes": np.arange(5)}
    capture.begin("a", [0], max_new_tokens=6, sampling=sampling, metadata={"group": 1}, columns=routes)
    capture.append("a", [1, 2], [-0.5, -0.25], policy_version=1, columns={"mine": np.ones(9)})
    capture.append_context("a", [3], metadata={"turn": 2})
    capture.append("a", [4, 5], [-1.0, -1.0], policy_version=2)


def one_turn(capture, sampling=None, saved=(1, 2), limit=4, **columns):
    capture.begin("a", [0], max_new_tokens=limit, sampling=sampling, columns=columns)
    capture.append("a", saved, [-1.0] * len(saved))


def generate(engine, **options):
    return asyncio.run(engine.generate("a", **options))


@pytest.mark.parametrize(
    ("sampling", "abilities", "restarts"),
    [
        ({}, {}, False),
        ({"repetition_penalty": 1.2}, {}, False),
        ({"repetition_penalty": 1.2}, {"penalises_prompt": False}, True),
        ({"presence_penalty": 1}, {}, True),
        ({"frequency_penalty": 1}, {"keyed": True}, True),
        ({"frequency_penalty": 1}, {"processor": True}, False),
        (GRAMMAR, {"processor": True}, True),
    ],
)
@pytest.mark.parametrize("in_mid_turn", [True, False])
def test_which_turns_start_over(capture, sampling, abilities, restarts, in_mid_turn):
    one_turn(capture, sampling)
    if not in_mid_turn:
        capture.append_context("a", [3])
    engine = Scripted(capture, [delta(finish_reason="abort")])
    vars(engine).update(abilities)
    generate(engine)
    assert (engine.prompts == [[0]]) == (restarts and in_mid_turn)
    assert ("engine_restarts" in capture.prefix("a").metadata) == (restarts and in_mid_turn)


@pytest.mark.parametrize(("keyed", "seeds"), [(True, 1), (False, 3)])
def test_a_call_keeps_one_seed_only_where_the_noise_is_keyed_by_position(capture, keyed, seeds):
    one_turn(capture, saved=())
    engine = Scripted(capture, [delta(1)], [delta(2)], [delta(3, 4)])
    engine.keyed = keyed
    generate(engine)
    assert len({submission.seed for submission in engine.submissions}) == seeds
    # Release 0.1.0 sent this seed with a call's first request, so its saved calls go on under it too.
    assert engine.submissions[0].seed == xxhash.xxh3_64_intdigest(bytes(8) + b"a", 0) >> 1


@pytest.mark.parametrize(
    ("stage", "sampling", "taken"),
    [
        ("processed", {}, True),
        ("processed", {"temperature": 0, "top_k": 5}, True),
        ("processed", {"temperature": 0.7}, False),
        ("processed", {"temperature": 0.7, "logprobs_mode": "tempered"}, True),
        ("processed", {"top_p": 0.9, "logprobs_mode": "tempered"}, False),
        ("tempered", {"top_p": 0.9}, True),
        ("tempered", {"logit_bias": {1: 2}}, False),
        ("tempered", {"min_p": 0.1, "logprobs_mode": "processed"}, False),
        ("adjusted", {"temperature": 0.7}, True),
        ("raw", {"temperature": 0.7, "logprobs_mode": "processed"}, False),
        ("raw", {"min_tokens": 2, "logprobs_mode": "processed"}, False),
    ],
)
def test_log_probs_of_another_stage_are_taken_only_if_they_are_the_same(capture, stage, sampling, taken):
    one_turn(capture, sampling)
    engine = Scripted(capture, [delta(3, 4)])
    engine.stage = stage
    if taken:
        assert generate(engine) == "length" and capture.prefix("a").metadata == {}
    else:
        with pytest.raises(EngineError, match=f"call 'a': the engine gives {stage} log-probs.*logprobs_mode"):
            generate(engine)
        assert not engine.prompts and len(capture.prefix("a").token_ids) == 2


def test_a_restart_drops_the_turns_rows_of_top_log_probs_and_masks(capture):
    def rich(*ids, **rest):
        top = [{token: -3.0, 50: -1.0, 51: -math.inf} for token in ids]
        return delta(*ids, top_logprobs=top, masks=[[50, *range(token)] for token in ids], **rest)

    one_turn(capture, GRAMMAR | {"top_k": 9, "top_logprobs": 3, "sampling_mask": True}, saved=(), limit=3)
    scripts = [rich(1, finish_reason="stop")], [rich(4, finish_reason="abort")], [rich(2, 3, 9)]
    engine = Scripted(capture, *scripts)
    generate(engine, keep_open=True)
    capture.append_context("a", [7])
    assert [generate(engine), generate(engine)] == ["abort", "length"]
    columns = {name: rows.tolist() for name, rows in capture.prefix("a").columns.items()}
    assert columns == {
        "top_token_ids": [[50, token, -1] for token in (1, 2, 3)],
        "top_logprobs": [[-1.0, -3.0, -math.inf]] * 3,
        "sampling_mask_sizes": [2, 3, 4],
        "sampling_mask_ids": [0, 50, 0, 1, 50, 0, 1, 2, 50],
    }


@pytest.mark.parametrize("asked", [{"top_logprobs": 2}, {"sampling_mask": True, "top_k": 3}])
def test_tokens_without_the_columns_asked_for_are_refused_by_name(capture, asked):
    one_turn(capture, asked, saved=())
    with pytest.raises(EngineError, match=f"which {next(iter(asked))} asks for"):
        generate(Scripted(capture, [delta(1)]))
    assert not len(capture.prefix("a").token_ids)


def test_a_turns_limit_and_sampling_outlive_a_restart_and_end_with_the_turn(sink, capture):
    one_turn(capture, {"top_k": 5}, saved=(), limit=9)
    first = Scripted(capture, [delta(1, finish_reason="abort")])
    generate(first, keep_open=True, max_tokens=3, sampling={"temperature": 0.5})
    again = Capture(sink)
    again.resume(restore(sink, capture.cut()).prefixes["a"])
    engine = Scripted(again, [delta(2, 3, 4)], [delta(*range(10, 20))])
    with pytest.raises(ValueError, match=r"call 'a'.*other sampling settings"):
        generate(engine, sampling={"temperature": 0.6})
    assert generate(engine, keep_open=True) == "length"
    again.append_context("a", [7])
    generate(engine)
    assert again.prefix("a").token_ids.tolist() == [1, 2, 3, 7, *range(10, 16)]
    used = [(one.request.sampling.temperature, one.request.sampling.top_k) for one in engine.submissions]
    assert used == [(0.5, 5), (1.0, 5)]
    turn = {"start": 0, "max_tokens": 3, "sampling": {"temperature": 0.5}}
    assert again.prefix("a").metadata == {"engine_turns": [turn]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"sampling": {"temprature": 1}}, "temprature"),
        ({"sampling": {"top_logprobs": 2}}, "whole call"),
        ({"sampling": "hot"}, "must be a dict"),
        ({"priority": "high"}, "priority"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"data_parallel_rank": -1}, "data_parallel_rank"),
    ],
)
def test_bad_arguments_of_a_turn_change_nothing(capture, options, cause):
    one_turn(capture, saved=())
    with pytest.raises(CheckpointError, match=cause):
        generate(Scripted(capture), **options)
    assert capture.prefix("a").metadata == {}


def test_an_update_moves_calls_to_its_adapter_and_none_falls_back_to_the_base_model(capture):
    one_turn(capture, saved=())
    engine = Scripted(capture, [delta(1), None], [delta(2, finish_reason="abort")], lora="v0")

    async def scenario():
        running = asyncio.create_task(engine.generate("a"))
        await engine.waiting.wait()
        async with engine.weight_update(1, lora="v1"):
            pass
        await running

    asyncio.run(scenario())
    assert [submission.options.lora for submission in engine.submissions] == ["v0", "v1"]
    with pytest.raises(EngineError, match="adapter 'v1', so it needs lora="):
        generate(Scripted(capture, policy_version=1))


def test_routes_of_another_integer_type_are_taken_if_they_fit(capture):
    one_turn(capture, routes=np.array([[1], [2]], np.uint8))
    too_large, fitting = (np.array([[0], [0], [3], [value]], np.int32) for value in (256, 255))
    engine = Scripted(capture, [delta(3, 4, routes=too_large)], [delta(3, 4, routes=fitting)])
    with pytest.raises(EngineError, match=r"call 'a': its routes are uint8.*int32"):
        generate(engine)
    generate(engine)
    routes = capture.prefix("a").columns["routes"]
    assert (routes.dtype, routes.tolist()) == (np.uint8, [[1], [2], [3], [255]])


@pytest.mark.parametrize("routes", [np.arange(3), None])
def test_too_few_routes_are_named_and_can_be_fetched_later(capture, routes):
    one_turn(capture, routes=np.arange(2))
    engine = Scripted(capture, [delta(3, 4, routes=routes)])
    with pytest.raises(EngineError, match=r"call 'a'.*too few expert routes.*needs 4"):
        generate(engine)
    engine.gives_routes = True
    engine.fetch_routes = mock.AsyncMock(return_value=Delta(routes=np.arange(4)))
    assert generate(engine) == "length"
    assert capture.prefix("a").columns["routes"].tolist() == [0, 1, 2, 3]


def test_a_restart_drops_only_the_current_turn_and_says_so(sink, capture, caplog):
    two_turns(capture, GRAMMAR)
    before = capture.cut()
    engine = Scripted(capture, [delta(7, 8, 9, 10, routes=100 + np.arange(7))], policy_version=3)
    assert asyncio.run(engine.generate("a")) == "length" and engine.prompts == [[0, 1, 2, 3]]
    prefix = restore(sink, capture.cut()).prefixes["a"]
    assert prefix == capture.prefix("a") and prefix.token_ids.tolist() == [1, 2, 3, 7, 8, 9, 10]
    assert prefix.logprobs.tolist()[:3] == [-0.5, -0.25, 0] and prefix.loss_mask.sum() == 6
    assert prefix.policy_versions.tolist() == [1, 1, 1, 3, 3, 3, 3]
    assert prefix.columns["routes"].tolist() == [0, 1, 2, 103, 104, 105, 106]
    assert len(prefix.columns["mine"]) == 9
    (restart,) = prefix.metadata.pop("engine_restarts")
    assert restart["tokens"] == 2 and "grammar" in restart["reason"] and restart["reason"] in caplog.text
    assert prefix.metadata == {"group": 1, "turn": 2}
    assert restore(sink, before).prefixes["a"].token_ids.tolist() == [1, 2, 3, 4, 5]


def test_a_restart_of_a_call_without_routes_names_no_column(capture):
    capture.begin("a", [0], max_new_tokens=2, sampling=GRAMMAR)
    capture.append("a", [1], [-0.5])
    with mock.patch.object(Capture, "rewind", autospec=True, side_effect=Capture.rewind) as rewind:
        asyncio.run(Scripted(capture, [delta(7, 8)]).generate("a"))
    assert not rewind.call_args.kwargs["rows"] and capture.prefix("a").token_ids.tolist() == [7, 8]


def test_a_rewind_during_a_cut_is_in_the_next_one(sink):
    blocked, free = threading.Event(), threading.Event()

    class Gated:
        get, delete, keys = sink.get, sink.delete, sink.keys

        def put(self, batch):
            blocked.set()
            free.wait()
            sink.put(batch)

    capture, receipts = Capture(Gated()), []
    two_turns(capture)
    cutting = threading.Thread(target=lambda: receipts.append(capture.cut()))
    cutting.start()
    blocked.wait()
    capture.rewind("a", 3)
    capture.append_step(["a"], [7], [-1.0])
    free.set()
    cutting.join()
    receipts.append(capture.cut())
    assert [restore(sink, r).prefixes["a"].token_ids.tolist() for r in receipts] == [
        [1, 2, 3, 4, 5],
        [1, 2, 3, 7],
    ]


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [(6, {}, "cannot keep 6"), (-1, {}, "at least 0"), (0, {"metadata": {"x": object()}}, "metadata")],
)
def test_a_refused_rewind_changes_nothing(capture, tokens, options, cause):
    two_turns(capture)
    before = capture.prefix("a")
    with pytest.raises(ValueError, match=f"call 'a'.*{cause}"):
        capture.rewind("a", tokens, **options)
    assert capture.prefix("a") == before
    capture.finish("a", "stop")
    with pytest.raises(ValueError, match="cannot be rewound"):
        capture.rewind("a", 0)


def test_restarts_that_get_no_further_end(capture, monkeypatch):
    monkeypatch.setattr(config, "ENGINE_BACKOFF", config.ENGINE_BACKOFF._replace(first=0))
    capture.begin("a", [0], sampling=GRAMMAR)
    engine = Scripted(capture, *[[delta(1, 2), TransientError("gone")]] * 9, retries=2)
    with pytest.raises(EngineError, match="gone"):
        asyncio.run(engine.generate("a"))
    assert engine.prompts == [[0]] * 4 and len(capture.prefix("a").metadata["engine_restarts"]) == 3


def test_routes_for_the_whole_sequence_add_each_row_once(capture):
    two_turns(capture)
    script = [delta(6, routes=100 + np.arange(6)), delta(7, 8, routes=200 + np.arange(8))]
    asyncio.run(Scripted(capture, script, policy_version=2).generate("a"))
    assert capture.prefix("a").columns["routes"].tolist() == [0, 1, 2, 3, 4, 105, 206]


def test_a_weight_update_ends_the_requests_and_stamps_later_tokens(capture):
    capture.begin("a", [0], max_new_tokens=4)
    engine = Scripted(capture, [delta(1, 2), None], [delta(3, 4)], policy_version=4)

    async def scenario():
        running = asyncio.create_task(engine.generate("a"))
        await engine.waiting.wait()
        with pytest.raises(KeyError):
            async with engine.weight_update(5):
                raise KeyError
        await asyncio.sleep(0.01)
        async with engine.weight_update(6):
            await asyncio.sleep(0.01)
            assert engine.open == 0 and len(engine.prompts) == 1
        with pytest.raises(ValueError, match="5 is below 6"):
            async with engine.weight_update(5):
                pass
        return await running

    assert asyncio.run(scenario()) == "length" and engine.prompts == [[0], [0, 1, 2]]
    assert capture.prefix("a").policy_versions.tolist() == [4, 4, 6, 6]


def test_cancelling_ends_the_request_and_leaves_the_call_open(capture):
    capture.begin("a", [0], max_new_tokens=3)
    engine = Scripted(capture, [delta(1, 2), None], [delta(3)])

    async def scenario():
        running = asyncio.create_task(engine.generate("a"))
        await engine.waiting.wait()
        with pytest.raises(ValueError, match="already being generated"):
            await engine.generate("a")
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert engine.open == 0 and capture.prefix("a").finish_reason is None
        return await engine.generate("a")

    assert asyncio.run(scenario()) == "length" and capture.prefix("a").token_ids.tolist() == [1, 2, 3]


def test_tokens_of_a_newer_policy_are_refused(capture):
    two_turns(capture)
    with pytest.raises(ValueError, match="version 2, but the engine is at 1"):
        asyncio.run(Scripted(capture, policy_version=1).generate("a"))


def test_a_turn_starts_over_only_once_the_engine_has_taken_the_request(capture):
    one_turn(capture, GRAMMAR)
    before = capture.prefix("a")
    with pytest.raises(EngineError, match="no such model"):
        generate(Scripted(capture, [EngineError("no such model")]))
    assert capture.prefix("a") == before


def test_a_refused_turn_leaves_no_settings_behind(capture):
    one_turn(capture, saved=())
    engine = Scripted(capture, [EngineError("too hot")], [delta(1, 2, 3, 4)])
    with pytest.raises(EngineError, match="too hot"):
        generate(engine, max_tokens=2, sampling={"temperature": 9})
    assert generate(engine) == "length" and len(capture.prefix("a").token_ids) == 4
    assert engine.submissions[1].request.sampling.temperature == 1


@pytest.mark.parametrize("context", [[], [9]])
def test_the_end_of_a_turn_is_forgotten_after_a_rewind(capture, context):
    one_turn(capture, saved=(), limit=8)
    engine = Scripted(capture, [delta(1, 2, finish_reason="stop")], *[[delta(3, finish_reason="abort")]] * 2)
    generate(engine, keep_open=True)
    capture.rewind("a", 1)
    capture.append_context("a", context)
    assert [generate(engine), generate(engine)] == ["abort", "abort"]


def test_a_call_whose_rows_are_out_of_step_with_its_tokens_is_refused(capture):
    one_turn(capture, {"top_logprobs": 2})
    with pytest.raises(CheckpointError, match="'top_token_ids' has 0 rows for 2 generated tokens"):
        generate(Scripted(capture))


def test_the_routes_of_an_adapters_call_never_come_from_the_base_model(capture):
    one_turn(capture)
    capture.append("a", [], [], finish_reason="stop", metadata={"engine_lora": "v1"})
    engine = Scripted(capture)
    engine.gives_routes = True
    with pytest.raises(EngineError, match="adapter 'v1', so it needs lora="):
        generate(engine)


def test_a_stored_call_goes_on_at_the_stage_that_only_its_metadata_names(capture):
    one_turn(capture, {"temperature": 0.7})
    capture.update("a", metadata={"engine_logprobs": [[0, "tempered"]]})
    engine = Scripted(capture, [delta(3, 4)])
    with pytest.raises(EngineError, match="gives raw log-probs, which differ from tempered"):
        generate(engine)
    engine.stage = "tempered"
    assert generate(engine) == "length"
