import importlib.util
import json
import multiprocessing
import signal
import socket

import pytest
import torch
import trl_job
from tiny_llama import make_model
from trl_job import LENGTH, build, saved, train

from rl_checkpoint import Checkpointer, FencedError, StorageError
from rl_checkpoint.trainers import trl

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:You are using .rollout_func"),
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
    def kill(folder, step, resume=None, **options):
        """Returns the log, and the saved tokens of the batch that the kill cut short."""
        process = start(trl_job.train_until_killed, model, folder, step, resume, options)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        log, rows = json.loads((folder / "killed.json").read_text())
        assert resume or (len(rows) >= 4 and 2 <= max(map(len, rows)) < LENGTH)
        return log, rows

    return kill


@pytest.fixture(scope="module")
def uninterrupted(model, tmp_path_factory):
    return completions(train(model, tmp_path_factory.mktemp("uninterrupted")))


def completions(log):
    return [batch["completion_ids"] for batch in log]


def tokens(rows):
    return sum(map(len, rows))


def test_a_run_killed_mid_rollout_generates_no_saved_token_again(model, tmp_path, kill, uninterrupted):
    _, rows = kill(tmp_path, 1)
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
    stored = saved(tmp_path / "run")
    rows = [stored[f"train/1/0/0/{row}"] for row in range(16)]
    answers = train(model, tmp_path / "whole", **options)[1]["completion_ids"]
    cut = max(map(len, rows))
    assert 20 <= cut <= 40
    assert min(map(len, answers)) < cut < max(map(len, answers))  # Some had ended, and some had not.
    assert rows == [answer[:cut] for answer in answers]

    (batch,) = train(model, tmp_path / "run", resume=True, **options)
    assert batch["completion_ids"] == answers
    assert (batch["reused"], batch["generated"]) == (tokens(rows), tokens(answers) - tokens(rows))


def test_unsaved_steps_are_reused_under_two_kills_though_the_weights_differ_in_their_last_bits(
    model, tmp_path, kill, caplog
):
    options = {"save_steps": 10, "max_steps": 21, "prompts": [f"number {number}" for number in range(50)]}
    first, rows = kill(tmp_path, 17, **options)
    second, _ = kill(tmp_path, 13, resume=True, gradient=1 + 1e-6, **options)
    third = train(model, tmp_path, resume=True, gradient=1 - 1e-6, **options)

    assert [batch["step"] for batch in second + third] == [*range(10, 14), *range(10, 21)]
    for again in (second, third[:7]):
        for batch, lost in zip(again, first[10:], strict=False):
            assert (batch["weights"] == lost["weights"]) == (batch["step"] == 10)
            assert (batch["completion_ids"], batch["logprobs"]) == (lost["completion_ids"], lost["logprobs"])
            assert batch["generated"] == 0
    assert [batch["reused"] for batch in third[7:]] == [tokens(rows), 0, 0, 0]
    assert all(ids[: len(row)] == row for ids, row in zip(third[7]["completion_ids"], rows, strict=True))
    assert "caught up to step 17" in caplog.text
    trained = [tuple(ids) for batch in completions(first[:10] + third) for ids in batch]
    assert len(set(trained)) == len(trained) == 21 * 4


def reward_from(file, text):
    file.write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.reward


@pytest.mark.parametrize(
    ("edit", "change", "cause"),
    [
        (" + 1", {}, "this has changed: the source of my_reward"),
        ("", {"epsilon": 0.3}, "this has changed: epsilon"),
        ("", {"gradient": -1}, "the fingerprint of the rebuilt weights"),
    ],
)
def test_a_job_that_trains_otherwise_uses_nothing_of_the_lost_steps(
    model, tmp_path, caplog, edit, change, cause
):
    """The first two changes leave the gradients as they were, so only the identity can show them."""
    text = "def reward(completion_ids, **_):\n    return [sum(ids){} for ids in completion_ids]\n"
    file = tmp_path / "my_reward.py"
    first = train(model, tmp_path, reward=reward_from(file, text.format("")), save_strategy="no")
    log = train(model, tmp_path, reward=reward_from(file, text.format(edit)), save_strategy="no", **change)
    assert [batch["reused"] for batch in log] == [tokens(first[0]["completion_ids"]), 0, 0]
    assert "the lost step 1 and all later ones" in caplog.text and cause in caplog.text


def test_a_kill_before_the_first_checkpoint_of_trl_loses_nothing_saved(model, tmp_path, kill, uninterrupted):
    _, rows = kill(tmp_path, 1, save_steps=100)
    assert not list(tmp_path.glob("checkpoint-*"))
    log = train(model, tmp_path, save_steps=100)
    assert completions(log) == uninterrupted
    assert [batch["reused"] for batch in log] == [tokens(uninterrupted[0]), tokens(rows), 0]
    assert log[0]["generated"] == 0


