"""What the callback reports in the cases that a short run of SkyRL's trainers does not meet."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import skyrl_job
from skyrl.backends.skyrl_train.inference_servers.setup import build_new_inference_client
from skyrl_gym.envs.registration import EnvSpec, registry

from rl_checkpoint.checkpoint.identity import changed_parts, parts_of
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import GatewayClient
from rl_checkpoint.trainers.skyrl import SkyRLCallback, identity_of

ROOT = "http://127.0.0.1:8100"


class Trainer:
    generator = None

    def __init__(self, folder, step=0, addresses=(ROOT,), *, is_async=False, **settings):
        self.cfg = skyrl_job.config("m", ROOT, addresses, **{"trainer.ckpt_path": str(folder)} | settings)
        self.inference_engine_client, _ = build_new_inference_client(self.cfg, None)
        self.global_step, self.callback = step, SkyRLCallback()
        if is_async:
            self.async_train_dataloader = SimpleNamespace(
                get_next_non_consumed_data=asyncio.sleep, get_consumed_uids_list=list
            )

    def fire(self, event, **fields):
        getattr(self.callback, event)(self, SimpleNamespace(**fields), None)
        return self

    def step(self):
        self.global_step += 1
        self.fire("on_step_end")
        self.inference_engine_client.increment_weight_version()
        self.fire("on_log")

    def save_checkpoints(self):
        (folder := Path(self.cfg.trainer.ckpt_path, f"global_step_{self.global_step}")).mkdir(exist_ok=True)
        return str(folder)

    def save(self):
        self.fire("on_save", ckpt_path=self.save_checkpoints())


@pytest.fixture
def reports(monkeypatch):
    def ask(_, what, body):
        told.append({"what": what} | json.loads(body))
        return {"calls": 0, "catch_up_steps_left": 0}

    told = []
    monkeypatch.setattr(GatewayClient, "_request", ask)
    return told


def test_weights_that_would_go_around_the_gateway_are_refused(tmp_path, reports):
    with pytest.raises(InvalidValueError, match="81000 would go around"):
        Trainer(tmp_path, addresses=[f"{ROOT}/workers/a", f"{ROOT}0"]).fire("on_train_start")
    assert not reports


def test_a_save_in_the_middle_of_a_step_is_reported_and_restored_as_the_step_before(tmp_path, reports):
    """The asynchronous trainer does that when an epoch runs out of prompts, and at its end."""
    trainer = Trainer(tmp_path, is_async=True).fire("on_train_start")
    trainer.step()
    trainer.global_step += 1
    trainer.save()
    Trainer(tmp_path, step=2, is_async=True).fire("on_train_start")
    saved, restored = reports[-2:]
    assert (saved["step"], saved["checkpoint"]) == (restored["step"], restored["checkpoint"])
    assert saved["step"] == 1


def test_a_checkpoint_that_is_written_over_loses_its_name_until_that_is_reported(tmp_path, reports):
    trainer = Trainer(tmp_path).fire("on_train_start")
    trainer.step()
    trainer.save()
    trainer.save_checkpoints()
    Trainer(tmp_path, step=1).fire("on_train_start")
    assert reports[-2]["checkpoint"] != reports[-1]["checkpoint"]


@pytest.mark.parametrize(("is_async", "told"), [(False, ["serving", "saved"]), (True, ["saved"])])
def test_without_call_ids_only_the_synchronous_trainer_reports_steps(tmp_path, reports, is_async, told):
    trainer = Trainer(tmp_path, is_async=is_async).fire("on_train_start")
    trainer.step()
    trainer.save()
    assert [report["what"] for report in reports[1:]] == told
    assert not any("trained" in report for report in reports)


def test_the_identity_has_what_can_change_the_weights(tmp_path, monkeypatch):
    def changes(**settings):
        return changed_parts(first, parts_of(identity_of(Trainer(tmp_path / "moved", **settings))))

    first = parts_of(identity_of(Trainer(tmp_path)))
    assert changes(**{"trainer.epochs": 9, "trainer.eval_interval": 1, "trainer.run_name": "other"}) == []
    assert changes(**{"trainer.seed": 1}) == ["trainer.seed"]
    assert "trainer.epochs" in changes(**{"trainer.policy.optimizer_config.scheduler": "cosine"})
    monkeypatch.setitem(registry, "parity", EnvSpec("parity", "skyrl_job:Parity"))
    assert changes() == ["environments"]
    assert "the source of skyrl_job" in parts_of(identity_of(Trainer(tmp_path)))
