"""verl's own dispatch, agent loop, queue, save and resume, wired as the docs say. No weights are trained."""

import copy
import dataclasses
import shutil
import time
import uuid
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
from stand_in import FIRST_PLANNED, verl_config
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1 import PPOTrainerColocateAsync
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient, LLMServerManager

from rl_checkpoint import Checkpointer, StorageError, open_sink
from rl_checkpoint.checkpoint.identity import parts_of
from rl_checkpoint.trainers import verl, verl_job
from rl_checkpoint.trainers.verl import RolloutManager

WIRING = [
    "trainer.v1.trainer_mode=colocate_async",
    "trainer.checkpoint_callback_class=rl_checkpoint.trainers.verl.RolloutCallback",
    "+actor_rollout_ref.rollout.agent.agent_loop_manager_class=rl_checkpoint.trainers.verl.RolloutManager",
]


@pytest.fixture
def config(tmp_path):
    return config_in(tmp_path)


def config_in(tmp_path):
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
        if timer := trainer.agent_loop_manager._timer:
            timer.cancel()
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
        old.save(1, [capture], state={"queue": verl_job.queue_digest(folder)})
    shutil.rmtree(folder.parent / "rollouts")

    servers.script(1, *[([50], "completed")] * 2)
    with job(config, servers) as trainer:
        until(finished)
        assert sorted(responses("a")) == [[20, 21, 50], [30, 50]]
        with mock.patch.object(Checkpointer, "save", side_effect=StorageError("the disk is gone")):
            trainer._save_checkpoint()
    assert "step 2 will generate its rollouts in flight anew: the disk is gone" in caplog.text


def halves(uid):
    """The life and the version that drew each half of this prompt's answers, which are alike."""
    (answer,) = {tuple(ids) for ids in responses(uid)}
    return [divmod(token - FIRST_PLANNED, 100) for token in answer[::2]]


def train(config, servers, life, *, killed_in, saves=(), drift=0.0):
    """Runs verl's steps, with its own sampler, and returns the answers that each was trained on.

    Step n draws one prompt, whose answers span versions n - 1 and n, and trains on the prompt before it.
    """
    (warm_up,) = transformers.AutoTokenizer.from_pretrained(config.actor_rollout_ref.model.path).encode(" Z")
    resumed = verl_job.resumed_checkpoint(config.trainer)
    servers.update(int(resumed.name.split("_")[-1]) if resumed else 0)
    servers.follow(lambda prompt_ids: 1 if warm_up in prompt_ids else 2, life, drift)
    trained = {}
    with job(config, servers) as trainer:
        manager = trainer.agent_loop_manager
        trainer.replay_buffer.poll_interval = 0.1

        def is_quiet():
            states = list(statuses().values())
            has_sent_all = states.count("pending") == sum(map(len, manager._unsent))
            return has_sent_all and servers.waiting() == 2 * states.count("running")

        for step in range(trainer.global_steps, killed_in + 1):
            letters = "Z" * (step == 1) + "-ABCDEFGHIJ"[step]
            submit(trainer, *(letter + uuid.uuid4().hex for letter in letters))
            if step < killed_in:
                batch, _ = trainer.replay_buffer.sample(step, "train", 1)
                trained[step] = halves(batch.keys[0].split("_")[0])
                tq.kv_clear(keys=batch.keys, partition_id="train")
            until(is_quiet)
            until(lambda: not manager._run.metrics(manager.agent_loop_workers)["unsaved_tokens"])
            if step < killed_in:
                if step in saves:
                    trainer._save_checkpoint()
                servers.update(step)
                trainer.global_steps += 1
    return trained


def answers(life, *steps):
    return {step: [(life, version) for version in range(max(0, step - 2), step)] for step in steps}


@pytest.mark.timeout(900)
def test_unsaved_steps_are_given_again_under_three_kills(config, servers, caplog):
    """The third kill comes just after a save that was made in the middle of the catch-up."""
    assert train(config, servers, 0, saves=[2], killed_in=7) == answers(0, 1, 2, 3, 4, 5, 6)
    assert train(config, servers, 1, killed_in=4) == answers(0, 3)
    assert "catching up from step 2 to step 6" in caplog.text and servers.seen() == []

    report, reported = verl.report_step, []

    def die_before_step_5(run, version, *args, **options):
        reported.append(version)
        if version == 4:
            raise SystemExit
        return report(run, version, *args, **options)

    with mock.patch.object(verl, "report_step", die_before_step_5), pytest.raises(SystemExit):
        train(config, servers, 2, saves=[4], killed_in=5)
    assert reported == [2, 3, 4] and servers.seen() == []

    config.actor_rollout_ref.rollout.agent.num_workers = 2
    config.trainer.experiment_name = "another name"
    assert train(config, servers, 3, killed_in=9) == answers(0, 5, 6, 7) | {8: [(0, 6), (3, 7)]}
    assert {version for _, version in servers.seen()} == {7, 8}
    assert "caught up to step 6" in caplog.text and "generated again (" not in caplog.text


@pytest.fixture(scope="module")
def killed_run(servers, tmp_path_factory):
    """A run that was killed in step 5. It saved steps 1 and 3 in the background, and only the first ended."""
    folder = tmp_path_factory.mktemp("killed")
    config = config_in(folder)
    config.actor_rollout_ref.actor.checkpoint.async_save = True
    config.reward.custom_reward_function.path = str(folder / "my_reward.py")
    (folder / "my_reward.py").write_text("def compute_score(**_):\n    return 1\n")
    assert train(config, servers, 0, saves=[1, 3], killed_in=5) == answers(0, 1, 2, 3, 4)
    (folder / "run" / "latest_checkpointed_iteration.txt").write_text("1")
    return config


