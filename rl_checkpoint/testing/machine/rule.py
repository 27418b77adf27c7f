"""What a rule is, and the arguments that many of them draw.

Threads decide what a run holds after a fault, but Hypothesis must draw the same steps each time. So a
rule has no precondition, and draws nothing that depends on the run. It takes a number that picks among
whatever is there, and does nothing if nothing is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from hypothesis import strategies as st

from rl_checkpoint.testing import strategies

F = TypeVar("F", bound=Callable[..., None])

PICKS = st.integers(0, 63)
CONFIGS = st.builds(replace, strategies.configs(), stream_every=st.sampled_from([None, None, 1.0]))


@dataclass(frozen=True)
class Rule:
    """One kind of step: a function of the job, and a strategy for each of its other arguments."""

    play: Callable[..., None]
    arguments: dict[str, Any]


class Rules(list[Rule]):
    """The rules of one module."""

    def add(self, **arguments: st.SearchStrategy[Any]) -> Callable[[F], F]:
        """Decorate a function to make it a rule."""

        def register(play: F) -> F:
            self.append(Rule(play, arguments))
            return play

        return register
