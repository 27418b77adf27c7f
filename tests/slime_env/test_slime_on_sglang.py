"""slime's train.py, with the gateway as its router, on two real SGLang servers. No request has a seed."""

import json
import os
import signal
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import real_engines
import sglang_setup
import torch
from real_engines import Servers, count, status
from slime_on_cpu import ADMIN_KEY
from tiny_llama import save_byte_tokenizer

HERE = Path(__file__).parent
PROMPTS, SAMPLES, TOKENS = 2, 2, 100
SAVED, LOST, END = 4, 7, 8
"""The job saves step 4, and is killed while the weights of step 7 generate."""
SERVER = {"admin-api-key": ADMIN_KEY, "enable-return-routed-experts": None}


class Run:
    """One start of the servers, the gateway and slime. `shared` has what the job writes down."""

    def __init__(self, stack, folder, name):
        self.folder, self.shared = folder, folder / name
        self.shared.mkdir()
        self.servers = stack.enter_context(
            Servers(lambda port=None: sglang_setup.serve(folder / "model", SERVER, port))
        )
        self.servers.start({}, {})
        self.gateway = stack.enter_context(real_engines.gateway(folder / "store", []))
        self._stack = stack

    def start_job(self):
        folder = self.folder
        settings = {
            "sglang-router-ip": "127.0.0.1",
            "sglang-router-port": urlsplit(self.gateway).port,
            "data-source-path": "rl_checkpoint.trainers.slime.DataSource",
            "custom-generate-function-path": "slime_job.generate",
            "custom-rm-path": "slime_job.reward",
            "hf-checkpoint": folder / "model",
            "ref-load": folder / "model",
            "load": folder / "checkpoints",
            "save": folder / "checkpoints",
            "save-interval": SAVED,
            "prompt-data": folder / "prompts.jsonl",
            "rollout-shuffle": True,
            "num-rollout": END,
            "rollout-batch-size": PROMPTS,
            "n-samples-per-prompt": SAMPLES,
            "num-steps-per-rollout": 1,
            "rollout-max-response-len": TOKENS,
            "update-weight-transport": "disk",
            "update-weight-disk-dir": self.shared / "pushed",
            "dump-details": self.shared,
        }
        # Ray's sockets need a short path.
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        path = os.pathsep.join(map(str, [HERE / "on_cpu", HERE, os.environ["PYTHONPATH"]]))
        flags = [*real_engines.flags(settings), "--rollout-external-engine-addrs", *self.servers.roots]
        variables = {"PYTHONPATH": path, "TMPDIR": scratch, "SLIME_HOST_IP": "127.0.0.1"}
        self.job = self._stack.enter_context(real_engines.python(HERE / "slime_job.py", *flags, **variables))
        self._stack.callback(kill_with_children, psutil.Process(self.job.pid))

    def until(self, condition):
        while not (value := condition()):
            assert self.job.poll() is None
            time.sleep(0.01)
        return value

    def hold_training(self, *rollout_ids):
        for rollout_id in rollout_ids:
            (self.shared / f"hold-{rollout_id}").touch()

    def until_training(self, rollout_id):
        self.until((self.shared / f"training-{rollout_id}").exists)

    def go_on_for(self, rollout_id, tokens):
        """Lets that rollout's training end, and waits until the next rollout has so many tokens."""
        target = count(self.gateway, "tokens", "generated") + tokens
        (self.shared / f"hold-{rollout_id}").unlink()
        self.until(lambda: count(self.gateway, "tokens", "generated") >= target)

    def samples(self, rollout_id):
        samples = torch.load(self.shared / f"rollout_data/{rollout_id}.pt", weights_only=False)["samples"]
        assert len(samples) == PROMPTS * SAMPLES
        return sorted(samples, key=lambda sample: sample["tokens"])

    def notes(self, rollout_id):
        """The gateway's field of each of that rollout's replies. They come one rollout after another."""
        replies = list(map(json.loads, (self.shared / "replies.jsonl").read_text().splitlines()))
        first = min(int(path.stem) for path in self.shared.glob("rollout_data/*.pt"))
        return replies[(rollout_id - first) * PROMPTS * SAMPLES :][: PROMPTS * SAMPLES]

    def error(self, sample, step):
        """How far a sample's log-probs lie from those that the weights of this step give."""
        ids, length = torch.tensor(sample["tokens"]), sample["response_length"]
        logits = real_engines.load_model(self.shared / f"step-{step}")(ids[None, :-1]).logits[0, -length:]
        expected = logits.log_softmax(1)[range(length), ids[-length:]].numpy()
        return np.abs(expected - sample["rollout_log_probs"]).max()


