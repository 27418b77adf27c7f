import asyncio
import threading
from unittest import mock

import numpy as np
import pytest

from rl_checkpoint import Capture, config, restore
from rl_checkpoint.engines.async_engine import Delta, StreamingEngine, TransientError
from rl_checkpoint.engines.plan import plan
from rl_checkpoint.engines.resume import ModelFacts, Request
from rl_checkpoint.errors import EngineError

GRAMMAR = {"structured_outputs": {"regex": "a+"}}


class Scripted(StreamingEngine):
    """Each request plays the next script. A script's None waits for ever, and its errors are raised."""

    def __init__(self, capture, *scripts, **options):
        super().__init__(capture, **options)
        self.scripts, self.prompts, self.open = list(scripts), [], 0
        self.waiting = asyncio.Event()

    async def model_facts(self):
        return ModelFacts()

    async def stream(self, request):
        self.prompts.append(request.ids.tolist())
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


@pytest.mark.parametrize(
    ("sampling", "plain", "with_processor"),
    [
        ({"temperature": 0, "repetition_penalty": 1.2}, "continue", "continue"),
        ({}, "reseed", "continue"),
        ({"presence_penalty": 1}, "restart", "continue"),
        ({"frequency_penalty": 1}, "restart", "continue"),
        (GRAMMAR, "restart", "restart"),
    ],
)
def test_the_plan(capture, sampling, plain, with_processor):
    def actions():
        request = Request(capture.prefix("a"), ModelFacts())
        return [plan(request, processor=processor).action for processor in (False, True)]

    two_turns(capture, sampling)
    assert actions() == [plain, with_processor]
    capture.append_context("a", [6])
    assert actions() == ["continue", "continue"]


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
    assert rewind.call_args.kwargs["rows"] is None and capture.prefix("a").token_ids.tolist() == [7, 8]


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
