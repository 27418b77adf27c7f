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
from async_job import MAX_STALENESS, SAVED, STEPS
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
KILLED, PREEMPTED = 15, 12
"""The first life is killed before it trains step 15. The second has a signal, and saves step 12."""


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
        return status(gateway)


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
def test_it_catches_up_after_a_kill_and_a_preemption(model, tmp_path):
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

    lives = [
        (KILLED, once_the_unsaved_weights_have_drawn_tokens),
        (PREEMPTED - 1, exits_with(75, 1, signal.SIGUSR1)),
        (PREEMPTED, exits_with(0, 2)),
    ]
    _, second, third = (
        live(model, tmp_path, life, step, ports, end) for life, (step, end) in enumerate(lives)
    )
    print(second, third, sep="\n")
    assert all((tmp_path / "run" / f"checkpoint-{step}").exists() for step in (SAVED, PREEMPTED, STEPS))
    assert (second["catch_up_steps_left"], third["catch_up_steps_left"]) == (KILLED - PREEMPTED, 0)
    for life in (second, third):
        assert life["catch_up_tokens"] and not life["catch_up_tokens_dropped"]

    every = [json.loads(line) for line in (tmp_path / "trained.jsonl").read_text().splitlines()]
    rows = [row for row in every if row["life"] == (row["step"] >= SAVED) + (row["step"] >= PREEMPTED)]
    assert {row["step"] for row in rows} == set(range(STEPS))
    answers = [tuple(row["input_ids"]) for row in rows if sum(row["completion_mask"]) > 4]
    assert len(set(answers)) == len(answers)
    # TRL skips the rest of a group that a checkpoint has trained in part, and its batches shift a little.
    lost = {tuple(row["input_ids"]) for row in every if row["life"] == 0 and row["step"] >= SAVED}
    again = lost.intersection(tuple(row["input_ids"]) for row in rows if row["life"])
    print(f"{len(again)} of the {len(lost)} rollouts of the lost steps were trained again")
    assert len(again) >= 0.75 * len(lost)

    # Each rollout is of an adapter whose step is fresh enough, in whichever life it was drawn.
    resumed = [row for row in rows if row["life"]]
    adapters = {path: int(path.name.split("-")[1]) for path in (tmp_path / "adapters").iterdir()}
    expected = {path: logprobs_under(model, path, resumed) for path in adapters}
    spreads = []
    for at, row in enumerate(resumed):
        drawn = np.compress(row["completion_mask"], row["old_log_probs"])
        errors = {path: abs(under[at] - drawn) for path, under in expected.items()}
        fresh = [errors[path] for path, step in adapters.items() if 0 <= row["step"] - step <= MAX_STALENESS]
        assert np.min(fresh, 0).max() < TOLERANCE
        spreads.append(np.max(list(errors.values()), 0).mean())
    assert np.mean(spreads) > 2 * TOLERANCE
