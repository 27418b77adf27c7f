"""What runs inside a writer process of `tune`.

A trial measures one *cut*, which is one save of all the generations (calls) that a worker holds. The parent
sends each writer three steps: `fill` makes up the calls, `cut` saves them and is timed, and `settle` waits
for writes that are still running.
"""

import logging
import multiprocessing
import os
import resource
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rl_checkpoint import Capture, SaveConfig, Sink, StorageError, open_sink
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import spawn

_PROMPT_TOKENS = 128
_VOCABULARY = 150_000
_MATRIX = (256, 256)

# A writer process keeps these between the steps.
_sink: Sink
_capture: Capture


@dataclass(frozen=True)
class SaveTrial:
    """The settings of one measurement."""

    calls: int
    """How many calls each writer saves in its cut."""
    tokens: int
    """How many response tokens each call has."""
    batch_size: int
    max_in_flight: int
    writers: int = 1
    threads: int | None = 1
    """The limit on each writer's BLAS and OpenMP threads, or None for no limit."""
    products: int = 0
    """How many matrix products each writer computes during its cut, to stand for other work on the CPU."""


def start(location: str) -> int:
    """Prepares a new writer process, and returns its memory use in bytes."""
    global _sink
    logging.disable()  # Slow settings time out on purpose, which needs no warning.
    spawn(_exit_with_parent)
    _sink = open_sink(location)
    return _peak_bytes()


def fill(trial: SaveTrial, base: SaveConfig) -> None:
    """Makes a new capture with the trial's settings, and fills it with calls of random tokens."""
    global _capture
    config = replace(base, batch_size=trial.batch_size, max_in_flight=trial.max_in_flight, stream_every=None)
    _capture = Capture(_sink, config)
    random = np.random.default_rng(0)
    ids = random.integers(_VOCABULARY, size=trial.tokens, dtype=np.uint32)
    logprobs = -random.random(trial.tokens, dtype=np.float32)
    for number in range(trial.calls):
        _capture.begin(f"call-{number}", random.integers(_VOCABULARY, size=_PROMPT_TOKENS, dtype=np.uint32))
        _capture.append(f"call-{number}", np.roll(ids, number), logprobs)


def cut(products: int, timeout: float) -> tuple[int, float, float]:
    """Saves the calls while it multiplies matrices. Returns the tokens saved, and the start and end times."""
    matrix = np.ones(_MATRIX, dtype=np.float32)
    began = time.perf_counter()  # This clock is system-wide, so the writers' times can be compared.
    cutting = spawn(_capture.cut, timeout)
    for _ in range(products):
        np.matmul(matrix, matrix)
    receipt = cutting.result()
    ended = time.perf_counter()
    if any(ack.reason == "sink_error" for ack in receipt.acks.values()):
        raise StorageError(receipt.error)
    return sum(ack.tokens for ack in receipt.acks.values()), began, ended


def settle() -> int:
    """Waits for writes that outlived the cut, so that none lands later. Returns the peak memory in bytes."""
    while _capture.metrics()["puts_running"]:
        Clock().sleep(0.002)
    return _peak_bytes()


def _exit_with_parent() -> None:
    """Ends this process when its parent dies. After a SIGKILL there, it would wait for work forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _peak_bytes() -> int:
    with suppress(OSError):  # On Linux, ru_maxrss also counts the parent's memory.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
