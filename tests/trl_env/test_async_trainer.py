"""TRL's real asynchronous trainer, the gateway and real vLLM, killed together."""

import json
import os
import signal
import time
from contextlib import ExitStack

import async_job
import numpy as np
import peft
import pytest
import real_engines
import torch
from async_job import MAX_STALENESS, STEPS
from real_engines import count, status

VLLM = {
    "dtype": "bfloat16",
    "max-model-len": 256,
    "enforce-eager": True,
    "distributed-executor-backend": "uni",
    "enable-lora": True,
    "max-loras": MAX_STALENESS + 2,
    "max-lora-rank": 8,
}
TOLERANCE = 0.25
"""vLLM runs in bfloat16 here. A step of training moves the log-probs by several times as much."""
ROUNDING = 0.05
"""By rounding alone, an answer of one token can lie this much closer to nearby weights than to its own."""


def wait_for(condition, trainer):
    while not condition():
        assert trainer.poll() is None
        time.sleep(0.1)


def live(model, folder, life, waits_after, ports, ending):
    """Starts all three. `ending` acts on the trainer once it waits, and then all that is left is killed."""
    with ExitStack() as stack:
        command = ["-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *real_engines.flags(VLLM)]
        switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        upstream = f"http://127.0.0.1:{ports[0]}"
        gateway = stack.enter_context(real_engines.gateway(folder / "store", [upstream], port=ports[1]))
        trainer = stack.enter_context(
            real_engines.python(async_job.__file__, model, folder, gateway, life, waits_after)
        )
        stack.enter_context(real_engines.server(*command, port=ports[0], **switches))
        wait_for((folder / f"waiting-{life}").exists, trainer)
        ending(trainer, gateway)
        return status(gateway)["counts"]


def once_the_unsaved_weights_have_drawn_tokens(trainer, gateway):
    def is_idle():
        before = count(gateway, "tokens", "generated")
        time.sleep(1)
        return count(gateway, "tokens", "generated") == before

    wait_for(is_idle, trainer)


def logprobs_under(model, adapter, rows):
    tuned = peft.PeftModel.from_pretrained(real_engines.load_model(model), adapter)
    found = []
    for row in rows:
        ids, mask = torch.tensor(row["input_ids"]), torch.tensor(row["completion_mask"]).bool()
        every = tuned(ids[None, :-1]).logits[0].log_softmax(1)
        found.append(every.gather(1, ids[1:, None])[:, 0][mask[1:]].numpy())
    return found


@pytest.mark.timeout(1800)
def test_training_finishes_after_three_kills_and_a_preemption(model, tmp_path):
    ports = real_engines.free_port(), real_engines.free_port()

    def exits_with(code, life, number=None):
        def ending(trainer, _):
            if number:
                children = open(f"/proc/{trainer.pid}/task/{trainer.pid}/children").read().split()  # noqa: SIM115
                for pid in (trainer.pid, int(children[-1])):
                    os.kill(pid, number)
            (tmp_path / f"go-on-{life}").touch()
            assert trainer.wait() == code

        return ending

    # Each kill comes one step after a checkpoint. The signal has step 7 saved, which `save_steps` would not.
    lives = [(step, once_the_unsaved_weights_have_drawn_tokens) for step in (1, 3, 5)]
    lives += [(6, exits_with(75, 3, signal.SIGUSR1)), (7, exits_with(0, 4))]
    counts = [live(model, tmp_path, life, step, ports, ending) for life, (step, ending) in enumerate(lives)]
    assert (tmp_path / "run" / "checkpoint-7").exists() and (
        tmp_path / "run" / f"checkpoint-{STEPS}"
    ).exists()
    print(*counts, sep="\n")
    assert all(counted["tokens"]["reused"] for counted in counts[1:])
    assert all(counted["tokens"]["of_lost_weights"] for counted in counts[1:4])

    life_of_step = [1, 1, 2, 2, 3, 3, 3, 4, 4, 4]
    rows = map(json.loads, (tmp_path / "trained.jsonl").read_text().splitlines())
    rows = [row for row in rows if row["life"] == life_of_step[row["step"]]]
    assert {row["step"] for row in rows} == set(range(STEPS))
    answers = [tuple(row["input_ids"]) for row in rows if sum(row["completion_mask"]) > 4]
    assert len(set(answers)) == len(answers)

    def errors(adapters):
        """For each row, how far each token's log-prob is from that under each adapter."""
        expected = [logprobs_under(model, tmp_path / "adapters" / name, rows) for name in adapters]
        drawn = [np.compress(row["completion_mask"], row["old_log_probs"]) for row in rows]
        return [abs(np.stack(under) - given) for given, *under in zip(drawn, *expected, strict=True)]

    kept = errors([f"{life}-{step}" for step, life in enumerate(life_of_step)])
    for row, own, lost in zip(rows, kept, errors(["0-1", "1-3", "2-5"]), strict=True):
        fresh_enough = own[max(0, row["step"] - MAX_STALENESS) : row["step"] + 1]
        assert fresh_enough.min(0).max() < TOLERANCE
        # Training step 1 again on the same rollouts can give the very weights that were lost.
        assert own.min(0).sum() <= lost.sum(1).min() + ROUNDING
    assert np.mean([own.max(0).mean() for own in kept]) > 2 * TOLERANCE
