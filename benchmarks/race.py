"""Timing contenders against each other, interleaved, and checking what they restore."""

import gc
import itertools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from contenders import tokens

PHASES = ("first cut", "next cut", "restart")


def timed(work, warm_bytes=0):
    """A virtual machine gives free memory back to its host within seconds, and pays for touching it again.

    That can cost more than the disk does, and falls on contenders by chance. So `warm_bytes` are touched and
    freed just before.
    """
    gc.collect()
    np.ones(warm_bytes, np.uint8)
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def scratch():
    """On the disk of the working directory, since /tmp may be memory."""
    return tempfile.TemporaryDirectory(prefix=".bench-", dir=".")


def race(makers, rounds, calls=4_096, mean=4_096, cold=False):
    """For each contender, the median seconds of each phase, and the bytes that it stored for a token.

    A contender may be a list of ways, of which the best counts in each phase. The first round is not counted.
    """
    cuts, seen = (tokens(calls, mean), tokens(calls, 256, seed=1)), defaultdict(lambda: defaultdict(list))
    ways = {name: make if isinstance(make, list) else [make] for name, make in makers.items()}
    for _ in range(1 + rounds):
        for make in itertools.chain(*ways.values()):
            with scratch() as folder:
                for phase, value in _run(make, Path(folder).absolute(), cuts, cold).items():
                    seen[make][phase].append(value)
    return {
        name: {phase: min(statistics.median(seen[make][phase][1:]) for make in its) for phase in seen[its[0]]}
        for name, its in ways.items()
    }


def _run(make, folder, cuts, cold):
    contender, found = make(folder), {}
    count = sum(len(ids) for calls in cuts for ids, _ in calls)
    warm_bytes = min(4 * contender.token_bytes * count, 2**32)
    for phase, calls in zip(PHASES, cuts, strict=False):
        contender.feed(calls)
        os.sync()  # Nobody pays for what another left to write.
        found[phase], _ = timed(contender.cut, warm_bytes)
        contender.settle()
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files if cold else ():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    found["restart"], restored = timed(contender.restore, warm_bytes)
    for got, *pieces in zip(restored, *cuts, strict=True) if restored else ():
        for field, parts in zip(got, zip(*pieces, strict=True), strict=True):
            assert np.array_equal(field, np.concatenate(parts))
    found["bytes"] = sum(path.stat().st_size for path in files) / count
    contender.close()
    return found


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def report(results, against, what=""):
    """Milliseconds, and in brackets the ratio to the contender `against`."""

    def cell(found, phase):
        return f"{1000 * found[phase]:,.0f} ({found[phase] / results[against][phase]:.2f}x)"

    rows = [
        [name, *(cell(found, phase) for phase in PHASES), f"{found['bytes']:.3f}" if found["bytes"] else ""]
        for name, found in results.items()
    ]
    table([what, *PHASES, "bytes a token"], rows)
