"""The parts of the slime adapter that need no slime. tests/slime_env has it run under slime itself."""

import shutil
from argparse import Namespace
from itertools import count
from types import SimpleNamespace

import pytest

from rl_checkpoint.checkpoint.identity import changed_parts, parts_of
from rl_checkpoint.trainers.slime_identity import batch_digest, identity_of, weights_name
from rl_checkpoint.trainers.slime_prompts import PromptReplay
from rl_checkpoint.trainers.slime_steps import SlimeCheckpoint, SlimeStepReporter


class Reports(list):
    def __init__(self):
        self.calls = []

    def used(self, call_ids, *, is_trained=True):
        self.calls += [] if is_trained else call_ids

    def restored(self, step, checkpoint, identity):
        self.append(("restored", step))

    def serving(self, step):
        self.append(("serving", step))

    def saved(self, step, checkpoint):
        self.append(("saved", step, self.calls))
        self.calls = []


def reported(events, *, saves_at_once=True):
    """Each event is a push (p), or a rollout (r), an evaluation (e) or a save (s) with slime's id."""
    steps, pushes = SlimeStepReporter(reports := Reports()), 0
    steps.restore(SlimeCheckpoint(0, "first"), "0", None)
    for event in events.split():
        if event == "p":
            pushes += 1
        elif event[0] == "s":
            steps.saved(steps.checkpoint(int(event[1])), is_finished=saves_at_once)
        else:
            steps.begin(int(event[1]), str(pushes), evaluation=event[0] == "e")
            steps.end(int(event[1]), [event], None if event[0] == "e" else event)
    return reports[1:]


def test_the_synchronous_loop_serves_the_step_of_its_rollouts_id():
    assert reported("e0 r0 p r1 s1 p e1 r2") == [
        ("serving", 1),
        ("saved", 2, []),
        ("serving", 2),
        ("saved", 2, ["e0", "r0", "r1"]),
    ]


def test_the_asynchronous_loop_serves_an_earlier_step_and_its_save_spares_the_next_rollout():
    assert reported("r0 r1 r2 s1 p r3 r4 p r5") == [
        ("saved", 2, []),
        ("serving", 2),
        ("saved", 2, ["r0", "r1"]),
        ("serving", 4),
    ]


def test_a_save_in_the_background_is_reported_at_the_next_one():
    assert reported("r0 s0 p r1 s1", saves_at_once=False) == [("serving", 1), ("saved", 1, ["r0"])]


def test_a_label_that_cannot_be_read_never_makes_a_step_too_early():
    steps = SlimeStepReporter(reports := Reports())
    steps.restore(SlimeCheckpoint(0, "first"), "1", None)
    for rollout_id in range(3):
        steps.begin(rollout_id, None, evaluation=False)
        steps.end(rollout_id, [], "batch")
    assert reports[1:] == [("serving", 1), ("serving", 2)]


def test_weights_are_named_by_their_files_wherever_those_lie(tmp_path):
    (tmp_path / "a/release").mkdir(parents=True)
    (tmp_path / "a/release/shard").write_bytes(bytes(100_000))
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (copy / ".lock").touch()
    assert weights_name(copy) == weights_name(tmp_path / "a")
    (copy / "release/shard").write_bytes(bytes(50_000) + b"\1" * 50_000)
    assert weights_name(copy) != weights_name(tmp_path / "a")
    assert weights_name(tmp_path / "unseen") != weights_name(tmp_path / "unseen")


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *(
            (name, True)
            for name in ("lr", "label_key", "update_weights_interval", "rollout_seed", "unheard_of")
        ),
        *((name, False) for name in ("load", "finetune", "async_save", "sglang_router_port", "wandb_run_id")),
        *((name, False) for name in ("update_weight_disk_dir", "n_samples_per_eval_prompt", "num_rollout")),
    ],
)
def test_only_settings_that_can_change_the_weights_count(name, counts):
    first, second = (Namespace(lr_decay_style="constant", **{name: value}) for value in (1, 2))
    assert (identity_of(first, None) != identity_of(second, None)) == counts


def test_a_loss_function_counts_by_its_source_and_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    parts = []
    for version in ("one", "another"):
        (tmp_path / "users_loss.py").write_text(f"import only_on_a_gpu  # {version}\n")
        parts.append(parts_of(identity_of(Namespace(custom_loss_function_path="users_loss.loss"), None)))
    assert changed_parts(*parts) == ["custom_loss_function_path"]


def test_a_batch_is_its_tokens_and_labels_in_any_order():
    a, b, c = (
        SimpleNamespace(tokens=ids, label=label) for ids, label in [([1], "x"), ([2], "x"), ([2], "y")]
    )
    assert batch_digest([[a, b]]) == batch_digest([[[b], [a]]]) != batch_digest([[a, c]])


def source(first=0):
    indices = count(first)
    return lambda groups: [[SimpleNamespace(index=next(indices))] for _ in range(groups)]


def test_a_lost_rollout_gets_the_groups_that_it_trained_and_takes_as_many_as_before(tmp_path):
    prompts, draw = PromptReplay(tmp_path / "choices"), source()
    prompts.begin("lost", may_run_ahead=False)
    groups = prompts.get(3, draw) + prompts.get(3, draw)
    prompts.end([groups[4], groups[1]])
    for catches_up, given, following in [(True, [1, 4], 6), (False, [0, 1, 2], 3)]:
        prompts, draw = PromptReplay(tmp_path / "choices"), source()
        if catches_up:
            prompts.catch_up()
        prompts.begin("lost", may_run_ahead=False)
        assert [group[0].index for group in prompts.get(3, draw)] == given
        assert draw(1)[0][0].index == following


@pytest.mark.parametrize("has_returns", [False, True])
def test_prompts_that_were_taken_ahead_come_first_after_a_restart(has_returns):
    prompts = PromptReplay(None)
    prompts.begin("ahead", may_run_ahead=True)
    prompts.get(2, source())[0][0].index = "changed by the rollout"
    if has_returns:
        prompts.returned()
    (restarted := PromptReplay(None)).load(prompts.untrained(is_ahead=True))
    assert [group[0].index for group in restarted.get(3, source(2))] == (
        [2, 3, 4] if has_returns else [0, 1, 2]
    )
