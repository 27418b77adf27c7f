"""TRL's `GRPOTrainer` with `use_vllm`, killed in mid-rollout and resumed."""

import json
import signal

import real_engines
import sync_job


def test_colocated(model, tmp_path):
    for dies, ending in (("yes", -signal.SIGKILL), ("", 0)):
        with real_engines.python(sync_job.__file__, model, tmp_path, dies) as job:
            assert job.wait() == ending
    batches = [json.loads(line) for line in (tmp_path / "batches.jsonl").read_text().splitlines()]
    assert [batch["step"] for batch in batches] == [0, 1, 2]
    for saved in json.loads((tmp_path / "saved.json").read_text()):
        assert [ids[: len(saved)] for ids in batches[1]["ids"]].count(saved) == 1
    history = json.loads((tmp_path / "history.json").read_text())
    # TRL compares our log-probs with those of the weights that it trains.
    differences = [row[name] for row in history if (name := "sampling/sampling_logp_difference/max") in row]
    assert len(differences) == 3 and max(differences) < 0.01
