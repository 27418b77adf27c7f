"""TRL's `GRPOTrainer` with `use_vllm`, killed in mid-rollout and resumed."""

import json
import signal
from contextlib import nullcontext

import pytest
import real_engines
import sync_job

VLLM = {
    "dtype": "float32",
    "max-model-len": 256,
    "enforce-eager": True,
    "distributed-executor-backend": "uni",
    "logprobs-mode": "processed_logprobs",
}


def kill_and_resume(model, folder, open_gateway):
    for dies, ending in (("yes", -signal.SIGKILL), ("", 0)):
        with open_gateway() as url, real_engines.python(sync_job.__file__, model, folder, url, dies) as job:
            assert job.wait() == ending
    batches = [json.loads(line) for line in (folder / "batches.jsonl").read_text().splitlines()]
    assert [batch["step"] for batch in batches] == [0, 1, 2]
    for saved in json.loads((folder / "saved.json").read_text()):
        assert [ids[: len(saved)] for ids in batches[1]["ids"]].count(saved) == 1
    history = json.loads((folder / "history.json").read_text())
    # TRL compares our log-probs with those of the weights that it trains.
    differences = [row[name] for row in history if (name := "sampling/sampling_logp_difference/max") in row]
    assert len(differences) == 3 and max(differences) < 0.01


def test_colocated(model, tmp_path):
    kill_and_resume(model, tmp_path, lambda: nullcontext(""))


@pytest.mark.timeout(900)
def test_in_server_mode(model, tmp_path):
    command = ["-m", "vllm.entrypoints.openai.api_server", f"--model={model}", *real_engines.flags(VLLM)]
    with real_engines.server(*command, VLLM_SERVER_DEV_MODE="1") as root:
        kill_and_resume(model, tmp_path, lambda: real_engines.gateway(tmp_path / "store", [root]))
