"""The state machine's first half: a run's captures beside their model, and the rules for engines and cuts."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
)

from rl_checkpoint import (
    Capture,
    Checkpointer,
    Prefix,
    Receipt,
    SaveConfig,
    Sink,
    restore,
)
from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.clock import ManualClock
from rl_checkpoint.testing.faults import Fault, FaultySink
from rl_checkpoint.testing.model import ModelCall, Turn

TIMEOUT = 100.0
PICKS = st.integers(0, 63)
# A put that lies is no fault that a cut can see. `damage` covers those.
SEEN_FAULTS: list[Fault] = ["raise_before", "raise_after", "hang", "land_late"]
SCHEDULES = strategies.fault_schedules(SEEN_FAULTS)


@dataclass
class Live:
    owner: Capture
    now: ModelCall
    cuts: list[ModelCall]
    """The call as of each cut since it began, or was last resumed."""
    durable: int | None = None
    """Which of `cuts` is acknowledged."""


@dataclass
class Committed:
    calls: dict[str, ModelCall | None]
    state: dict[str, Any]


def one_of(prefix: Prefix, candidates: list[ModelCall]) -> ModelCall:
    found = next((call for call in reversed(candidates) if call.matches(prefix)), None)
    assert found, f"exact: {prefix} is none of the {len(candidates)} states that it may be"
    return found


class CaptureMachine(RuleBasedStateMachine):
    def __init__(self, make_sink: Callable[[], Sink], config: SaveConfig | None, tally: Counter[str]) -> None:
        super().__init__()
        self.clock, self.tally, self.fixed_config = ManualClock(), tally, config
        self.sink = FaultySink(make_sink(), clock=self.clock)
        self.strangers = set(self.sink.keys())
        self.store = tempfile.mkdtemp(prefix="rl-checkpoint-machine-")
        self.live: dict[str, Live] = {}
        self.kept: dict[int, Committed] = {}
        self.captures: list[Capture] = []
        self.opened: list[Capture] = []
        self.step = 0

    @initialize(
        config=strategies.configs(),
        keep=st.integers(1, 3),
        count=st.integers(1, 3),
        calls=st.lists(strategies.calls(), max_size=5),
    )
    def start(self, config: SaveConfig, keep: int, count: int, calls: list[ModelCall]) -> None:
        self.keep = keep
        self._open(config, count)
        assert self.run.restore(self.captures) is None
        for pick, call in enumerate(calls):
            self.begin(call, pick)

    def _open(self, config: SaveConfig, count: int) -> None:
        config = self.fixed_config or config
        self.run = Checkpointer(self.store, keep=self.keep, sink=self.sink, config=config, clock=self.clock)
        self.captures = [self._new_capture() for _ in range(count)]
        self.used_ids: set[str] = set()
        self.reused_ids: set[str] = set()

    def _new_capture(self) -> Capture:
        self.opened.append(self.run.capture(f"worker-{len(self.opened)}"))
        return self.opened[-1]

    def teardown(self) -> None:
        self._settle()
        self.tally.update(self.sink.fired)
        self.tally["rewrites"] += sum(int(capture.metrics()["calls_rewritten"]) for capture in self.opened)
        self.sink.delete(self._stored())
        shutil.rmtree(self.store)

    def check_invariants(self, *arguments: Any) -> None:
        self.tally["steps"] += 1
        for capture in self.captures:
            assert set(capture.calls()) == set(self._calls_of(capture)), "whole: a capture holds other calls"

    def _stored(self) -> set[str]:
        return set(self.sink.keys()) - self.strangers

    def _settle(self) -> None:
        """Let every abandoned put land or fail."""
        self.sink.inject()
        self.sink.release()
        while any(capture.metrics()["puts_running"] for capture in self.opened):
            self.sink.release()
            time.sleep(0.001)

    def _calls_of(self, capture: Capture) -> dict[str, Live]:
        return {call_id: live for call_id, live in self.live.items() if live.owner is capture}

    def _pick(self, pick: int) -> Live:
        return list(self.live.values())[pick % len(self.live)]

    def _capture(self, pick: int) -> Capture:
        return self.captures[pick % len(self.captures)]

    # The engine.

    @rule(call=strategies.calls(), pick=PICKS)
    def begin(self, call: ModelCall, pick: int) -> None:
        if call.call_id not in self.live:
            (self.reused_ids if call.call_id in self.used_ids else self.used_ids).add(call.call_id)
            self.live[call.call_id] = Live(self._capture(pick), call.begin(self._capture(pick)), [])

    @precondition(lambda self: self.live)
    @rule(pick=PICKS, turn=strategies.turns())
    def append(self, pick: int, turn: Turn) -> None:
        live = self._pick(pick)
        if not turn.token_ids or live.now.takes(0 if turn.logprobs is None else len(turn.token_ids)):
            live.now = live.now.append(live.owner, turn)
        else:
            try:
                live.now.append(live.owner, turn)
            except ValueError:
                assert live.now.matches(live.owner.prefix(live.now.call_id)), "a refusal changed the call"
            else:
                raise AssertionError("tokens past the end were taken")

    @rule(
        pick=PICKS,
        token=strategies.token_ids(),
        logprob=strategies.logprobs(),
        times=st.sampled_from([1, 3, 70]),
    )
    def append_step(self, pick: int, token: int, logprob: float, times: int) -> None:
        capture = self._capture(pick)
        calls = [live for live in self._calls_of(capture).values() if live.now.takes(times)]
        tokens = [[(token + 7 * row + step) % 2**32 for step in range(times)] for row in range(len(calls))]
        for step in range(times):
            ids = [live.now.call_id for live in calls]
            capture.append_step(ids, [row[step] for row in tokens], [logprob] * len(calls))
        for live, row in zip(calls, tokens, strict=True):
            live.now = live.now.after(Turn(row, [logprob] * times))

    @precondition(lambda self: self.live)
    @rule(pick=PICKS)
    def finish(self, pick: int) -> None:
        live = self._pick(pick)
        live.now = live.now.finish(live.owner, "stop")

    @precondition(lambda self: self.live)
    @rule(pick=PICKS)
    def release(self, pick: int) -> None:
        live = self.live.pop(self._pick(pick).now.call_id)
        live.owner.release(live.now.call_id)

    # Cuts.

    def _note(self, calls: Mapping[str, Live]) -> None:
        for live in calls.values():
            if not live.cuts or live.cuts[-1] is not live.now:
                live.cuts.append(live.now)

    def _check(self, receipt: Receipt, calls: Mapping[str, Live]) -> None:
        """Hold each ack against the model, and against what the sink gives back."""
        assert receipt.acks.keys() == calls.keys(), "whole: the receipt answers other calls"
        self.sink.gets.clear()
        restored = restore(self.sink, Receipt.from_bytes(receipt.to_bytes()), clock=self.clock)
        assert len(self.sink.gets) == len(set(self.sink.gets)), "a batch was read twice"
        for call_id, live in calls.items():
            ack = receipt.acks[call_id]
            assert (ack.status == "saved") == (ack.reason is None)
            if ack.status == "saved":
                live.durable = len(live.cuts) - 1
            if live.durable is None:
                assert (ack.status, ack.tokens) == ("failed", 0)
                assert call_id in restored.problems and call_id not in restored.prefixes
            else:
                durable = live.cuts[live.durable]
                assert ack.status != "failed" and ack.tokens == len(durable.token_ids), (
                    "monotonic: an ack fell"
                )
                assert call_id not in restored.problems, restored.problems[call_id]
                one_of(restored.prefixes[call_id], [durable])

    @rule(
        pick=PICKS,
        schedule=SCHEDULES,
        timeout=st.sampled_from([TIMEOUT, TIMEOUT, 0.0]),
        some=st.booleans(),
    )
    def cut(self, pick: int, schedule: list[Fault | None], timeout: float, some: bool) -> None:
        capture = self._capture(pick)
        calls = dict(list(self._calls_of(capture).items())[:: 2 if some else 1])
        self._note(calls)
        fired = self._inject(schedule)
        receipt = capture.cut(timeout, calls=list(calls) if some else None)
        self._check(receipt, calls)
        if timeout and not fired():
            assert receipt.complete, "monotonic: a clean cut left something unsaved"

    @precondition(lambda self: self.live)
    @rule(pick=PICKS, fault=st.sampled_from(SEEN_FAULTS), then=SCHEDULES)
    def cut_into_a_fault(self, pick: int, fault: Fault, then: list[Fault | None]) -> None:
        """Most cuts have nothing to put, and meet no fault. This one has."""
        live = self._pick(pick)
        owner = self.captures.index(live.owner)
        live.now = live.now.append(live.owner, Turn([], [], routes=[[pick, 0]]))
        self.append_step(owner, pick, -0.5, 1)
        self.cut(owner, [fault, *then], TIMEOUT, False)

    def _inject(self, schedule: list[Fault | None]) -> Callable[[], bool]:
        if len(self.sink.fired) % 8 == 7:
            self._settle()  # Stay under the cap on abandoned puts.
        before = len(self.sink.fired)
        self.sink.inject(*schedule)
        return lambda: len(self.sink.fired) > before

    @rule(pick=PICKS)
    def cut_twice(self, pick: int) -> None:
        self._settle()
        self.cut(pick, [], TIMEOUT, False)
        self.sink.puts.clear()
        self.cut(pick, [], TIMEOUT, False)
        assert not self.sink.puts, "incremental: a cut with nothing new wrote something"

    @rule(pick=PICKS, schedule=SCHEDULES)
    def grow_long_chains(self, pick: int, schedule: list[Fault | None]) -> None:
        capture = self._capture(pick)
        for _ in range(9):
            self.append_step(pick, 5, -1.0, 1)
            self._note(self._calls_of(capture))
            self._inject([None, *schedule])
            receipt = capture.cut(TIMEOUT)
            for call_id, live in self._calls_of(capture).items():
                if receipt.acks[call_id].status == "saved":
                    live.durable = len(live.cuts) - 1
        self._check(receipt, self._calls_of(capture))

    @rule()
    def let_puts_land(self) -> None:
        self._settle()

    @precondition(lambda self: self.live)
    @rule(pick=PICKS, which=PICKS, lose=st.booleans())
    def damage(self, pick: int, which: int, lose: bool) -> None:
        capture = self._pick(pick).owner
        calls = self._calls_of(capture)
        self._note(calls)
        receipt = capture.cut(0)
        self._check(receipt, calls)
        if not self.sink.gets:
            return
        key = sorted(self.sink.gets)[which % len(self.sink.gets)]
        in_batch = {record.call_id for record in self.sink.get(key).records}
        whole = restore(self.sink, receipt, clock=self.clock)
        spoilt = self.sink.lost if lose else self.sink.damaged
        spoilt.add(key)
        restored = restore(self.sink, receipt, clock=self.clock)
        spoilt.clear()
        hit = restored.problems.keys() - whole.problems.keys()
        assert hit and hit <= in_batch, "loud: the damage was not named, or cost other calls"
        for call_id, prefix in whole.prefixes.items():
            if call_id not in hit:
                assert restored.prefixes[call_id] == prefix
            elif call_id in restored.prefixes:
                shorter = restored.prefixes[call_id].token_ids.tolist()
                assert shorter == prefix.token_ids.tolist()[: len(shorter)], "loud: wrong tokens"
        self.tally["damages"] += 1
