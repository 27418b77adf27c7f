"""A state machine that drives a whole run over a sink, and checks each promise against plain lists.

`job` is the run under test, and `oracle` says what it may answer. `operations` does a cut, a save or a
handover on the one and holds the result against the other. The modules in `rules` are the steps that
Hypothesis draws, and `trouble` is what goes wrong during them.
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
from rl_checkpoint.testing.machine.job import Job

# Importing these modules enters their rules in `RULES`.
from rl_checkpoint.testing.machine.rules import (  # noqa: F401
    CONFIGS,
    RULES,
    catch_up,
    cuts,
    engine,
    forward,
    saves,
    workers,
)
from rl_checkpoint.testing.model import ModelCall


class _Machine(stateful.RuleBasedStateMachine):
    """Gives Hypothesis one job to play the rules on."""

    def __init__(self, job: Job, failures: list[tuple[Exception, list[str]]]) -> None:
        super().__init__()
        self.job, self._failures = job, failures
        self._played: list[str] = []

    def play(self, step: Callable[..., None], arguments: dict[str, Any]) -> None:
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
        self.job.oracle.keep = keep
        self.job.open(config, count)
        assert self.job.run.restore(self.job.captures) is None, "a new store holds a checkpoint"
        for pick, call in enumerate(calls):
            self.job.begin(call, self.job.worker(pick))

    def check_invariants(self, *arguments: Any) -> None:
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
    """Play `runs` random runs of up to `steps` steps, each on `make_sink()`, and raise at a broken promise.

    Without `config`, each run draws its own, and some of those stream. `shrink` cuts a failing run
    down, which can take minutes. Returns how many steps, saves, restarts, recoveries, rewinds,
    interrupts, rewrites, tokens rolled forward, steps caught up and faults of each kind there were.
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
    machine = type("Machine", (_Machine,), RULES)
    failures: list[tuple[Exception, list[str]]] = []
    factory = hypothesis.seed(seed)(lambda: machine(Job(make_sink(), config, tally), failures))
    try:
        stateful.run_state_machine_as_test(factory, settings=settings)  # type: ignore[arg-type]
    except Flaky:
        if not failures:
            raise
        # A promise that broke in a race is broken, though Hypothesis cannot make it break again.
        error, played = failures[-1]
        error.add_note(f"It depends on the timing of threads. The steps were: {', '.join(played)}")
        raise error from None
    return tally
