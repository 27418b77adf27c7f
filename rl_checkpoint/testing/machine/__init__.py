"""A Hypothesis state machine that plays random training jobs on a sink, and checks the library's guarantees.

    job.py: the real `Checkpointer` and captures under test.
    oracle.py: which results the guarantees allow.
    operations.py: a cut, a save, a restore or a recovery on the job, checked against the oracle.
    injection.py: the faults of the sink and the Ctrl-Cs that strike during an operation.
    rules/: the steps that Hypothesis draws, which are made of those operations.

An assertion's message starts with the name of the guarantee that has failed:

    exact: a prefix is, bit for bit, a state that its call has had.
    whole: a result has just the calls that it should have.
    durable: what was acknowledged as saved comes back.
    incremental: a cut writes only what is new.
    progress: a sink that works at all gets everything in the end, and no operation hangs.
    no going back: a later checkpoint never has less of a call than an earlier one.
    loud: damage and bad arguments are reported, and never give wrong tokens.
    bounded: garbage collection deletes what nothing needs, and nothing else.
    all or nothing: an operation that fails or is interrupted changes all its calls or none.
    one writer: a restarted job stops the old job from committing.
    no false start: a used store is never taken for an empty one.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from rl_checkpoint import SaveConfig, Sink
from rl_checkpoint.testing import strategies
from rl_checkpoint.testing.machine.job import JobUnderTest

# Importing these modules enters their rules in `RULES`.
from rl_checkpoint.testing.machine.rules import (  # noqa: F401
    CONFIGS,
    RULES,
    catch_up,
    cuts,
    engine,
    roll_forward,
    saves,
    workers,
)
from rl_checkpoint.testing.model import ModelCall


class _JobStateMachine(stateful.RuleBasedStateMachine):
    """One run: it gives Hypothesis a job to play the rules on. `run_state_machine` adds the rules."""

    def __init__(self, job: JobUnderTest, failures: list[tuple[Exception, list[str]]]) -> None:
        super().__init__()
        self.job = job
        self._failures = failures
        self._played: list[str] = []
        """The names of the rules that this run has played."""

    def play(self, step: Callable[..., None], arguments: dict[str, Any]) -> None:
        """Plays one rule. A failure is also kept in `failures`, in case Hypothesis cannot reproduce it."""
        self._played.append(step.__name__)
        try:
            step(self.job, **arguments)
            for worker in self.job.workers:
                assert set(worker.capture.calls()) == worker.calls.keys(), (
                    "whole: a capture holds other calls"
                )
        except Exception as error:
            self._failures.append((error, self._played))
            raise

    @stateful.initialize(
        config=CONFIGS,
        keep=st.integers(1, 3),
        count=st.integers(1, 3),
        calls=st.lists(strategies.calls(), min_size=1, max_size=5),
    )
    def start(self, config: SaveConfig, keep: int, count: int, calls: list[ModelCall]) -> None:
        """Starts the job on a new store, with `count` workers that share the first calls."""
        self.job.oracle.keep = keep
        self.job.open(config, count)
        assert self.job.run.restore(self.job.captures) is None, "a new store holds a checkpoint"
        for pick, call in enumerate(calls):
            self.job.begin(call, self.job.pick_worker(pick))

    def check_invariants(self, *arguments: Any) -> None:
        """Hypothesis calls this after each step. `play` has done the checks, so this only counts."""
        self.job.tally["steps"] += 1

    def teardown(self) -> None:
        self.job.close()


def run_state_machine(
    make_sink: Callable[[], Sink],
    *,
    config: SaveConfig | None = None,
    runs: int = 20,
    steps: int = 40,
    seed: int = 0,
    shrink: bool = True,
) -> Counter[str]:
    """Plays random training jobs on a sink, with faults, kills and restarts, and checks every result.

    Args:
        make_sink: Makes the sink of one run. The run deletes its own batches when it ends.
        config: The save settings. By default each run draws its own, some of them with background saves.
        runs: How many jobs to play.
        steps: The most steps that one job takes.
        seed: Fixes the steps that are drawn. It does not fix which thread wins a race.
        shrink: Whether to reduce a failing run to a short one, which can take minutes.

    Returns:
        How often each kind of event happened: "steps", "saves", "saves_while_silent", "restarts",
            "recoveries", "replacements", "skews", "rewinds", "streams", "rewrites", "interrupts", "damages",
            "tokens_rolled_forward", "steps_caught_up", and each fault under its name in `FaultySink.fired`.

    Raises:
        AssertionError: A guarantee has failed. The message starts with its name. An unexpected error of the
            sink or the library is raised as it is.
    """
    tally: Counter[str] = Counter()
    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink] if shrink else [hypothesis.Phase.generate]
    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    machine = type("Machine", (_JobStateMachine,), RULES)
    failures: list[tuple[Exception, list[str]]] = []
    factory = hypothesis.seed(seed)(lambda: machine(JobUnderTest(make_sink(), config, tally), failures))
    try:
        stateful.run_state_machine_as_test(factory, settings=settings)  # type: ignore[arg-type]
    except Flaky:
        if not failures:
            raise
        # A guarantee that failed in a race has failed, even if Hypothesis cannot reproduce the race.
        error, played = failures[-1]
        error.add_note(f"It depends on the timing of threads. The steps were: {', '.join(played)}")
        raise error from None
    return tally
