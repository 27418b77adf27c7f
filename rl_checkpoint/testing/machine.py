"""A state machine that drives a whole run over a sink, and checks each promise against plain lists."""

import importlib.util
from collections import Counter
from collections.abc import Callable

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import (
    rule,
    run_state_machine_as_test,
)

from rl_checkpoint import (
    UNCHANGED,
    Checkpointer,
    FencedError,
    Prefix,
    SaveConfig,
    SaveError,
    Sink,
)
from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.capture_machine import (
    PICKS,
    SCHEDULES,
    TIMEOUT,
    CaptureMachine,
    Committed,
    Live,
    one_of,
)
from rl_checkpoint.testing.faults import Fault
from rl_checkpoint.testing.model import ModelCall

_HAS_TORCH = importlib.util.find_spec("torch") is not None


class _Machine(CaptureMachine):
    """Adds the rules for saves, restarts and recoveries."""

    @rule(
        advance=st.booleans(),
        schedule=SCHEDULES,
        inventory=st.booleans(),
        state=st.sampled_from(["none", "new", "same"]),
    )
    def save(self, advance: bool, schedule: list[Fault | None], inventory: bool, state: str) -> None:
        self.step += advance
        last = list(self.kept.values())[-1].state if self.kept else {}
        expected = (
            {}
            if state == "none" or not _HAS_TORCH
            else last
            if state == "same"
            else {"cursor": self.tally["steps"]}
        )
        self._note(self.live)
        fired = self._inject(schedule)
        try:
            saved = self.run.save(
                self.step,
                self.captures,
                state=dict.fromkeys(expected, UNCHANGED) if state == "same" else expected,
                calls=list(self.live) if inventory else None,
                timeout=TIMEOUT,
            )
        except SaveError:
            saved = None
        for capture in self.captures:
            self._check(capture.cut(0), self._calls_of(capture))
        durable = {
            call_id: None if live.durable is None else live.cuts[live.durable]
            for call_id, live in self.live.items()
        }
        absent = {call_id for call_id, call in durable.items() if call is None}
        assert (saved is None) == (bool(absent) and not inventory), (
            "a save must fail just when it would lose a call"
        )
        if saved:
            assert saved.problems.keys() == absent and (fired() or not (absent or saved.behind))
            self._committed(Committed(durable, expected))
            self.tally["saves"] += 1

    def _committed(self, checkpoint: Committed) -> None:
        self.kept.pop(self.step, None)
        self.kept = dict([*self.kept.items(), (self.step, checkpoint)][-self.keep :])

    @rule()
    def read_every_kept_step(self) -> None:
        with Checkpointer(self.store, sink=self.sink, read_only=True, clock=self.clock) as reader:
            assert reader.steps() == list(self.kept), "bounded: other steps are kept"
            for step, committed in self.kept.items():
                found = reader.restore(step=step)
                assert found and found.state == committed.state
                present = {call_id: call for call_id, call in committed.calls.items() if call}
                assert found.problems.keys() == committed.calls.keys() - present.keys(), (
                    "bounded: swept too much"
                )
                assert found.prefixes.keys() == present.keys()
                assert all(call.matches(found.prefixes[call_id]) for call_id, call in present.items()), (
                    "exact"
                )

    @rule()
    def save_leaves_no_garbage(self) -> None:
        self._settle()
        self.save(True, [], False, "none")
        self.sink.gets.clear()
        self.read_every_kept_step()
        if self.sink.durable:  # Else the reader went to the store's copies.
            assert self._stored() == set(self.sink.gets), "bounded: a batch that nobody needs is left"

    @rule(
        config=strategies.configs(),
        count=st.integers(1, 4),
        back=st.none() | PICKS,
        version=st.none() | st.integers(0, 4),
        staleness=st.none() | st.integers(0, 2),
    )
    def crash(
        self, config: SaveConfig, count: int, back: int | None, version: int | None, staleness: int | None
    ) -> None:
        """The job restarts on another number of captures. The old one's puts may still land."""
        old_run, old_captures = self.run, self.captures
        self.sink.inject()
        if not self.sink.durable:
            self._settle()
            self.sink.delete(self._stored())
        self._open(config, count)
        step = None if back is None or not self.kept else list(self.kept)[back % len(self.kept)]
        staleness = None if version is None else staleness
        last = self.run.restore(self.captures, step, policy_version=version, max_staleness=staleness)
        self.live = {}
        try:
            old_run.save(self.step + 1, old_captures)
        except FencedError:
            self.tally["restarts"] += 1
        else:
            raise AssertionError("the old writer was not fenced")
        assert (last is None) == (not self.kept)
        if last is None:
            return
        self.step = list(self.kept)[-1] if step is None else step
        committed = self.kept[self.step]
        self._committed(committed)
        assert (last.step, last.state) == (self.step, committed.state)
        assert last.assignment.keys() == {call_id for call_id, call in committed.calls.items() if call}
        for call_id, call in committed.calls.items():
            stale = bool(call and _is_stale(call, version, staleness))
            assert (call_id in last.problems) == (call is None or stale)
            if call:
                self._resumed(
                    last.assignment[call_id],
                    last.prefixes[call_id],
                    [call.at_its_prompt() if stale else call],
                    durable=not stale,
                )

    def _resumed(self, name: str, prefix: Prefix, candidates: list[ModelCall], *, durable: bool) -> None:
        owner, call = (
            next(capture for capture in self.captures if capture.name == name),
            one_of(prefix, candidates),
        )
        assert owner.prefix(call.call_id) == prefix
        self.used_ids.add(call.call_id)
        self.live[call.call_id] = Live(owner, call, [call], 0 if durable else None)

    @rule(pick=PICKS)
    def lose_a_worker(self, pick: int) -> None:
        dead = self._capture(pick)
        self.captures = [capture for capture in self.captures if capture is not dead] or [self._new_capture()]
        calls = {call_id: self.live.pop(call_id) for call_id in self._calls_of(dead)}
        # With an id that was used before, a recovery may meet the earlier call.
        wanted = [call_id for call_id in calls if call_id not in self.reused_ids]
        moved = self.run.recover(dead.name, self.captures, calls=wanted)
        for call_id in wanted:
            live = calls[call_id]
            assert (call_id in moved.problems) != (call_id in moved.prefixes)
            if call_id in moved.prefixes:
                self._resumed(
                    moved.assignment[call_id],
                    moved.prefixes[call_id],
                    live.cuts[live.durable or 0 :],
                    durable=True,
                )
            else:
                assert live.durable is None, "durable: an acknowledged call was not recovered"
        self.tally["recoveries"] += 1


def _is_stale(call: ModelCall, version: int | None, staleness: int | None) -> bool:
    if version is None:
        return False
    generated = [one for one, mask in zip(call.policy_versions, call.loss_mask, strict=True) if mask]
    too_old = staleness is not None and any(version - one > staleness for one in generated)
    return too_old or any(one > version for one in call.policy_versions)


def run_state_machine(
    make_sink: Callable[[], Sink],
    *,
    config: SaveConfig | None = None,
    runs: int = 20,
    steps: int = 40,
    seed: int = 0,
    shrink: bool = True,
) -> Counter[str]:
    """Play `runs` random runs of up to `steps` steps, each on `make_sink()`, and raise at a broken promise.

    Without `config`, each run draws its own; it must not stream. `shrink` cuts a failing run down,
    which can take minutes. Returns how many steps, saves, restarts, recoveries, rewrites and
    faults of each kind there were.
    """
    tally: Counter[str] = Counter()
    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    factory = hypothesis.seed(seed)(lambda: _Machine(make_sink, config, tally))
    run_state_machine_as_test(factory, settings=settings)  # type: ignore[arg-type]
    return tally
