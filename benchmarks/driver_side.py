"""What the driver pays for a save and a restore of 100,000 calls on 64 capture actors."""

import statistics
import time
from pathlib import Path

import numpy as np
import ray
from race import scratch, table

from rl_checkpoint import Checkpointer
from rl_checkpoint.cluster import CaptureActor

WORKERS, CALLS = 64, 100_000


@ray.remote(num_cpus=0)
class Worker(CaptureActor):
    def begin(self, numbers):
        for number in numbers:
            self.capture.begin(f"epoch0/p{number // 16}/{number % 16}", [1, 2, 3], max_new_tokens=4_096)

    def grow(self):
        for call_id in self.capture.calls():
            self.capture.append(call_id, np.arange(64), np.zeros(64))

    def drop(self):
        for call_id in self.capture.calls():
            self.capture.release(call_id)

    def look(self):
        return self.capture.calls(), len(self.capture.cut().to_bytes())


def _cost(work):
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - cpu, time.perf_counter() - wall


def driver(rounds):
    with scratch() as folder, Checkpointer(folder) as run:
        workers = [Worker.remote(run.capture_spec(f"worker-{number}")) for number in range(WORKERS)]
        ray.get(
            [
                one.begin.remote(share.tolist())
                for one, share in zip(workers, np.array_split(np.arange(CALLS), WORKERS), strict=True)
            ]
        )
        ids = [call_id for calls, _ in ray.get([one.look.remote() for one in workers]) for call_id in calls]
        costs = {"`save`": [], "`save(calls=...)`": [], "`restore`": []}
        for step in range(rounds):
            for name, calls in (("`save`", None), ("`save(calls=...)`", ids)):
                ray.get([one.grow.remote() for one in workers])
                costs[name].append(_cost(lambda: run.save(step, workers, calls=calls)))  # noqa: B023
        receipts = sum(size for _, size in ray.get([one.look.remote() for one in workers]))
        manifest = max(Path(folder, "manifests").iterdir()).stat().st_size
        batches = len(list(Path(folder, "batches").iterdir()))
        for _ in range(min(rounds, 2)):
            ray.get([one.drop.remote() for one in workers])
            costs["`restore`"].append(_cost(lambda: run.restore(workers)))
    rows = [
        [name, *(f"{1000 * statistics.median(column):,.0f}" for column in zip(*seen, strict=True))]
        for name, seen in costs.items()
    ]
    table([f"{CALLS:,} calls on {WORKERS} actors", "driver's CPU, ms", "wall, ms"], rows)
    print(f"\nBytes of receipts: {receipts:,}; of the manifest: {manifest:,}. Batches: {batches:,}.")