@pytest.fixture
def killed(killed_run, tmp_path):
    """The config of a copy of that run."""
    config = copy.deepcopy(killed_run)
    config.trainer.default_local_dir = str(
        shutil.copytree(config.trainer.default_local_dir, tmp_path / "run")
    )
    return config


@pytest.mark.timeout(900)
def test_saves_that_never_finished_are_caught_up_with_from_the_first_model(killed, servers, tmp_path):
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").unlink()
    assert train(killed, servers, 1, saves=[1, 3], killed_in=6) == answers(0, 1, 2, 3, 4, 5)


@pytest.mark.timeout(900)
def test_an_edited_reward_leaves_only_the_tokens_of_the_saved_weights(killed, servers, tmp_path, caplog):
    (tmp_path / "my_reward.py").write_text("def compute_score(**_):\n    return -1\n")
    killed.reward.custom_reward_function.path = str(tmp_path / "my_reward.py")
    assert train(killed, servers, 1, killed_in=4) == answers(0, 2) | {3: [(0, 1), (1, 2)]}
    assert "this has changed: the source of my_reward" in caplog.text


@pytest.mark.timeout(900)
def test_weights_that_score_otherwise_end_the_catch_up(killed, servers, caplog):
    assert train(killed, servers, 1, drift=0.5, killed_in=4) == answers(0, 2) | {3: [(0, 1), (1, 2)]}
    assert "the fingerprint of the rebuilt weights lies 0.500 nats" in caplog.text


@pytest.mark.timeout(900)
def test_prompts_that_wait_in_vain_go_on_from_the_step_that_was_reached(killed, servers, caplog):
    OmegaConf.update(killed, "rl_checkpoint.catch_up_wait", 5, force_add=True)
    servers.follow(lambda _: 2, 1)
    servers.update(1)
    with job(killed, servers) as trainer:
        submit(trainer, "B1", "C1")
        assert statuses()["B1"] == statuses()["C1"] == "pending" and servers.waiting() == 0
        until(lambda: servers.waiting() == 4)
        assert "step 2 and all later ones" in caplog.text and "verl has not reached it within" in caplog.text
        servers.update(2)
        until(finished)
        assert (halves("B1"), halves("C1")) == ([(0, 1), (1, 2)], [(1, 1), (1, 2)])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("setting", "value"), [("trainer.resume_mode", "resume_path"), ("rl_checkpoint.catch_up", False)]
)
def test_an_older_step_is_a_rollback_if_it_was_chosen_or_catching_up_is_off(
    killed, servers, tmp_path, setting, value
):
    killed.trainer.resume_from_path = str(tmp_path / "run" / "global_step_1")
    OmegaConf.update(killed, setting, value, force_add=True)
    assert train(killed, servers, 1, killed_in=3) == {2: [(0, 0), (1, 1)]}


@pytest.mark.timeout(900)
def test_a_run_that_is_not_resumed_finds_nothing(killed, servers):
    killed.trainer.resume_mode = "disable"
    assert train(killed, servers, 1, killed_in=2) == answers(1, 1)


def test_the_identity_has_hyperparameters_and_code_but_no_places(config, tmp_path, monkeypatch):
    def changed(settings):
        before = parts_of(verl_job.identity_of(config))
        for name, value in settings.items():
            value() if callable(value) else OmegaConf.update(config, name, value, force_add=True)
        return {part for part, _ in before.items() ^ parts_of(verl_job.identity_of(config)).items()}

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "moved").mkdir()
    for folder in (tmp_path, tmp_path / "moved"):
        (folder / "my_reward.py").write_text("import my_grader\nraise RuntimeError('it must not be run')\n")
    (tmp_path / "my_grader.py").write_text("STRICT = False\n")
    config.reward.custom_reward_function.path = str(tmp_path / "my_reward.py")
    harmless = {
        "reward.custom_reward_function.path": f"file://{tmp_path}/moved/my_reward.py",
        "actor_rollout_ref.model.path": "/elsewhere/model",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 3,
        "trainer.default_local_dir": "/elsewhere",
        "trainer.save_freq": 7,
        "trainer.logger": ["console"],
        "data.val_files": "other.parquet",
    }
    assert changed(harmless) == set()
    for name in ("actor_rollout_ref.actor.optim.lr", "algorithm.gamma", "data.train_files"):
        assert changed({name: 0.5}) == {name}
    assert changed({"reward.custom_reward_function.reward_kwargs.val_weight": 2})
    edit = {"": lambda: (tmp_path / "my_grader.py").write_text("STRICT = True\n")}
    assert changed(edit) == {"the source of my_grader"}


def test_a_first_model_is_named_by_its_files_too(config):
    model = config.actor_rollout_ref.model
    before = verl_job.first_model_digest(model)
    Path(model.path, "model.safetensors").write_bytes(b"other weights")
    assert verl_job.first_model_digest(model) != before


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
    OmegaConf.update(config, "rl_checkpoint.catch_up", "no", force_add=True)
    with pytest.raises(TypeError, match="catch_up must be True or False"):
        RolloutManager(config, verl.FullyAsyncLLMServerClient(config))
    config.trainer.checkpoint_callback_class = None
    with pytest.raises(ValueError, match="checkpoint_callback_class"):
        RolloutManager(config, verl.FullyAsyncLLMServerClient(config))
