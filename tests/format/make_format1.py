"""Writes a sample in the present format into a new folder: `python tests/format/make_format1.py FOLDER`.

It made `format1/`, and `batch2/` with batches of version 2. They stand for users' stores. If a release cannot
read one, mend the release.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from rl_checkpoint import UNCHANGED, Capture, Checkpointer, SaveConfig, open_sink

PROMPT = [101, 0, 2**32 - 1, 7]
# -inf, a NaN with a payload, -0.0 and the smallest subnormal.
ODD = np.array([0xFF800000, 0x7FC00123, 0x80000000, 0x00000001], np.uint32).view(np.float32)


def first_stretch(capture):
    capture.begin(
        "g/0",
        PROMPT,
        max_new_tokens=16,
        sampling={"seed": 2**64 - 1, "temperature": 0.7, "stop": ["</a>"]},
        metadata={"group": "g", "turn": 1},
        columns={"routes": np.array([[1, 2], [3, 4]], np.int16)},
    )
    capture.begin("g/1", PROMPT, max_new_tokens=8)
    capture.begin("unstarted \N{SNOWMAN}", [5], metadata={3: b"\x00\xff", "deep": {"a": [None, True]}})
    capture.append("g/0", [10, 11, 12, 13], ODD, policy_version=3)
    capture.append("g/1", [20], [-0.5], policy_version=3)


def second_stretch(capture):
    capture.append_context("g/0", [90, 91], metadata={"turn": 2})
    capture.append("g/0", [14], [-1.25], policy_version=4, columns={"routes": np.array([[5, 6]], np.int16)})
    capture.append("g/1", [21], [-2.0], policy_version=4, finish_reason="stop")
    capture.update(
        "g/1",
        metadata={"reward": 1.0},
        columns={"teacher": np.array([-0.25, -np.inf], np.float16), "kept": np.array([True, False])},
    )


def make(folder):
    folder.mkdir()
    with Checkpointer(folder / "store", keep=2, config=SaveConfig(batch_size=2)) as run:
        capture = run.capture("worker")
        first_stretch(capture)
        run.save(1, [capture], state={"model": {"w": torch.tensor([1.5, -2.0])}, "cursor": 10})
    with Checkpointer(folder / "store", keep=2, config=SaveConfig(batch_size=2)) as run:
        capture = run.capture("worker")
        run.restore([capture])
        second_stretch(capture)
        run.save(2, [capture], state={"model": UNCHANGED, "cursor": 20})
    with Capture(open_sink(folder / "sink")) as capture:
        first_stretch(capture)
        capture.cut()
        second_stretch(capture)
        (folder / "receipt").write_bytes(capture.cut(calls=[*capture.calls(), "never begun"]).to_bytes())


if __name__ == "__main__":
    make(Path(sys.argv[1]))