def kill_with_children(*roots):
    """All are stopped first, so that none sees another die."""
    processes = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += [root, *root.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextmanager
def started(folder, name):
    with ExitStack() as stack:
        yield Run(stack, folder, name)


def workers(gateway):
    with urllib.request.urlopen(f"{gateway}/workers") as response:
        return sorted(worker["url"] for worker in json.load(response)["workers"])


@pytest.mark.timeout(1500)
def test_a_job_outlives_a_server_and_catches_up_after_everything_is_killed(tmp_path):
    save_byte_tokenizer(real_engines.make_model(tmp_path / "model", 0, experts=False))
    # With six prompts, each comes again in every third rollout.
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"input": "Task {at}:"}}\n' for at in range(6)))

    others = set(psutil.Process().children())
    with started(tmp_path, "first") as first:
        first.hold_training(SAVED, SAVED + 1, LOST - 1)
        first.start_job()
        first.until_training(SAVED)
        assert workers(first.gateway) == sorted(first.servers.roots)

        # A server dies in mid-answer. It is back, with its first weights, for the next push.
        first.go_on_for(SAVED, 20)
        busy = first.until(lambda: [one for one in status(first.gateway)["upstreams"] if one["requests"]])
        first.servers.kill(victim := max(busy, key=lambda one: one["requests"])["url"])
        first.until(lambda: len(first.notes(SAVED + 1)) == PROMPTS * SAMPLES)
        assert count(first.gateway, "continuations", "") > 0
        first.servers.start({"port": urlsplit(victim).port})
        (first.shared / f"hold-{SAVED + 1}").unlink()

        first.until_training(LOST - 1)
        assert [one["state"] for one in status(first.gateway)["upstreams"]] == ["serving"] * 2
        first.go_on_for(LOST - 1, 100)
        before = status(first.gateway)
        kill_with_children(*set(psutil.Process().children()) - others)
        assert first.job.wait() == -signal.SIGKILL
        old_roots = first.servers.roots
    assert (before["saved_step"], before["step"]) == (SAVED, LOST)
    assert len(first.notes(LOST)) < PROMPTS * SAMPLES

    with started(tmp_path, "second") as second:
        assert not set(old_roots) & set(second.servers.roots)
        second.start_job()
        assert second.job.wait() == 0
        after = status(second.gateway)
        assert workers(second.gateway) == sorted(second.servers.roots)
    assert (after["saved_step"], after["catch_up_steps_left"], after["catch_up_tokens_dropped"]) == (
        END,
        0,
        0,
    )

    for step in range(SAVED, LOST):
        for old, new in zip(first.samples(step), second.samples(step), strict=True):
            for name in ("tokens", "response", "rollout_log_probs", "status", "reward"):
                assert new[name] == old[name]
        assert all(note["reused_tokens"] == len(note["ids"]) for note in second.notes(step))
    assert any(0 < note["reused_tokens"] < len(note["ids"]) for note in second.notes(LOST))
    new_tokens = sum(len(note["ids"]) - note["reused_tokens"] for note in second.notes(LOST))
    assert after["counts"]["tokens"]["generated"] == new_tokens

    for run, steps in ((first, range(LOST)), (second, range(SAVED, END))):
        versions = []
        for step in steps:
            for sample in run.samples(step):
                assert run.error(sample, step) < 2e-3
            other = step + 1 if step == steps[0] else step - 1
            assert max(run.error(sample, other) for sample in run.samples(step)) > 0.1
            assert {note["age"] for note in run.notes(step)} == {0}
            versions.append({span["version"] for note in run.notes(step) for span in note["versions"]})
        # A step has one number, but for the saved one, whose stored tokens keep theirs.
        assert all(len(some) == 1 for some in versions) and len(set.union(*versions)) == len(steps)
    answers = [tuple(note["ids"]) for step in range(SAVED) for note in first.notes(step)]
    answers += [tuple(note["ids"]) for step in range(SAVED, END) for note in second.notes(step)]
    long = [answer for answer in answers if len(answer) > 8]
    assert len(set(long)) == len(long)