def test_a_saved_step_that_was_reached_otherwise_uses_none_of_the_stored_tokens(
    model, tmp_path, kill, caplog
):
    """The weights are too close for a fingerprint to tell them apart."""
    options = {"save_steps": 2, "max_steps": 4, "learning_rate": 1e-6}
    first, _ = kill(tmp_path / "run", 3, **options)
    train(model, tmp_path / "other", gradient=-1, **options)
    other = str(tmp_path / "other" / "checkpoint-2")
    log = train(model, tmp_path / "run", resume=other, **options)
    assert log[0]["weights"] != first[2]["weights"]
    assert [(batch["step"], batch["reused"]) for batch in log] == [(2, 0), (3, 0)]
    assert "the trainer has started from other weights" in caplog.text


def test_a_rollback_drops_the_later_work_and_can_then_catch_up_itself(model, tmp_path):
    train(model, tmp_path)
    options = {"resume": str(tmp_path / "checkpoint-1"), "save_strategy": "no"}
    assert [batch["reused"] for batch in train(model, tmp_path, **options)] == [0, 0]
    assert [batch["generated"] for batch in train(model, tmp_path, **options)] == [0, 0]


def test_another_first_model_uses_none_of_the_stored_tokens(model, tmp_path):
    train(model, tmp_path, save_strategy="no")
    trainer, log = build(model, tmp_path, save_strategy="no")
    trainer.model.lm_head.weight.data[0, 0] += 1e-6
    trainer.train()
    assert [batch["reused"] for batch in log] == [0, 0, 0]


def test_a_store_of_an_earlier_release_gives_the_batch_of_the_resumed_step(model, tmp_path, uninterrupted):
    trainer, log = build(model, tmp_path, save_strategy="no")
    train(model, tmp_path / "new", save_strategy="no")
    with (
        Checkpointer(tmp_path / "new" / "rollouts" / "rank-0", read_only=True) as new,
        Checkpointer(tmp_path / "rollouts" / "rank-0") as old,
    ):
        capture = old.capture("trl")
        for call_id, prefix in new.restore().later.items():
            if call_id.startswith("train/0/"):
                capture.resume(prefix)
                capture.update(call_id, metadata={"weights": trl._digest(trainer)})
        capture.begin("train/1/0/0/0", [1], metadata={"weights": "those of step 1"})
        capture.append("train/1/0/0/0", [2], [-1.0], 1)
        old.save(1, [capture], policy_version=1)
    trainer.train()
    assert completions(log) == uninterrupted
    assert [batch["reused"] for batch in log] == [tokens(uninterrupted[0]), 0, 0]


def test_a_batch_asked_for_at_another_step_is_drawn_from_the_weights_of_that_step(model, tmp_path):
    options = {"steps_per_generation": 2, "save_steps": 100}
    first = train(model, tmp_path, max_steps=1, **options)
    log = train(model, tmp_path, resume=True, **options)
    assert (first[0]["step"], log[0]["step"]) == (0, 1)
    assert log[0]["prompt_ids"] == first[0]["prompt_ids"]
    assert log[0]["reused"] == 0 and log[0]["completion_ids"] != first[0]["completion_ids"]


def test_a_batch_that_feeds_two_steps_is_continued(model, tmp_path, kill):
    _, rows = kill(tmp_path, 2, steps_per_generation=2)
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
    assert all(key.startswith("train/") for key in saved(tmp_path))
    again = train(model, tmp_path, save_strategy="no", keep=1)
    assert [batch["generated"] > 0 for batch in again] == [False, False, True]  # One step is kept.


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
    assert log[0]["completion_ids"] == trainer._generate_single_turn(prompt_ids, None, {})[0]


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


def test_a_failing_store_is_an_error_at_the_start_and_a_warning_later(
    model, tmp_path, monkeypatch, caplog, uninterrupted
):
    save, steps_that_fit = Checkpointer.save, []

    def full(run, step, *args, **options):
        if step not in steps_that_fit:
            raise StorageError("no space left")
        return save(run, step, *args, **options)

    monkeypatch.setattr(Checkpointer, "save", full)
    with pytest.raises(StorageError):
        train(model, tmp_path)
    steps_that_fit.append(0)
    assert completions(train(model, tmp_path)) == uninterrupted
    assert "step 1 will generate its rollouts anew: no space left" in caplog.text


def test_a_second_job_on_the_store_stops_the_first(model, tmp_path):
    def reward(completion_ids, **_):
        Checkpointer(tmp_path / "rollouts" / "rank-0").close()
        return trl_job.even_tokens(completion_ids)

    with pytest.raises(FencedError):
        train(model, tmp_path, reward=reward)


def test_two_processes_draw_different_samples_and_catch_up_or_give_up_together(model, tmp_path, start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for process in [start(trl_job.train_as_rank, model, tmp_path, rank, port) for rank in range(2)]:
        process.join()
        assert process.exitcode == 0
    logs = [json.loads((tmp_path / f"log-{rank}.json").read_text()) for rank in range(2)]
    assert logs[0][0][0]["prompt_ids"] == logs[1][0][0]["prompt_ids"]
    assert len({tuple(ids) for first, *_ in logs for ids in first[0]["completion_ids"]}) == 8
    for rank, (first, again, *after_a_change_on_rank_1) in enumerate(logs):
        assert completions(again) == completions(first)
        assert [batch["generated"] for batch in again] == [0, 0]
        for log in after_a_change_on_rank_1:
            assert [batch["reused"] > 0 for batch in log] == [rank == 0, False]
