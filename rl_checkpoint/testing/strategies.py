"""Hypothesis strategies for calls, save settings and fault schedules, for property tests of captures.

They favour the values that break storage code: odd ids, special floats, and limits that every record exceeds.
"""

import math
import random
from collections.abc import Sequence

from hypothesis import strategies as st

from rl_checkpoint.config import SaveConfig
from rl_checkpoint.testing.faults import FAULTS, Fault
from rl_checkpoint.testing.model import ModelCall, Turn

__all__ = ["call_ids", "calls", "configs", "fault_schedules", "logprobs", "token_ids", "turns"]

_LONG_TURN_TOKENS = 3_000
_PLAIN_VALUES = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=4) | st.binary(max_size=4)
)
_SMALL_DICTS = st.dictionaries(
    st.sampled_from("abc"), _PLAIN_VALUES | st.lists(_PLAIN_VALUES, max_size=2), max_size=2
)
_ROUTES = st.lists(st.lists(st.integers(-(2**15), 2**15 - 1), min_size=2, max_size=2), max_size=2)


def call_ids() -> st.SearchStrategy[str]:
    """Returns a strategy for call ids, which include path-like, non-ASCII and very long ones."""
    return st.sampled_from(["a", "b", "p7/0", "../x", "é😀", "x" * 1_000]) | st.text(min_size=1, max_size=6)


def token_ids() -> st.SearchStrategy[int]:
    """Returns a strategy for single token ids, over the whole range of 32 bits."""
    return st.integers(0, 2**32 - 1)


def logprobs() -> st.SearchStrategy[float]:
    """Returns a strategy for single float32 log-probs, which include -inf, NaN, -0.0 and a subnormal."""
    return st.floats(width=32, allow_nan=False) | st.sampled_from([-math.inf, math.nan, -0.0, 1e-45])


def calls() -> st.SearchStrategy[ModelCall]:
    """Returns a strategy for calls that have not begun. Many share a prompt, and some have routes."""
    prompts = st.just([1, 2, 3]) | st.lists(token_ids(), max_size=5)
    return st.builds(
        ModelCall,
        call_ids(),
        prompts,
        st.none() | st.integers(0, 12),
        _SMALL_DICTS,
        _SMALL_DICTS,
        first_routes=_ROUTES,
    )


@st.composite
def turns(draw: st.DrawFn) -> Turn:
    """Returns a strategy for what one append brings.

    A turn has generated tokens or context, and a few tokens or thousands. It may also raise the policy
    version, and bring rows of a column and metadata.
    """
    kind = draw(st.sampled_from(["generated", "generated", "context", "long"]))
    if kind == "long":  # Hypothesis cannot draw thousands of values, so it draws a seed for them.
        rng = random.Random(draw(st.integers(0, 2**16)))
        ids = [rng.getrandbits(32) for _ in range(rng.randrange(_LONG_TURN_TOKENS))]
        return Turn(ids, [-rng.random() for _ in ids])
    ids = draw(st.lists(token_ids(), max_size=4))
    return Turn(
        ids,
        None if kind == "context" else [draw(logprobs()) for _ in ids],
        draw(st.sampled_from([0, 0, 1, 3])),
        draw(_ROUTES),
        draw(st.none() | _SMALL_DICTS),
    )


def configs() -> st.SearchStrategy[SaveConfig]:
    """Returns a strategy for save settings, from the defaults down to limits that every record exceeds.

    None of them turns on background saves.
    """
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
    """Draws arguments for `FaultySink.inject`.

    Args:
        faults: The faults to choose from. The default is all that a put can have.

    Returns:
        A strategy for lists of up to four entries, each a fault or None.
    """
    return st.lists(st.none() | st.sampled_from(faults), max_size=4)
