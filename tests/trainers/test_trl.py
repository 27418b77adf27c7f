import json
import multiprocessing
import shutil
import signal
import socket

import pytest
import torch
import trl_job
from tiny_llama import make_model
from trl_job import LENGTH, build, saved, train

from rl_checkpoint import Checkpointer, FencedError, StorageError

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You are using 'rollout_func'"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    make_model(folder, layers=1, context=256)
    return folder


@pytest.fixture(scope="module")
def start():
    """Starts a process. All are forks of one server, so TRL is imported once for them."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["trl.trainer.grpo_trainer", "transformers.models.llama.modeling_llama"])

    def start(target, *args):
        started.append(context.Process(target=target, args=args))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


@pytest.fixture(scope="module")
def kill(start, model):
    def kill(folder, step, **options):
        """Returns the saved tokens of the batch that the kill cut short."""
        process = start(trl_job.train_until_killed, model, folder, step, options)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        rows = [ids for key, ids in saved(folder).items() if key.startswith(f"train/{step}/")]
        assert len(rows) >= 4 and 2 <= max(map(len, rows)) < LENGTH
        return rows

    return kill


@pytest.fixture(scope="module")
def uninterrupted(model, tmp_path_factory):
    return completions(train(model, tmp_path_factory.mktemp("uninterrupted")))


def completions(log):
    return [batch["completion_ids"] for batch in log]


def tokens(rows):
    return sum(map(len, rows))


def test_a_run_killed_mid_rollout_generates_no_saved_token_again(model, tmp_path, kill, uninterrupted):
    rows = kill(tmp_path, 1)
    log = train(model, tmp_path, resume=True)
    assert completions(log) == uninterrupted[1:]
    assert all(ids[: len(row)] == row for ids, row in zip(log[0]["completion_ids"], rows, strict=True))
    assert (log[0]["reused"], log[0]["generated"]) == (tokens(rows), tokens(uninterrupted[1]) - tokens(rows))
    assert saved(tmp_path) == {}


def test_a_kill_between_saves_costs_about_a_second_and_cuts_all_rows_at_one_instant(model, tmp_path, start):
    options = {
        "every": 3_600,
        "prompts": [f"number {number}" for number in range(16)],
        "max_steps": 2,
        "per_device_train_batch_size": 16,
        "max_completion_length": 60,
        "generation_kwargs": {"eos_token_id": list(range(0, 256, 32))},
    }
    process = start(trl_job.train_until_token, model, tmp_path / "run", 40, options)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    rows = list(saved(tmp_path / "run").values())
    answers = train(model, tmp_path / "whole", **options)[1]["completion_ids"]
    cut = max(map(len, rows))
    assert 20 <= cut <= 40
    assert min(map(len, answers)) < cut < max(map(len, answers))  # Some had ended, and some had not.
    assert rows == [answer[:cut] for answer in answers]

    (batch,) = train(model, tmp_path / "run", resume=True, **options)
    assert batch["completion_ids"] == answers
    assert (batch["reused"], batch["generated"]) == (tokens(rows), tokens(answers) - tokens(rows))


def test_a_batch_that_was_streamed_and_never_committed_is_found_again(model, tmp_path, monkeypatch):
    save = Checkpointer.save
    refused = []

    def cut_and_fail_to_commit_the_second_batch(run, step, captures, **options):
        if any(call_id.startswith("train/0/1/") for call_id in captures[0].calls()):
            refused.append(captures[0].cut())
            raise StorageError("no space left")
        return save(run, step, captures, **options)

    options = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "save_strategy": "no"}
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", cut_and_fail_to_commit_the_second_batch)
        first = train(model, tmp_path, max_steps=1, **options)
    assert refused and len(saved(tmp_path)) == 4
    again = train(model, tmp_path, max_steps=1, **options)
    assert completions(again) == completions(first)
    assert [batch["generated"] for batch in again] == [0, 0]


def test_a_kill_before_the_first_checkpoint_of_trl_loses_nothing_saved(model, tmp_path, kill, uninterrupted):
    rows = kill(tmp_path, 1, save_steps=100)
    assert not list(tmp_path.glob("checkpoint-*"))
    log = train(model, tmp_path, save_steps=100)
    assert completions(log) == uninterrupted
    assert [batch["reused"] for batch in log] == [tokens(uninterrupted[0]), tokens(rows), 0]
    assert log[0]["generated"] == 0


def test_a_step_reached_again_with_other_weights_uses_none_of_its_old_tokens(model, tmp_path, kill, caplog):
    def odd_tokens(completion_ids, **_):
        return [-reward for reward in trl_job.even_tokens(completion_ids)]

    kill(tmp_path / "run", 3, save_steps=2, max_steps=4)
    shutil.copytree(tmp_path / "run", tmp_path / "clean", ignore=shutil.ignore_patterns("rollouts"))
    options = {"resume": True, "reward": odd_tokens, "save_steps": 2, "max_steps": 4}
    log, clean = train(model, tmp_path / "run", **options), train(model, tmp_path / "clean", **options)
    assert [(batch["step"], batch["reused"] > 0) for batch in log] == [(2, True), (3, False)]
    assert log[1]["generated"] == tokens(log[1]["completion_ids"])
    assert (completions(log), log[1]["logprobs"]) == (completions(clean), clean[1]["logprobs"])
    assert "4 saved rollouts start again" in caplog.text


def test_a_batch_asked_for_at_another_step_is_drawn_from_the_weights_of_that_step(model, tmp_path):
    options = {"steps_per_generation": 2, "save_steps": 100}
    first = train(model, tmp_path, max_steps=1, **options)
    log = train(model, tmp_path, resume=True, **options)
    assert (first[0]["step"], log[0]["step"]) == (0, 1)
    assert log[0]["prompt_ids"] == first[0]["prompt_ids"]
    assert log[0]["reused"] == 0 and log[0]["completion_ids"] != first[0]["completion_ids"]


def test_a_batch_that_feeds_two_steps_is_continued(model, tmp_path, kill):
    rows = kill(tmp_path, 2, steps_per_generation=2)
    (batch,) = train(model, tmp_path, resume=True, steps_per_generation=2)
    assert batch["reused"] == tokens(rows) == tokens(batch["completion_ids"]) - batch["generated"]


def test_a_prompt_that_recurs_under_the_same_weights_gets_fresh_samples(model, tmp_path):
    options = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "save_strategy": "no"}
    log = train(model, tmp_path, prompts=["Once"] * 4, learning_rate=0.0, max_steps=2, **options)
    assert [(batch["step"], batch["reused"]) for batch in log] == [(0, 0), (0, 0), (1, 0), (1, 0)]
    assert len({tuple(ids) for batch in completions(log) for ids in batch}) == 16


@pytest.mark.parametrize(
    "change", [{"temperature": 0.5}, {"max_completion_length": 5}, {"prompts": ["other words"] * 8}]
)
def test_other_settings_or_prompts_start_again(model, tmp_path, change):
    train(model, tmp_path, max_steps=1, save_strategy="no")
    assert len(saved(tmp_path)) == 4
    assert train(model, tmp_path, max_steps=1, save_strategy="no", **change)[0]["reused"] == 0


def test_evaluation_is_not_saved_and_leaves_training_as_it_was(model, tmp_path, uninterrupted):
    options = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    trainer, log = build(model, tmp_path, eval_prompts=["a", "time"], save_strategy="no", keep=1, **options)
    trainer.evaluate()
    assert not (tmp_path / "rollouts").exists()
    trainer.train()
    assert [batch["training"] for batch in log] == [False, True] * 3 + [False]
    assert completions(log[1::2]) == uninterrupted
    assert {key.rsplit("/", 3)[0] for key in saved(tmp_path)} == {"train/0", "train/2"}


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1, "repetition_penalty": 1.5, "min_p": 0.0},
        {"top_p": 0.001, "temperature": 0.7, "generation_kwargs": {"min_new_tokens": 3}},
        {"generation_kwargs": {"do_sample": False}},
    ],
)
def test_chat_prompts_and_settings_give_what_trl_itself_generates(model, tmp_path, settings):
    chats = [[{"role": "user", "content": text}] for text in ("a", "b")]
    trainer, log = build(model, tmp_path, prompts=chats, max_steps=1, learning_rate=0.0, **settings)
    trainer.train()
    prompt_ids = log[0]["prompt_ids"]
    assert trainer.processing_class.decode(prompt_ids[0]).endswith("<|im_start|>assistant\n")
    assert log[0]["completion_ids"] == trainer._generate_single_turn(prompt_ids, None, {}, 2)[0]


def test_on_policy_ratios_are_1_at_a_temperature_of_0_7(model, tmp_path):
    settings = {"temperature": 0.7, "top_k": 50, "off_policy_mask_threshold": 0.5, "bf16": False}
    trainer, log = build(model, tmp_path, max_steps=1, learning_rate=0.0, **settings)
    trainer.train()
    prompt, completion = log[0]["prompt_ids"][0], log[0]["completion_ids"][0]
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / 0.7).log_softmax(1)[range(len(completion)), completion]
    assert log[0]["logprobs"][0] == pytest.approx(expected.tolist(), abs=1e-4)


def test_mixed_precision_returns_the_log_probs_of_the_model(model, tmp_path):
    trainer, log = build(model, tmp_path, max_steps=1, learning_rate=0.0, bf16=True)
    trainer.train()
    prompt, completion = log[0]["prompt_ids"][0], log[0]["completion_ids"][0]
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(1)[range(len(completion)), completion]
    assert log[0]["logprobs"][0] == pytest.approx(expected.tolist(), abs=0.1)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"min_p": 0.1}, "min_p"),
        ({"generation_kwargs": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size"),
        (
            {"off_policy_mask_threshold": 0.5, "generation_kwargs": {"temperature": 0.7}},
            "off_policy_mask_threshold",
        ),
        ({"prompts": ["x" * 300] * 2}, "fills the model's context"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, tmp_path, settings, name):
    with pytest.raises(ValueError, match=name):
        train(model, tmp_path, **settings)


def test_a_forgotten_callback_is_an_error(model, tmp_path):
    trainer, _ = build(model, tmp_path)
    trainer.remove_callback(trl_job.CheckpointedRollouts)
    with pytest.raises(ValueError, match="callbacks="):
        trainer.train()


def test_a_failing_store_warns_and_training_goes_on(model, tmp_path, monkeypatch, caplog, uninterrupted):
    def full(*_, **__):
        raise StorageError("no space left")

    monkeypatch.setattr(Checkpointer, "save", full)
    assert completions(train(model, tmp_path)) == uninterrupted
    assert "may not survive a restart: no space left" in caplog.text


def test_a_second_job_on_the_store_stops_the_first(model, tmp_path):
    def reward(completion_ids, **_):
        Checkpointer(tmp_path / "rollouts" / "rank-0").close()
        return trl_job.even_tokens(completion_ids)

    with pytest.raises(FencedError):
        train(model, tmp_path, reward=reward)


def test_two_processes_draw_different_samples_and_each_finds_its_own_again(model, tmp_path, start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for process in [start(trl_job.train_as_rank, model, tmp_path, rank, port) for rank in range(2)]:
        process.join()
        assert process.exitcode == 0
    logs = [json.loads((tmp_path / f"log-{rank}.json").read_text()) for rank in range(2)]
    assert logs[0][0][0]["prompt_ids"] == logs[1][0][0]["prompt_ids"]
    assert len({tuple(ids) for first, _ in logs for ids in first[0]["completion_ids"]}) == 8
    for first, again in logs:
        assert completions(again) == completions(first)
        assert [batch["generated"] for batch in again] == [0, 0]
