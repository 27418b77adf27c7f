"""Disk, restore time and memory over a long run, each against what the live data alone would take."""

import argparse
import random
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from rl_checkpoint import Checkpointer
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep

PROMPT = list(range(32))
STRAGGLER = 8_000


class Churn:
    """Calls that come and go. One in a hundred is a straggler, and a third of those wait for a tool."""

    def __init__(self, capture, calls):
        self.capture, self.rng = capture, random.Random(0)
        self.lengths, self.ends, self.begun = {}, {}, 0
        for _ in range(calls):
            self.begin()

    def begin(self):
        call_id, self.begun = f"p{self.begun}", self.begun + 1
        shortest, longest = (STRAGGLER, 2 * STRAGGLER) if self.rng.random() < 0.01 else (100, 1_500)
        self.lengths[call_id], self.ends[call_id] = 0, self.rng.randrange(shortest, longest)
        self.capture.begin(call_id, PROMPT)

    def decode(self):
        """What happens between two saves."""
        for call_id, length in list(self.lengths.items()):
            end = self.ends[call_id]
            if length >= end:
                self.capture.release(call_id)
                del self.lengths[call_id], self.ends[call_id]
                self.begin()
            elif end < STRAGGLER or end % 3 or length < 500:
                self.lengths[call_id] += self.rng.randrange(32, 96)
                ids = np.arange(length, self.lengths[call_id]) + end
                self.capture.append(call_id, ids, -ids / 1_024)
            elif self.rng.random() < 1 / 300:
                self.ends[call_id] = 0

    @property
    def live_bytes(self):
        return sum(8 * length + 4 * len(PROMPT) for length in self.lengths.values())


def play(store, saves, calls):
    """After each save, yield the capture and the ratios of disk and of memory to the live data."""
    tracemalloc.start()
    try:
        with Checkpointer(store, keep=2) as run:
            churn = Churn(run.capture("worker"), calls)
            for step in range(saves):
                churn.decode()
                run.save(step, [churn.capture])
                wait_for_sweep(run)
                disk = sum(path.stat().st_size for path in store.glob("*/*"))
                yield (
                    churn.capture,
                    disk / churn.live_bytes,
                    tracemalloc.get_traced_memory()[0] / churn.live_bytes,
                )
    finally:
        tracemalloc.stop()


def restore_ratio(store, fresh):
    with Checkpointer(fresh) as run:
        capture = run.capture("worker")
        for prefix in Checkpointer(store, read_only=True).restore().prefixes.values():
            capture.resume(prefix)
        run.save(0, [capture])
    times = {store: [], fresh: []}
    for _ in range(15):
        for path, seconds in times.items():
            started = time.perf_counter()
            Checkpointer(path, read_only=True).restore()
            seconds.append(time.perf_counter() - started)
    return statistics.median(times[store]) / statistics.median(times[fresh])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=2_000)
    parser.add_argument("--calls", type=int, default=256)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        store = Path(folder, "store")
        captures, disk, memory = zip(*play(store, arguments.saves, arguments.calls), strict=True)
        tenth, metrics = arguments.saves // 10, captures[0].metrics()
        print(f"disk / live data: at the end {disk[-1]:.2f}, at most {max(disk):.2f}")
        print(f"restore / restore of a fresh store: {restore_ratio(store, Path(folder, 'fresh')):.2f}")
        early, late = statistics.median(memory[tenth : 2 * tenth]), statistics.median(memory[-tenth:])
        print(f"memory / live data: second tenth of the run {early:.2f}, last tenth {late:.2f}")
        print(
            f"bytes written / bytes of new tokens: {metrics['bytes_saved'] / 8 / metrics['tokens_saved']:.2f}"
        )


if __name__ == "__main__":
    main()
