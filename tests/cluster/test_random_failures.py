"""Streaming workers that are killed, frozen, rewound and replaced at random, with one checkpoint kept.

Each rewind has a number, which the call keeps in its metadata, and which is the policy version of the
tokens that follow. A token follows from its call, its position and that version. So every prefix can be
checked on its own, and a call's (rewind, length) must never fall.
"""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import ray
from fleet import until
from workload import tokens_of

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cluster import CaptureActor

NAMES = ("x", "y", "z")


def progress(prefix):
    return prefix.metadata.get("rewind", 0), len(prefix.token_ids)


class Generator(CaptureActor):
    """Adds a token to each of its calls, for as long as it lives."""

    def __init__(self, spec):
        super().__init__(spec)
        self.lock, self.running = threading.Lock(), set()
        threading.Thread(target=self._generate, daemon=True).start()

    def _generate(self):
        while True:
            with self.lock:
                for call_id in self.running:
                    version, at = progress(self.capture.prefix(call_id))
                    ids, logprobs = tokens_of(call_id, at, at + 1)
                    self.capture.append(call_id, ids + version, logprobs, version)
            time.sleep(0.01)

    def pid(self):
        return os.getpid()

    def take(self, call_ids, *, new):
        with self.lock:
            for call_id in call_ids if new else ():
                self.capture.begin(call_id, [1, 2, 3])
            self.running.update(call_ids)

    def release(self, call_id):
        with self.lock:
            self.running.remove(call_id)
            self.capture.release(call_id)

    def rewind(self, call_id, share, number):
        with self.lock:
            tokens = int(share * len(self.capture.prefix(call_id).token_ids))
            self.capture.rewind(call_id, tokens, metadata={"rewind": number})
            return tokens

    def progress(self):
        return {call_id: progress(self.capture.prefix(call_id)) for call_id in self.capture.calls()}


@dataclass(eq=False)
class Worker:
    name: str
    handle: object
    restarts: bool
    pid: int
    state: str = "live"
    """Or "frozen", "dead", or "woken": recovered while it was frozen, and still generating."""
    calls: list = field(default_factory=list)


