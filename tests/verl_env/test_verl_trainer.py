"""verl's own dispatch, agent loop, queue, save and resume, wired as the docs say. No weights are trained."""

import shutil
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import ray
import torch
import transfer_queue as tq
import transformers
from omegaconf import OmegaConf
from stand_in import verl_config
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1 import PPOTrainerColocateAsync
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient, LLMServerManager

from rl_checkpoint import Checkpointer
from rl_checkpoint.trainers import verl
from rl_checkpoint.trainers.verl import RolloutManager

WIRING = [
    "trainer.v1.trainer_mode=colocate_async",
    "trainer.checkpoint_callback_class=rl_checkpoint.trainers.verl.RolloutCallback",
    "+actor_rollout_ref.rollout.agent.agent_loop_manager_class=rl_checkpoint.trainers.verl.RolloutManager",
]


@pytest.fixture
def config(tmp_path):
    name, model = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model"
    for part in (transformers.AutoTokenizer, transformers.AutoConfig):
        part.from_pretrained(name, local_files_only=True).save_pretrained(model)
    config = verl_config(
        *WIRING,
        f"actor_rollout_ref.model.path={model}",
        f"trainer.default_local_dir={tmp_path / 'run'}",
        "algorithm.adv_estimator=grpo",
        "data.max_response_length=8",
        "actor_rollout_ref.rollout.n=2",
        "actor_rollout_ref.rollout.calculate_log_probs=True",
        "actor_rollout_ref.rollout.agent.num_workers=1",
        "transfer_queue.enable=True",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    )
    OmegaConf.resolve(config)
    return config


@contextmanager
def job(config, servers):
    """At the end its workers are killed, and its queue is gone."""
    tq.init(config.transfer_queue)
    runner = TaskRunnerV1.__ray_actor_class__()
    runner.config, trainer = config, PPOTrainerColocateAsync(config)
    trainer.actor_rollout_wg = mock.Mock()
    trainer.train_dataloader = mock.Mock(state_dict=dict)
    trainer.reward_loop_manager = mock.Mock(reward_loop_worker_handles=None)
    trainer.llm_server_manager = LLMServerManager.__new__(LLMServerManager)
    trainer.llm_server_manager.config = config
    trainer.llm_server_manager.global_load_balancer = servers.balancer
    trainer._load_checkpoint()
    runner.trainer = trainer
    runner.init_agent_loop_manager()
    trainer.agent_loop_manager = runner.agent_loop_manager
    trainer.global_steps += 1
    try:
        trainer._reissue_inflight_prompts()
        yield trainer
    finally:
        for worker in trainer.agent_loop_manager.agent_loop_workers:
            ray.kill(worker)
        tq.close()


def submit(trainer, *uids):
    prompts = [[{"role": "user", "content": f"Say {uid}"}] for uid in uids]
    columns = {"uid": list(uids), "raw_prompt": prompts, "index": torch.arange(len(uids))}
    trainer._submit_batch_to_rollout(
        tensordict_utils.get_tensordict(columns, {"global_steps": trainer.global_steps})
    )


def statuses():
    return {key: tag["status"] for key, tag in tq.kv_list("train")["train"].items() if tag.get("is_prompt")}


def until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert "failure" not in statuses().values() and time.monotonic() < deadline
        time.sleep(0.1)


def saved(folder):
    with Checkpointer(folder / "rollouts", read_only=True) as run:
        return {key: prefix.token_ids.tolist() for key, prefix in run.restore().prefixes.items()}


@pytest.mark.timeout(480)
def test_a_resumed_trainer_continues_every_sibling_on_whichever_worker_gets_it(config, servers, tmp_path):
    servers.script(0, ([20, 21], "completed"), ([30, 31, 32], "aborted"), ([40] * 5, "aborted"))
    with job(config, servers) as trainer:
        submit(trainer, "a", "b")
        until(lambda: len(servers.seen()) == 6)
        trainer._save_checkpoint()
    first = tmp_path / "run" / "global_step_1"
    before = saved(first)
    assert sorted(before) == ["a/0/0", "a/1/0", "b/0/0", "b/1/0"]
    assert sorted(map(len, before.values())) == [0, 2, 3, 5]

    servers.script(1, *[([50] * 3, "completed")] * 5)
    config.actor_rollout_ref.rollout.agent.num_workers = 2
    with job(config, servers) as trainer:
        until(lambda: set(statuses().values()) == {"finished"})
        assert sorted(params["max_tokens"] for _, params in servers.seen()) == [3, 5, 8]
        assert trainer.global_steps == 2
        assert [tq.kv_list("train")["train"][uid]["global_steps"] for uid in "ab"] == [1, 1]
        for call_id, tokens in before.items():
            key = call_id.replace("/", "_")
            row = tq.kv_batch_get(keys=[key], partition_id="train")
            expected = tokens if tokens == [20, 21] else [*tokens, 50, 50, 50]
            assert row["responses"][0].tolist() == expected
            assert row["rollout_log_probs"][0].tolist() == [-token / 4 for token in expected]
            assert tq.kv_list("train")["train"][key]["min_global_steps"] == (0 if tokens else 1)

        tq.kv_clear(keys=["a"], partition_id="train")  # As the replay buffer does with a sampled group.
        submit(trainer, "c")
        until(lambda: statuses()["c"] == "finished")
        workers = trainer.agent_loop_manager.agent_loop_workers
        assert ray.get([worker.prefixes.remote({"a"}) for worker in workers]) == [[], []]
        trainer._save_checkpoint()
    second = tmp_path / "run" / "global_step_2"
    assert sorted(saved(second)) == ["b/0/0", "b/1/0", "c/0/0", "c/1/0"]

    config.trainer.resume_mode, config.trainer.resume_from_path = "resume_path", str(first)
    assert {prefix.call_id: prefix.token_ids.tolist() for prefix in verl._restore(config.trainer)} == before
    # A job that writes this folder anew, and dies before the callback, leaves another life's rollouts in it.
    shutil.copytree(second / "transfer_queue", first / "transfer_queue", dirs_exist_ok=True)
    assert verl._restore(config.trainer) == []


def test_half_of_the_wiring_is_an_error(config, tmp_path):
    with pytest.raises(ValueError, match="colocate_async or separate_async"):
        RolloutManager(config, LLMServerClient(config))
    with pytest.raises(ValueError, match="agent_loop_manager_class"):
        verl.RolloutCallback(config).on_save(mock.Mock(), 1, str(tmp_path))
    config.trainer.checkpoint_callback_class = None
    with pytest.raises(ValueError, match="checkpoint_callback_class"):
        RolloutManager(config, verl.FullyAsyncLLMServerClient(config))
