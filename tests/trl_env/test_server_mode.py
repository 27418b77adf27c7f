"""TRL's real `GRPOTrainer`, the gateway and real vLLM, killed together three steps after a save."""

import json
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
import real_engines
import server_job
from server_job import CUT, SAVED

from rl_checkpoint import Checkpointer, CheckpointError

VLLM = {
    "dtype": "float32",
    "max-model-len": 256,
    "enforce-eager": True,
    "distributed-executor-backend": "uni",
    "logprobs-mode": "processed_logprobs",
}


@contextmanager
def all_three(model, folder, port):
    command = ["-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *real_engines.flags(VLLM)]
    with ExitStack() as stack:
        gateway = stack.enter_context(real_engines.gateway(folder / "store", [f"http://127.0.0.1:{port}"]))
        trainer = stack.enter_context(real_engines.python(server_job.__file__, model, folder, gateway))
        stack.enter_context(real_engines.server(*command, port=port, VLLM_SERVER_DEV_MODE="1"))
        yield trainer, gateway


def long_open_calls(store):
    with suppress(CheckpointError):  # A save has swept what was being read.
        last = Checkpointer(store, read_only=True).restore()
        calls = (*last.prefixes.values(), *last.later.values())
        return [
            call.token_ids.tolist() for call in calls if len(call.token_ids) > 12 and not call.finish_reason
        ]


@pytest.mark.timeout(1200)
def test_the_rollouts_of_unsaved_steps_are_used_again(model, tmp_path):
    port = real_engines.free_port()
    with all_three(model, tmp_path, port) as (trainer, gateway):
        while real_engines.status(gateway)["step"] != CUT:
            assert trainer.poll() is None
            time.sleep(0.1)
        while not (cut := long_open_calls(tmp_path / "store")):
            assert trainer.poll() is None
    with all_three(model, tmp_path, port) as (trainer, gateway):
        assert trainer.wait() == 0
        status = real_engines.status(gateway)
    print(status)

    batches, evaluations = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        for name in ("batches.jsonl", "evaluations.jsonl")
    )
    # The evaluation at the resume's start leaves the calls of the lost step's evaluation alone.
    assert [evaluation["step"] for evaluation in evaluations] == [0, CUT - 1, SAVED, CUT - 1, CUT + 1]
    assert evaluations[3] == evaluations[1]
    assert [batch["step"] for batch in batches] == [*range(CUT), *range(SAVED, CUT + 1)]
    assert batches[CUT:-1] == batches[SAVED:CUT]
    for saved in cut:
        assert [ids[: len(saved)] for ids in batches[-1]["ids"]].count(saved) == 1
    trained = [ids for batch in batches[:SAVED] + batches[CUT:] for ids in batch["ids"] if len(ids) > 4]
    assert len(set(map(tuple, trained))) == len(trained)

    tokens = status["counts"]["tokens"]
    assert tokens["generated"] + tokens["reused"] == sum(
        len(ids) for one in batches[CUT:] + evaluations[2:] for ids in one["ids"]
    )
    assert status["counts"]["calls"] == {"replay": 4 * 4 + 2, "new": 2 + 2}  # Two evaluations are new.
    assert status["upstreams"][0]["fingerprint"] == "compared"
    assert status["catch_up_tokens"] and not (
        status["catch_up_tokens_dropped"] or status["catch_up_steps_left"]
    )
    # TRL compares our log-probs with those of the weights that it trains.
    history = json.loads((tmp_path / "history.json").read_text())
    differences = [row[name] for row in history if (name := "sampling/sampling_logp_difference/max") in row]
    assert len(differences) == CUT + 1 and max(differences) < 0.01
