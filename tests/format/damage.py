"""A store with a known history, ways to damage it, and a judge of what comes back."""

import re
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_checkpoint import UNCHANGED, Batch, Checkpointer, CheckpointError, DamagedError, SaveConfig
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.testing import ManualClock

KINDS = ("batch", "manifest", "opening", "state", "id")
HARMS = ("flip", "truncate", "extend", "zero", "delete", "swap")
STEPS = (1, 2, 3, 4)


def open_run(store, **arguments):
    return Checkpointer(store, keep=3, config=SaveConfig(batch_size=3), clock=ManualClock(), **arguments)


def restored(run, read_only, step=None):
    return run.restore([] if read_only else [run.capture("new")], step)


def look(store, step=None):
    return open_run(store, read_only=True).restore(step=step)


def offered(error):
    """The steps that an error says can still be restored."""
    found = re.search(r"can still be restored, with restore\(step=\.\.\.\): ([\d, ]+)$", str(error))
    return [int(step) for step in found[1].split(",")] if found else []


def grow(capture, step):
    random = np.random.default_rng(step)
    if step > 1:
        capture.release(f"{step - 1}/2")
    for sibling in range(3):
        capture.begin(f"{step}/{sibling}", [step] * 5, max_new_tokens=99, sampling={"seed": sibling})
    for call_id in capture.calls():
        if capture.prefix(call_id).finish_reason is None:
            routes = {"routes": random.integers(64, size=(3, 2), dtype=np.int16)}
            capture.append(call_id, random.integers(2**32, size=3), -random.random(3), step, routes)
            capture.append_context(call_id, [7], metadata={"turn": step})
    if step > 1:
        capture.finish(f"{step - 1}/1", "stop")


@dataclass
class Known:
    """Four steps of two epochs, of which three are kept."""

    store: Path
    prefixes: dict
    """Step to what the capture held."""
    manifests: dict

    @classmethod
    def build(cls, store):
        prefixes, manifests = {}, {}
        for steps in (STEPS[:3], STEPS[3:]):
            with open_run(store) as run:
                capture = run.capture("old")
                run.restore([capture])
                for step in steps:
                    grow(capture, step)
                    run.save(step, [capture], state={"model": torch.full([4], step), "cursor": step})
                    prefixes[step] = {call_id: capture.prefix(call_id) for call_id in capture.calls()}
                    manifests[step] = Manifest.from_bytes(max((store / "manifests").iterdir()).read_bytes())
        return cls(store, prefixes, manifests)

    def __post_init__(self):
        self.starts = {
            (path.name, record.call_id): record.start
            for path in (self.store / "batches").iterdir()
            for record in Batch.from_bytes(path.read_bytes()).records
        }

    def copy(self, to):
        return shutil.copytree(self.store, to)

    def manifest_path(self, store, step):
        return store / "manifests" / f"{self.manifests[step].number:012d}"

    def files_needed(self, step):
        """Without any of these, the step cannot be restored at all."""
        state = [file.name for file in self.manifests[step].state.values()]
        return {self.manifest_path(self.store, step).name, *state}

    def expected(self, step, harmed):
        """Each call as it was before its first harmed record, and the calls that have such a record."""
        table, prefixes, hit = self.manifests[step].table, dict(self.prefixes[step]), set()
        for row, call_id in enumerate(table.call_ids):
            chain = [table.keys[at] for at in table.links[table.bounds[row] : table.bounds[row + 1]]]
            if key := next((key for key in chain if key in harmed), None):
                hit.add(call_id)
                del prefixes[call_id]
                if key != chain[0]:
                    earlier = (calls[call_id] for calls in self.prefixes.values() if call_id in calls)
                    length = self.starts[key, call_id]
                    prefixes[call_id] = next(one for one in earlier if len(one.token_ids) == length)
        return prefixes, hit

    def check(self, checkpoint, step, harmed):
        prefixes, hit = self.expected(step, harmed)
        assert checkpoint is not None, "a silent empty start"
        assert checkpoint.step == step, "a silently older start"
        assert (dict(checkpoint.prefixes.items()), set(checkpoint.problems)) == (prefixes, hit)
        assert all(any(name in problem for name in harmed) for problem in checkpoint.problems.values())
        assert (checkpoint.state["model"].tolist(), checkpoint.state["cursor"]) == ([step] * 4, step)

    def check_step(self, store, step, harmed):
        if harmed & self.files_needed(step):
            with pytest.raises(CheckpointError, match="can still be restored"):
                look(store, step)
        else:
            self.check(look(store, step), step, harmed)

    def judge(self, store, harmed, read_only):
        """Restore the newest step, or else one that the error offers. A writer then heals the store."""
        with open_run(store, read_only=read_only) as run:
            captures = [] if read_only else [run.capture("new")]
            try:
                last = run.restore(captures)
            except DamagedError as error:
                assert any(name in str(error) for name in harmed)
                whole = [step for step in STEPS[1:] if not harmed & self.files_needed(step)]
                steps = [step for step in offered(error) if step in whole]
                assert set(steps) >= {step for step in whole if not self.expected(step, harmed)[1]}
                for step in offered(error) if read_only else ():
                    self.check_step(store, step, harmed)
                last, outcome = run.restore(captures, steps[-1]), "error"
                self.check(last, steps[-1], harmed)
            else:
                outcome = "named problem" if last.problems else "exact"
                self.check(last, STEPS[-1], harmed)
                for step in STEPS[1:-1] if read_only else ():
                    self.check_step(store, step, harmed)
            if captures:
                heal(store, run, *captures)
        return outcome


def heal(store, run, capture):
    for call_id in capture.calls():
        if capture.prefix(call_id).finish_reason is None:
            capture.append(call_id, [1], [-1.0])
    run.save(9, [capture], state={"model": UNCHANGED})
    healed = look(store)
    assert (healed.step, healed.problems) == (9, {})
    assert healed.prefixes == {call_id: capture.prefix(call_id) for call_id in capture.calls()}


def files_by_kind(store):
    files = defaultdict(list)
    for path in sorted(store.glob("*/*")):
        kind = {"batches": "batch", "manifests": "manifest"}.get(path.parent.name, path.parent.name)
        files["opening" if path.read_bytes().startswith(b"OPEN") else kind].append(path)
    return files


def harm(path, how, other, random):
    """Damage a file, and give the names of those that changed. Only a swap touches `other`."""
    before = {file: file.read_bytes() for file in (path, other)}
    data = bytearray(before[path])
    # Half of the damage goes to the frame's ends, which uniform places would seldom meet.
    at = random.choice([random.randrange(-8, 16), random.randrange(2**20)]) % (len(data) or 1)
    if how == "delete":
        path.unlink()
        return {path.name}
    if how == "swap":
        data = before[other]
        other.write_bytes(before[path])
    elif how == "extend" or not data:
        data += random.choice([b"\0", random.randbytes(40), before[path] or b"\n"])
    elif how == "flip":
        data[at] ^= 1 << random.randrange(8)
    elif how == "truncate":
        del data[at:]
    else:
        start = min(random.choice([0, at]), len(data.rstrip(b"\0")) - 1)
        data[start:] = bytes(len(data) - start)
    path.write_bytes(data)
    return {file.name for file, old in before.items() if file.read_bytes() != old}
