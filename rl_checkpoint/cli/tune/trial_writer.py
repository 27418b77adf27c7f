"""One writer process of `tune`. It answers each JSON line on stdin with one on stdout, until stdin ends."""

import json
import logging
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rl_checkpoint import Capture, CheckpointError, SaveConfig, Sink, open_sink
from rl_checkpoint.runtime.threads import in_thread

_PROMPT_TOKENS = 128
_VOCABULARY = 150_000
_MATRIX_SIDE = 256

Message = dict[str, Any]


def _peak_bytes() -> int:
    with suppress(OSError):  # Linux's ru_maxrss also counts the parent's memory.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _fill(capture: Capture, calls: int, tokens: int) -> None:
    random = np.random.default_rng(0)
    prompts = random.integers(_VOCABULARY, size=(calls, _PROMPT_TOKENS), dtype=np.uint32)
    ids = random.integers(_VOCABULARY, size=tokens, dtype=np.uint32)
    logprobs = -random.random(tokens, dtype=np.float32)
    for number, prompt in enumerate(prompts):
        capture.begin(f"call-{number}", prompt)
        capture.append(f"call-{number}", np.roll(ids, number), logprobs)


def _trial(sink: Sink, order: Message) -> Iterator[Message]:
    """Three replies, of which only the second is timed: filled, cut, and settled."""
    with Capture(sink, SaveConfig(**order["config"])) as capture:
        _fill(capture, order["calls"], order["tokens"])
        matrix = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), dtype=np.float32)
        yield {}
        cut = in_thread(capture.cut, order["timeout"])
        for _ in range(order["products"]):
            np.matmul(matrix, matrix)
        receipt = cut.result()
        try:
            yield {}
        finally:
            while capture.metrics()["puts_running"]:  # None may land in the next trial, or after clean-up.
                time.sleep(0.002)
    acks = receipt.acks.values()
    if any(ack.reason == "sink_error" for ack in acks):
        raise CheckpointError(receipt.error)
    yield {"tokens": sum(ack.tokens for ack in acks), "peak_bytes": _peak_bytes()}


def _serve(location: str) -> Iterator[Message]:
    try:
        sink = open_sink(location)
        yield {"peak_bytes": _peak_bytes()}
        for line in sys.stdin:
            for step, reply in enumerate(_trial(sink, json.loads(line))):
                yield reply
                if step < 2 and not sys.stdin.readline():
                    return
    except (CheckpointError, OSError, MemoryError) as error:
        yield {"error": str(error) or type(error).__name__}


if __name__ == "__main__":
    logging.disable()  # A slow setting is cut short on purpose.
    with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as replies:
        for message in _serve(sys.argv[1]):
            replies.write(f"{json.dumps(message)}\n".encode())
