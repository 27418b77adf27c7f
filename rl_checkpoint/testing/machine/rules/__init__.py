"""The steps of the state machine, by who takes them: the engine, a capture, the trainer or a worker.

Threads decide what a run holds after a fault, but Hypothesis must draw the same steps each time. So a
rule has no precondition, and draws nothing that depends on the run. It takes a number that picks among
whatever is there, and does nothing if nothing is.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hypothesis import stateful
from hypothesis import strategies as st

from rl_checkpoint.testing import strategies

PICKS = st.integers(0, 63)
CONFIGS = st.builds(replace, strategies.configs(), stream_every=st.sampled_from([None, None, 1.0]))

RULES: dict[str, Any] = {}
"""Each rule of the modules here, by name, as a method of Hypothesis's machine."""


def rule(**arguments: Any) -> Callable[[Callable[..., None]], None]:
    """Makes a rule of a function of the job, given a strategy for each of its other arguments."""

    def register(step: Callable[..., None]) -> None:
        def method(machine: Any, **drawn: Any) -> None:
            machine.play(step, drawn)

        method.__name__ = step.__name__
        as_rule: Callable[[Any], Any] = stateful.rule(**arguments)
        RULES[step.__name__] = as_rule(method)

    return register
