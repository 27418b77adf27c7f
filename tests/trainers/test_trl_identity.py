"""Which changes to a TRL trainer make it another job."""

from functools import partial
from types import SimpleNamespace

import pytest
from trl import GRPOConfig

from rl_checkpoint.checkpoint.identity import SOURCE, parts_of
from rl_checkpoint.trainers.trl_identity import identity_of


def reward(completions, scale=1, **_):
    return [scale * len(text) for text in completions]


def parts(reward=reward, **settings):
    defaults = {"output_dir": "run", "use_cpu": True, "bf16": False, "report_to": "none", "max_steps": 10}
    args = GRPOConfig(**defaults | settings)
    accelerator = SimpleNamespace(num_processes=1)
    return parts_of(identity_of(SimpleNamespace(args=args, reward_funcs=[reward], accelerator=accelerator)))


def changed(before, after):
    return {part for part in before.keys() | after.keys() if before.get(part) != after.get(part)}


def test_paths_intervals_and_ports_do_not_count():
    harmless = {"output_dir": "other", "save_steps": 7, "logging_steps": 3, "eval_steps": 9, "run_name": "b"}
    assert parts() == parts(**harmless, vllm_server_base_url="http://127.0.0.1:1", vllm_group_port=2)


@pytest.mark.parametrize("name", ["learning_rate", "beta", "temperature"])
def test_a_hyperparameter_counts(name):
    assert changed(parts(), parts(**{name: 0.5})) == {name}


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [("linear", 0, {"max_steps"}), ("constant", 0, set()), ("constant_with_warmup", 0.1, {"max_steps"})],
)
def test_the_length_of_the_run_counts_only_if_the_schedule_uses_it(schedule, warmup, expected):
    settings = {"lr_scheduler_type": schedule, "warmup_steps": warmup}
    assert changed(parts(**settings), parts(**settings, max_steps=20)) == expected


def test_a_reward_counts_by_its_file_and_its_arguments():
    assert SOURCE + __name__ in parts()
    assert changed(parts(partial(reward, scale=1)), parts(partial(reward, scale=-1))) == {"reward_funcs"}
