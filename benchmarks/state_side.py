"""Measures the memory that saving and restoring a large trainer state takes beyond the state itself."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from race import scratch, table

GIB = 2**30
SIZE = 2 * GIB
SHAPES = {"one tensor": ("torch", 1), "512 tensors": ("torch", 512), "one NumPy array": ("numpy", 1)}


def _memory(field):
    return 1024 * next(
        int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(field)
    )


def _measure(phase, store, shape):
    """Runs in a process of its own, so that no earlier peak or freed memory hides this one."""
    import numpy as np
    import torch

    from rl_checkpoint import Checkpointer

    library, count = SHAPES[shape]
    arange, int32 = (torch.arange, torch.int32) if library == "torch" else (np.arange, np.int32)

    def part(at):
        return arange(at, at + SIZE // 4 // count, dtype=int32)

    with Checkpointer(store) as run:
        weights = {f"layer{at}": part(at) for at in range(count)} if phase == "save" else None
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, began = _memory("VmRSS"), time.perf_counter()
        if phase == "save":
            run.save(1, state={"weights": weights})
        else:
            weights = run.restore().state["weights"]
        seconds, extra = time.perf_counter() - began, _memory("VmHWM") - before - SIZE * (phase == "restore")
    assert all((weights[f"layer{at}"] == part(at)).all() for at in range(count))
    return extra, seconds


def large_state(rounds):
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from minio_server import BUCKET, minio_server

    rows = []
    for shape in SHAPES:
        with scratch() as folder, minio_server(Path(folder).absolute()) as server:
            for place, store in {"a directory": f"{folder}/store", "MinIO": f"s3://{BUCKET}/run"}.items():
                rows.append([shape, place])
                for phase in ("save", "restore"):
                    command = [sys.executable, __file__, phase, store, shape]
                    extra, seconds = json.loads(
                        subprocess.check_output(command, env=os.environ | server.environment)
                    )
                    rows[-1] += [f"{extra / 2**20:,.0f} ({extra / SIZE:.2f}x)", f"{seconds:.1f}"]
    table(["2 GiB as", "on", "save adds, MiB", "s", "restore adds, MiB", "s"], rows)


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
