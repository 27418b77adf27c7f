"""Every release must read the committed store whose state files have version 2.

`python tests/format/test_state2_sample.py FOLDER` writes such a store. The committed `state2/` stands for
users' stores, and is never written again.
"""

import shutil
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch

from rl_checkpoint import Checkpointer

STATE = {
    "plain": {"cursor": 8, "seen": {1}, "big": 2**70, "pair": (b"x", 1j)},
    "numpy": [np.arange(3, dtype="<i2"), np.float32(0.5), np.random.PCG64(0).state],
    "mixed": OrderedDict(
        weight=torch.arange(4.0).bfloat16(), order=np.array([2.0, 1.0]), size=torch.Size([2])
    ),
}


def test_the_sample_restores(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "state2", tmp_path / "store")
    assert {path.read_bytes()[:8] for path in (store / "state").iterdir()} == {b"RLCS\2\0\0\0"}
    with Checkpointer(store) as run:
        assert repr(run.restore().state) == repr(STATE)


if __name__ == "__main__":
    with Checkpointer(sys.argv[1]) as run:
        run.save(1, state=STATE)