class Trainer:
    def __init__(self, store, run, seed):
        self.store, self.run, self.random = store, run, random.Random(seed)
        self.workers, self.numbers, self.happened = [], itertools.count(1), Counter()
        self.reached, self.rewinds = {}, {}
        self.step = 0

    def those(self, *states):
        return [worker for worker in self.workers if worker.state in states]

    def pick(self, *states):
        return self.random.choice(self.those(*states))

    def start(self, name, restarts):
        options = {"max_restarts": -1, "max_task_retries": -1} if restarts else {}
        actor = ray.remote(Generator).options(num_cpus=0, **options)
        self.enrol(name, actor.remote(self.run.capture_spec(name)), restarts)

    def enrol(self, name, handle, restarts):
        self.workers.append(Worker(name, handle, restarts, ray.get(handle.pid.remote())))
        self.draw(self.workers[-1], [f"call {next(self.numbers)}" for _ in range(2)])

    def draw(self, worker, call_ids):
        ray.get(worker.handle.take.remote(call_ids, new=True))
        worker.calls += call_ids

    def check(self, found, call_ids):
        """Right tokens, no less than before, and no problem but for a call that was never durable."""
        assert found.problems.keys() == set(call_ids) - found.prefixes.keys(), found.problems
        assert found.problems.keys().isdisjoint(self.reached), found.problems
        for call_id, prefix in found.prefixes.items():
            ids, logprobs = tokens_of(call_id, 0, len(prefix.token_ids))
            assert np.array_equal(prefix.token_ids, ids + prefix.policy_versions), call_id
            assert np.array_equal(prefix.logprobs, logprobs), call_id
            now, before = progress(prefix), self.reached.get(call_id, (0, 0))
            assert now >= before, f"{call_id} went back from {before} to {now}"
            assert now[1] >= self.rewinds.get(now[0], 0), f"{call_id} has less than its rewind kept"
            self.reached[call_id] = now

    def save(self):
        self.step += 1
        call_ids = [call_id for worker in self.workers for call_id in worker.calls]
        held = ray.get([worker.handle.progress.remote() for worker in self.those("live")])
        handles = [worker.handle for worker in self.workers if worker.handle]
        is_short = bool(self.those("frozen"))
        saved = self.run.save(self.step, handles, calls=call_ids, timeout=0.2 if is_short else 60)
        if self.step % 2:
            wait_for_sweep(self.run)
        with Checkpointer(self.store, read_only=True) as reader:
            assert reader.steps() == [self.step]
            last = reader.restore()
        self.check(last, call_ids)
        assert saved.tokens == sum(len(prefix.token_ids) for prefix in last.prefixes.values())
        if not is_short:
            for call_id, at_least in itertools.chain(*(calls.items() for calls in held)):
                assert self.reached.get(call_id, (0, -1)) >= at_least, f"the live {call_id} was not saved"

    def train(self):
        worker = self.random.choice([worker for worker in self.those("live") if worker.calls])
        ray.get(worker.handle.release.remote(worker.calls.pop(0)))
        if sum(len(worker.calls) for worker in self.workers) < 12:
            self.draw(self.pick("live"), [f"call {next(self.numbers)}"])

    def rewind(self):
        worker = self.random.choice([worker for worker in self.those("live") if worker.calls])
        call_id, number = self.random.choice(worker.calls), next(self.numbers)
        share = self.random.choice([0, 0.5, 0.99])
        self.rewinds[number] = ray.get(worker.handle.rewind.remote(call_id, share, number))

    def kill(self):
        worker = self.random.choice([worker for worker in self.those("live") if not worker.restarts])
        os.kill(worker.pid, signal.SIGKILL)
        worker.state = "dead"

    def kill_for_ray_to_restart(self):
        worker = self.random.choice([worker for worker in self.those("live") if worker.restarts])
        handle, worker.handle, worker.state = worker.handle, None, "dead"
        os.kill(worker.pid, signal.SIGKILL)
        until(lambda: ray.get(handle.pid.remote()) != worker.pid)
        self.enrol(worker.name, handle, True)

    def freeze(self):
        worker = self.pick("live")
        os.kill(worker.pid, signal.SIGSTOP)
        worker.state = "frozen"

    def thaw(self):
        worker = self.pick("frozen")
        os.kill(worker.pid, signal.SIGCONT)
        worker.state = "live"

    def free_names(self):
        return [name for name in NAMES if all(one.name != name for one in self.those("live", "frozen"))]

    def reuse_a_name(self):
        name = self.random.choice(self.free_names())
        self.start(name, restarts=name == NAMES[0])

    def recover(self, state):
        name = self.pick(state).name
        gone = [worker for worker in self.those("dead", "frozen") if worker.name == name]
        call_ids = [call_id for worker in gone for call_id in worker.calls]
        live = self.those("live")
        survivors = {one.name: one for one in self.random.sample(live, self.random.randint(1, len(live)))}
        moved = self.run.recover(name, [worker.handle for worker in survivors.values()], calls=call_ids)
        self.check(moved, call_ids)
        for call_id, owner in moved.assignment.items():
            ray.get(survivors[owner].handle.take.remote([call_id], new=False))
            survivors[owner].calls.append(call_id)
        self.draw(self.pick("live"), list(moved.problems))
        for worker in gone:
            if worker.state == "frozen":
                os.kill(worker.pid, signal.SIGCONT)
                worker.state, worker.calls = "woken", []
            else:
                self.workers.remove(worker)

    def dismiss(self):
        worker = self.pick("woken")
        ray.kill(worker.handle)
        self.workers.remove(worker)

    def events(self):
        """Each kind of event: whether it can happen now, its weight, and what it does."""
        live, frozen = self.those("live"), self.those("frozen")
        has_calls, can_spare = any(worker.calls for worker in live), len(live) > 1
        return {
            "training": (has_calls, 3, self.train),
            "rewind": (has_calls, 4, self.rewind),
            "kill": (can_spare and not all(worker.restarts for worker in live), 1, self.kill),
            "restart by Ray": (any(worker.restarts for worker in live), 0.5, self.kill_for_ray_to_restart),
            "freeze": (can_spare, 1, self.freeze),
            "thaw": (frozen, 3, self.thaw),
            "reused name": (self.free_names(), 3, self.reuse_a_name),
            "recovery of the dead": (self.those("dead"), 2, lambda: self.recover("dead")),
            "recovery of the frozen": (frozen, 3, lambda: self.recover("frozen")),
            "dismissal of the woken": (self.those("woken"), 2, self.dismiss),
        }

    def play(self):
        """A kind that has not happened yet is the likeliest, so that a short run has them all."""
        possible = [(kind, weight, act) for kind, (can, weight, act) in self.events().items() if can]
        weights = [weight if self.happened[kind] else 10 for kind, weight, _ in possible]
        kind, _, act = self.random.choices(possible, weights)[0]
        print(kind)
        act()
        self.happened[kind] += 1
        time.sleep(self.random.choice([0, 0, 0.03, 0.15]))  # For a stream to be due, under way or done.
        if self.random.random() < 0.6:
            self.save()

    def close(self):
        for worker in self.those("frozen"):
            os.kill(worker.pid, signal.SIGCONT)
        for worker in self.workers:
            if worker.handle:
                ray.kill(worker.handle)


@pytest.mark.soak
def test_no_save_or_recovery_goes_back_whatever_befalls_the_workers(cluster, tmp_path, rounds):
    most_events, seconds = rounds((60, 15), (2_000, 230))
    config = SaveConfig(stream_every=0.05, batch_size=2)
    with Checkpointer(tmp_path, keep=1, config=config) as run:
        trainer, end = Trainer(tmp_path, run, seed=rounds(1, 2)), time.monotonic() + seconds
        try:
            for name in NAMES:
                trainer.start(name, restarts=name == NAMES[0])
            kinds = trainer.events().keys()
            for _ in range(most_events):
                trainer.play()
                if time.monotonic() > end and trainer.happened.keys() == kinds:
                    break
            trainer.save()
        finally:
            trainer.close()
    print(f"{trainer.step} saves after {dict(trainer.happened)}")
    assert trainer.happened.keys() == kinds
    assert any(rewind for rewind, _ in trainer.reached.values())
