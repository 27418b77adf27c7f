"""Fork writers of one store and SIGKILL them: `python killed_writer.py STORE KILLS` prints a JSON tally.

Every other kill comes from outside after a seeded delay. The rest are aimed: the writer is killed at a
seeded system call of one phase, so that even a few kills reach the short phases.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from system_calls import mounted
from toy_job import Job, kept_ticks, lengths

from rl_checkpoint import SaveConfig
from rl_checkpoint.capture.loop import SaveLoop
from rl_checkpoint.capture.streamer import Streamer
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.store import garbage

SIZE = 2_000
LIVE_BYTES = 8 * sum(lengths(0, SIZE).values())
CONFIG = SaveConfig(batch_size=2, stream_every=0.002)
PHASES = {"streaming": 30, "saving": 60, "retention": 30, "rewriting": 8, "opening": 30}
"""For each phase, the most system calls that a writer makes in it before it is killed."""


class Writer:
    """Runs in the child, and reports through a pipe, since short writes to one are atomic."""

    def __init__(self, pipe, target, calls):
        self._pipe, self._target, self._calls = pipe, target, itertools.count(calls, -1)
        self._within = set()

    def tell(self, **news):
        os.write(self._pipe, json.dumps(news).encode() + b"\n")

    def _phase(self):
        order = ("rewriting", "retention", "saving", "streaming", "restoring", "opening")
        return next((phase for phase in order if phase in self._within), "generating")

    @contextmanager
    def within(self, phase):
        self._within.add(phase)
        self.tell(phase=self._phase())
        yield
        self._within.discard(phase)
        self.tell(phase=self._phase())

    def _tap(self, name, act, *arguments):
        if self._phase() == self._target and next(self._calls) == 0:
            self.tell(landed=self._target)
            os.kill(os.getpid(), signal.SIGKILL)
        return act(*arguments)

    def run(self, store, allowed):
        send = SaveLoop._send

        def send_and_tell(loop, put):
            active = loop._protocol._active
            is_rewrite = active is not None and active.rewriting and put in active.puts
            return (self.within("rewriting")(send) if is_rewrite else send)(loop, put)

        SaveLoop._send = send_and_tell
        garbage.collect = self.within("retention")(garbage.collect)
        Streamer._stream = self.within("streaming")(Streamer._stream)
        job = Job(store, allowed, size=SIZE, tell=lambda allowed: self.tell(allowed=allowed))
        with mounted(tap=self._tap):
            with self.within("opening"):
                job.open(CONFIG, Clock())
            with self.within("restoring"):
                job.restore()
            for round_ in range(2_000):
                job.generate()
                time.sleep(0.005 * (round_ % 3))
                with self.within("saving"):
                    job.save()


def kill_one(store, allowed, target, rng):
    """Where the kill landed, and which checkpoints the store may hold now."""
    calls, delay = rng.randrange(PHASES.get(target, 1)), rng.uniform(0, 0.25)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()  # A child would inherit another thread's locks.
    reading, writing = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            Writer(writing, target, calls).run(store, allowed)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    if target is None:
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
    news = {"phase": "starting", "allowed": allowed}
    with open(reading) as pipe:
        for line in pipe:
            news |= json.loads(line)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL, f"no kill in {target}"
    return news.get("landed", news["phase"]), [tuple(kept) for kept in news["allowed"]]


def files_of(store):
    return {str(path.relative_to(store)): path.stat().st_size for path in store.glob("*/*")}


def main(store, kills):
    rng, targets = random.Random(0), itertools.cycle(PHASES)
    aimed, timed, doubts, peak_bytes, peak_files = Counter(), Counter(), Counter(), 0, 0
    kept = Job(store, size=SIZE).open().restore().save().allowed[0]
    for kill in range(kills):
        target = next(targets) if kill % 2 else None
        phase, allowed = kill_one(store, [kept], target, rng)
        (aimed if target else timed)[phase] += 1
        kept = kept_ticks(store, SIZE)  # Read-only, so the next writer meets all that this one left.
        assert kept in allowed, f"kill {kill} in {phase} left {kept}, where {allowed} were allowed"
        if len(allowed) > 1:
            doubts["committed" if kept == allowed[1] else "not committed"] += 1
        files = files_of(store)
        peak_bytes, peak_files = max(peak_bytes, sum(files.values())), max(peak_files, len(files))
    # Inherited batches are not rewritten in the first rounds after a restart.
    job = Job(store, [kept], size=SIZE).open().restore().save(10)
    assert kept_ticks(store, SIZE) in job.allowed
    return {
        "aimed": aimed,
        "timed": timed,
        "saves under way": doubts,
        "saves": job.tick + 1,
        "peak files": peak_files,
        "peak size": peak_bytes / LIVE_BYTES,
        "last size": sum(files_of(store).values()) / LIVE_BYTES,
        "last files": sorted(files_of(store)),
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), int(sys.argv[2]))))
