"""The steps of the state machine, which Hypothesis calls rules. Each module has those of one part of a job.

Threads decide what a job holds after a fault, but Hypothesis must be able to draw the same steps again. So a
rule has no precondition, and draws nothing that depends on the job. It takes a number, `pick`, that chooses
among whatever workers or calls there are, and it does nothing if there are none.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hypothesis import stateful
from hypothesis import strategies as st

from rl_checkpoint.testing import strategies

PICKS = st.integers(0, 63)
CONFIGS = st.builds(replace, strategies.configs(), stream_every=st.sampled_from([None, None, 1.0]))
"""The save settings of a start. A third of the draws turn on background saves."""

RULES: dict[str, Any] = {}
"""Each rule of the modules here, by name, as a method of Hypothesis's machine."""


def rule(**arguments: Any) -> Callable[[Callable[..., None]], None]:
    """Returns a decorator that adds a function to `RULES`.

    The function takes the job first. `arguments` has a strategy for each of its other arguments.
    """

    def register(step: Callable[..., None]) -> None:
        def method(machine: Any, **drawn: Any) -> None:
            machine.play(step, drawn)

        method.__name__ = step.__name__
        as_rule: Callable[[Any], Any] = stateful.rule(**arguments)
        RULES[step.__name__] = as_rule(method)

    return register
