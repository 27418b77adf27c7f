"""One half of `growth.many_calls`: `python many_calls.py save|restart STORE CALLS`.

It also runs on an earlier commit of the library, so it uses only public names.
"""

import resource
import sys
import time

import numpy as np

import rl_checkpoint
from rl_checkpoint import Checkpointer


def save(store, calls):
    rng = np.random.default_rng(0)
    with Checkpointer(store) as run:
        capture = run.capture("worker")
        for number in range(calls):
            call_id, prompt = f"p{number // 8}/{number % 8}", [number // 8] * 16
            capture.begin(call_id, prompt, max_new_tokens=4_096, sampling={"seed": number})
            capture.append(call_id, rng.integers(50_000, size=32), np.zeros(32, np.float32))
        run.save(0, [capture], timeout=None)


def restart(store, calls):
    started = time.process_time()
    with Checkpointer(store) as run:
        capture = run.capture("worker")
        run.restore([capture], timeout=None)
        seconds, memory = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert len(capture.calls()) == calls
    print(seconds, memory / 2**20, rl_checkpoint.__file__)


if __name__ == "__main__":
    {"save": save, "restart": restart}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
