"""Hypothesis strategies for calls, configs and fault schedules."""

import math
import random
from collections.abc import Sequence

from hypothesis import strategies as st

from rl_checkpoint.config import SaveConfig
from rl_checkpoint.testing.faults import FAULTS, Fault
from rl_checkpoint.testing.model import ModelCall, Turn

__all__ = ["call_ids", "calls", "configs", "fault_schedules", "logprobs", "token_ids", "turns"]

_LONG_TURN = 3_000
_VALUES = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=4) | st.binary(max_size=4)
)
_MAPS = st.dictionaries(st.sampled_from("abc"), _VALUES | st.lists(_VALUES, max_size=2), max_size=2)
_ROUTES = st.lists(st.lists(st.integers(-(2**15), 2**15 - 1), min_size=2, max_size=2), max_size=2)


def call_ids() -> st.SearchStrategy[str]:
    return st.sampled_from(["a", "b", "p7/0", "../x", "é😀", "x" * 1_000]) | st.text(min_size=1, max_size=6)


def token_ids() -> st.SearchStrategy[int]:
    return st.integers(0, 2**32 - 1)


def logprobs() -> st.SearchStrategy[float]:
    return st.floats(width=32, allow_nan=False) | st.sampled_from([-math.inf, math.nan, -0.0, 1e-45])


def calls() -> st.SearchStrategy[ModelCall]:
    """Calls as they begin. Many share a prompt, and some bring rows of a column."""
    prompts = st.just([1, 2, 3]) | st.lists(token_ids(), max_size=5)
    return st.builds(
        ModelCall, call_ids(), prompts, st.none() | st.integers(0, 12), _MAPS, _MAPS, first_routes=_ROUTES
    )


@st.composite
def turns(draw: st.DrawFn) -> Turn:
    """What one append brings: tokens or context, few or thousands, with versions, a column and metadata."""
    kind = draw(st.sampled_from(["generated", "generated", "context", "long"]))
    if kind == "long":
        rng = random.Random(draw(st.integers(0, 2**16)))
        ids = [rng.getrandbits(32) for _ in range(rng.randrange(_LONG_TURN))]
        return Turn(ids, [-rng.random() for _ in ids])
    ids = draw(st.lists(token_ids(), max_size=4))
    return Turn(
        ids,
        None if kind == "context" else [draw(logprobs()) for _ in ids],
        draw(st.sampled_from([0, 0, 1, 3])),
        draw(_ROUTES),
        draw(st.none() | _MAPS),
    )


def configs() -> st.SearchStrategy[SaveConfig]:
    """Configs from the default down to limits that every record exceeds. None of them streams."""
    default = SaveConfig()
    return st.builds(
        SaveConfig,
        batch_size=st.sampled_from([default.batch_size, 1, 2, 3]),
        batch_max_tokens=st.sampled_from([default.batch_max_tokens, 1, 5, 2_000]),
        batch_max_bytes=st.sampled_from([default.batch_max_bytes, 1, 1_000]),
        max_in_flight=st.integers(1, 4),
        retries=st.integers(0, 2),
    )


def fault_schedules(faults: Sequence[Fault] = FAULTS) -> st.SearchStrategy[list[Fault | None]]:
    """Arguments for `FaultySink.inject`."""
    return st.lists(st.none() | st.sampled_from(faults), max_size=4)
