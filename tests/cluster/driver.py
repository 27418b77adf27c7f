"""A trainer's process: `driver.py STORE WORKERS HURRY`. It saves until it is killed, or HURRY exists."""

import json
import sys
from pathlib import Path

import ray
from fleet import finish_all, start
from workload import lengths

from rl_checkpoint import Checkpointer, SaveConfig

CALLS = [f"call-{number}" for number in range(20)]

if __name__ == "__main__":
    store, count, hurry = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    ray.init(log_to_driver=False)
    with Checkpointer(store, config=SaveConfig(stream_every=0.05, batch_size=4)) as run:
        workers = list(start(run, map(str, range(count)), scheduling_strategy="SPREAD").values())
        last = run.restore(workers)
        if last is None:
            ray.get([worker.begin.remote(CALLS[at::count]) for at, worker in enumerate(workers)])
        else:
            assert not last.problems and len(set(last.assignment.values())) == count
        print("=", json.dumps(lengths(last.prefixes) if last else {}), flush=True)
        for worker in workers:
            worker.decode.remote(hurry)
        while not hurry.exists():
            print("=", run.save(0, workers).tokens, flush=True)
        finish_all(workers, hurry, CALLS)
