"""Frequent kills must not shift the lengths of the answers that are trained on."""

import random

import numpy as np
import pytest
from scripted import draw_length

from rl_checkpoint import Checkpointer

CALLS, MEDIAN, LIMIT = 1_500, 12, 60
STEPS_PER_CUT, STEPS_PER_LIFE = 3, 20


def lengths_under_kills(store, rng, *, keeps_unfinished):
    """Decodes one batch to its end. A life ends after a random number of steps, with no last cut."""
    for life in range(1_000):
        with Checkpointer(store) as run:
            capture = run.capture("worker")
            if (last := run.restore([capture])) is None:
                run.save(0, [capture], policy_version=0)
            kept = {} if last is None else dict(last.later.items())
            lengths, ends = {}, {}
            for call_id in map(str, range(CALLS)):
                prefix = kept.get(call_id)
                if prefix and (prefix.finish_reason or keeps_unfinished):
                    capture.resume(prefix)
                    lengths[call_id] = len(prefix.token_ids)
                else:
                    capture.begin(call_id, [1])
                    lengths[call_id] = 0
                if not (prefix and prefix.finish_reason):
                    ends[call_id] = min(draw_length(rng, MEDIAN, lengths[call_id]), LIMIT)
            for step in range(1, 1 + int(rng.expovariate(1 / STEPS_PER_LIFE))):
                capture.append_step(list(ends), [5] * len(ends), [-1.0] * len(ends))
                for call_id in list(ends):
                    lengths[call_id] += 1
                    if lengths[call_id] == ends[call_id]:
                        capture.finish(call_id, "stop")
                        del ends[call_id]
                if not ends:
                    assert life >= 2
                    return np.array([len(capture.prefix(call_id).token_ids) for call_id in lengths])
                if step % STEPS_PER_CUT == 0:
                    capture.cut()
    raise AssertionError("the batch never ended")


@pytest.mark.slow
@pytest.mark.parametrize("keeps_unfinished", [True, False])
def test_only_keeping_finished_answers_alone_shifts_their_length(tmp_path, keeps_unfinished):
    rng = random.Random(1)
    undisturbed = np.minimum([draw_length(rng, MEDIAN) for _ in range(50 * CALLS)], LIMIT)
    lengths = lengths_under_kills(tmp_path, rng, keeps_unfinished=keeps_unfinished)
    z = (lengths.mean() - undisturbed.mean()) / (undisturbed.std() / np.sqrt(CALLS))
    assert abs(z) < 2.6 if keeps_unfinished else z < -5, z
