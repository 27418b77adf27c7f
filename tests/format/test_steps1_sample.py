"""Every release must catch up from the committed sample of a log of steps.

`python tests/format/test_steps1_sample.py FOLDER` writes such a store. The committed
`steps1/` stands for users' stores. If a release cannot read it, mend the release.
"""

import shutil
import sys
from pathlib import Path

import pytest

from rl_checkpoint import Checkpointer

IDENTITY = {"lr": 1e-6}


def fingerprint(step):
    return {"probe": [[1, 2]], "logprobs": [-step, -1.5], "noise": 0.25}


def start(store):
    run = Checkpointer(store, keep=1)
    capture = run.capture("worker")
    return run, capture, run.restore([capture], identity=IDENTITY)


def make(store):
    """Steps 1 and 2 were lost in an earlier life, and are in the manifest. Step 3 is only in batches."""
    run, capture, _ = start(store)
    capture.begin("a", [7])
    run.save(0, [capture], policy_version=0)
    for step in (1, 2):
        run.serving(step, trained=[f"trained {step}"], fingerprint=fingerprint(step))
        capture.append("a", [10 * step], [-0.5], policy_version=step)
        capture.cut()
    run.close()
    run, capture, _ = start(store)
    for step in (1, 2):
        prefix = run.serving(step, trained=[f"trained {step}"], fingerprint=fingerprint(step))["a"]
    capture.release("a")
    capture.resume(prefix)
    run.serving(3, trained=[prefix], fingerprint=fingerprint(3))
    capture.begin("b", [8])
    capture.append("b", [30], [-0.25], policy_version=3)
    capture.cut()
    run.close()


@pytest.mark.parametrize("sample", ["committed", "made now"])
def test_it_catches_up_through_steps_of_two_lives(tmp_path, sample):
    if sample == "committed":
        shutil.copytree(Path(__file__).with_name("steps1"), tmp_path / "sample")
    else:
        make(tmp_path / "sample")
    run, _, last = start(tmp_path / "sample")
    with run:
        assert last.prefixes["a"].token_ids.tolist() == []
        for step in (1, 2):
            (prefix,) = run.serving(step, trained=[f"trained {step}"], fingerprint=fingerprint(step)).values()
        assert (prefix.token_ids.tolist(), prefix.policy_versions.tolist()) == ([10, 20], [1, 2])
        assert run.serving(3, trained=[prefix], fingerprint=fingerprint(3))["b"].logprobs.tolist() == [-0.25]
        assert not run.catching_up


if __name__ == "__main__":
    make(sys.argv[1])
