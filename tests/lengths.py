"""Checks on the lengths of answers from a scripted server whose every token ends an answer by one chance."""

import math

import numpy as np

LIMIT = 100
"""A token limit that no answer comes near."""
_TOLERANCE = 4.5
"""In standard errors. Chance exceeds it about once in 100,000 checks."""


def assert_mean_is_unbiased(lengths, end_chance):
    expected, spread = 1 / end_chance, math.sqrt(1 - end_chance) / end_chance
    allowed = _TOLERANCE * spread / math.sqrt(len(lengths))
    assert allowed < 0.3 * expected, "these are too few answers to show a bias"
    assert abs(np.mean(lengths) - expected) < allowed, f"the mean is {np.mean(lengths):.2f}, not {expected}"


def assert_half_have_length(lengths, length):
    """If that token were kept only where it ends its answer, and otherwise drawn again, 75% would."""
    allowed, share = _TOLERANCE * 0.5 / math.sqrt(len(lengths)), np.mean(np.equal(lengths, length))
    assert allowed < 0.125, "these are too few answers to show a bias"
    assert abs(share - 0.5) < allowed, f"{share:.0%} of the answers end at token {length}"
