"""verl's own dispatch, agent loop, queue, save and resume, wired as the docs say. No weights are trained."""

import dataclasses
import shutil
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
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

from rl_checkpoint import Checkpointer, StorageError, open_sink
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
        trainer.agent_loop_manager._run.close()
        tq.close()


def submit(trainer, *uids):
    """Uids with the same first letter have the same prompt."""
    prompts = [[{"role": "user", "content": f"Say {uid[0]}"}] for uid in uids]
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


def stored(config, step=None, part="prefixes"):
    """The tokens of each call, by `uid/session/turn`."""
    store = Path(config.trainer.default_local_dir, "rollouts")
    sink = open_sink(tokens) if (tokens := store.with_name("rollout_tokens")).exists() else None
    with Checkpointer(store, sink=sink, read_only=True) as run:
        calls = getattr(run.restore(step=step), part)
        return {key.split("-")[-1]: prefix.token_ids.tolist() for key, prefix in calls.items()}


def responses(uid):
    keys = [f"{uid}_{session}_0" for session in (0, 1)]
    return [tq.kv_batch_get(keys=[key], partition_id="train")["responses"][0].tolist() for key in keys]


def finished():
    return set(statuses().values()) == {"finished"}


@pytest.mark.timeout(480)
def test_a_resumed_trainer_continues_every_sibling_on_whichever_worker_gets_it(config, servers, tmp_path):
    servers.script(0, ([20, 21], "completed"), ([30, 31, 32], "aborted"), ([40] * 5, "aborted"))
    with job(config, servers) as trainer:
        submit(trainer, "a", "b")
        until(lambda: len(servers.seen()) == 6)
        trainer._save_checkpoint()
    before = stored(config)
    assert sorted(before) == ["a/0/0", "a/1/0", "b/0/0", "b/1/0"]
    assert sorted(map(len, before.values())) == [0, 2, 3, 5]

    servers.script(1, *[([50] * 3, "completed")] * 5)
    config.actor_rollout_ref.rollout.agent.num_workers = 2
    with job(config, servers) as trainer:
        until(finished)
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
        trainer._save_checkpoint()
    assert sorted(stored(config)) == ["b/0/0", "b/1/0", "c/0/0", "c/1/0"]
    assert stored(config, part="later") == {}

    # A job that writes a folder anew, and dies before the callback, leaves rollouts of other weights with it.
    first = tmp_path / "run" / "global_step_1"
    (first / "transfer_queue" / "written_anew").write_text("1")
    config.trainer.resume_mode, config.trainer.resume_from_path = "resume_path", str(first)
    config.actor_rollout_ref.rollout.agent.num_workers = 1
    servers.script(1, *[([60], "completed")] * 4)
    with job(config, servers):
        until(finished)
        assert responses("a") == responses("b") == [[60], [60]]


@pytest.mark.timeout(480)
@pytest.mark.parametrize("is_shared", [True, False])
def test_what_the_saved_weights_generate_later_is_kept_and_trained_once(config, servers, is_shared, caplog):
    """The prompt `b` is drawn after the checkpoint, under another uid each time."""

    def streamed():
        return sorted(stored(config, part="later").values())

    # A file that the workers do not find shows that they lack the driver's disk.
    elsewhere = mock.Mock(NamedTemporaryFile=lambda dir: nullcontext(SimpleNamespace(name=f"{dir}/absent")))
    with nullcontext() if is_shared else mock.patch.object(verl, "tempfile", elsewhere):
        servers.script(0)
        with job(config, servers) as trainer:
            trainer._save_checkpoint()
            servers.script(1, ([20, 21], "completed"), ([30, 31, 32], "aborted"))
            submit(trainer, "b1")
            until(lambda: streamed() == [[20, 21], [30, 31, 32]] and len(servers.seen()) == 3)
            servers.script(2, *[([70], "completed")] * 2)  # These weights are never saved.
            submit(trainer, "c1")
            until(lambda: statuses()["c1"] == "finished")
            workers = trainer.agent_loop_manager.agent_loop_workers
            until(lambda: not trainer.agent_loop_manager._run.metrics(workers)["unsaved_tokens"])
    assert ("pass through this node" in caplog.text) != is_shared

    servers.script(1, *[([50], "completed")] * 5)
    with job(config, servers) as trainer:
        submit(trainer, "b2", "b3", "c2")
        until(finished)
        assert sorted(responses("b2")) == [[20, 21], [30, 31, 32, 50]]
        assert responses("b3") == responses("c2") == [[50], [50]]


@pytest.mark.timeout(480)
def test_rollouts_that_release_0_1_0_saved_are_continued_and_a_failed_save_only_warns(
    config, servers, tmp_path, caplog
):
    servers.script(0, ([20, 21], "aborted"), ([30], "aborted"))
    with job(config, servers) as trainer:
        submit(trainer, "a")
        until(lambda: len(servers.seen()) == 4)
        trainer._save_checkpoint()
    folder = tmp_path / "run" / "global_step_1"
    with (
        Checkpointer(folder.parent / "rollouts", read_only=True) as new,
        Checkpointer(folder / "rollouts") as old,
    ):
        capture = old.capture("verl")
        for call_id, prefix in new.restore().prefixes.items():
            capture.resume(dataclasses.replace(prefix, call_id=call_id.split("-")[-1]))
        old.save(1, [capture], state={"queue": verl._queue_digest(folder)})
    shutil.rmtree(folder.parent / "rollouts")

    servers.script(1, *[([50], "completed")] * 2)
    with job(config, servers) as trainer:
        until(finished)
        assert sorted(responses("a")) == [[20, 21, 50], [30, 50]]
        with mock.patch.object(Checkpointer, "save", side_effect=StorageError("the disk is gone")):
            trainer._save_checkpoint()
    assert "step 2 will generate its rollouts in flight anew: the disk is gone" in caplog.text


def test_a_store_that_cannot_be_written_is_an_error_at_the_start(config, tmp_path):
    (tmp_path / "run").write_text("")
    manager = RolloutManager(config, verl.FullyAsyncLLMServerClient(config))
    manager.agent_loop_workers = []
    with pytest.raises(OSError, match="rollouts"):
        manager._start()


def test_half_of_the_wiring_is_an_error(config, tmp_path):
    with pytest.raises(ValueError, match="colocate_async or separate_async"):
        RolloutManager(config, LLMServerClient(config))
    with pytest.raises(ValueError, match="agent_loop_manager_class"):
        verl.RolloutCallback(config).on_save(mock.Mock(), 1, str(tmp_path))
    config.trainer.checkpoint_callback_class = None
    with pytest.raises(ValueError, match="checkpoint_callback_class"):
        RolloutManager(config, verl.FullyAsyncLLMServerClient(config))
