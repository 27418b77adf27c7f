"""Workers that decode without a pause, and a trainer that keeps the books."""

import os
import time

import ray
from workload import lengths, tokens_of

from rl_checkpoint.cluster import CaptureActor

LENGTH = 400


class Decoder(CaptureActor):
    def pid(self):
        return os.getpid()

    def begin(self, call_ids):
        for call_id in call_ids:
            self.capture.begin(call_id, [1, 2, 3], max_new_tokens=LENGTH)

    def step(self):
        """One token for each open call. False if there is none."""
        prefixes = [self.capture.prefix(call_id) for call_id in self.capture.calls()]
        for prefix in prefixes:
            if prefix.remaining:
                at = len(prefix.token_ids)
                reason = "length" if prefix.remaining == 1 else None
                self.capture.append(
                    prefix.call_id, *tokens_of(prefix.call_id, at, at + 1), finish_reason=reason
                )
        return any(prefix.remaining for prefix in prefixes)

    def decode(self, hurry):
        """Keeps the actor's one thread until `hurry` exists, and then until all is finished."""
        while not os.path.exists(hurry):
            self.step()
            time.sleep(0.1)
        while self.step():
            pass

    def finished(self):
        prefixes = {call_id: self.capture.prefix(call_id) for call_id in self.capture.calls()}
        assert all(prefix.finish_reason == "length" for prefix in prefixes.values())
        return lengths(prefixes)

    def metrics(self):
        return self.capture.metrics()

    def calls(self):
        return self.capture.calls()


def start(run, names, actor=Decoder, **options):
    remote = ray.remote(actor).options(num_cpus=0, memory=1, **options)
    return {name: remote.remote(run.capture_spec(name)) for name in names}


def until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def finish_all(workers, hurry, call_ids):
    """Every call must end on exactly one worker, with the right tokens."""
    hurry.touch()
    ray.get([worker.decode.remote(hurry) for worker in workers])
    finished = ray.get([worker.finished.remote() for worker in workers])
    assert sorted(call_id for calls in finished for call_id in calls) == sorted(call_ids)
    assert {length for calls in finished for length in calls.values()} == {LENGTH}
