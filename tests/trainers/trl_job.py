"""A small GRPO run that logs each rollout, and can kill itself in the middle of one."""

import itertools
import json
import os
import signal
import time
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rl_checkpoint import Checkpointer
from rl_checkpoint.trainers.trl import CheckpointedRollouts

LENGTH = 12
PROMPTS = ["Once upon", "a time", "there was", "a model", "Once a", "upon there", "time was", "model a"]


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def saved(folder, rank=0):
    """The tokens of each call in the run's store."""
    with Checkpointer(Path(folder) / "rollouts" / f"rank-{rank}", read_only=True) as run:
        last = run.restore()
        return {key: prefix.token_ids.tolist() for key, prefix in last.prefixes.items()} if last else {}


def build(
    model, folder, *, prompts=PROMPTS, reward=even_tokens, eval_prompts=None, every=0, keep=16, **config
):
    """Returns the trainer, and the list to which each of its rollouts is added."""
    defaults = {
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": LENGTH,
        "max_steps": 3,
        "save_steps": 1,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "bf16": False,
    }
    args = GRPOConfig(
        str(folder), use_cpu=True, report_to="none", disable_tqdm=True, logging_steps=100, **defaults | config
    )
    rollouts, log = CheckpointedRollouts(Path(folder) / "rollouts", every=every, keep=keep), []

    def logged(prompts, trainer):
        generated, reused = rollouts.tokens_generated, rollouts.tokens_reused
        output = rollouts(prompts, trainer)
        counts = {
            "generated": rollouts.tokens_generated - generated,
            "reused": rollouts.tokens_reused - reused,
        }
        log.append(output | counts | {"step": trainer.state.global_step, "training": trainer.model.training})
        return output

    trainer = GRPOTrainer(
        str(model),
        reward_funcs=reward,
        args=args,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        eval_dataset=eval_prompts and Dataset.from_dict({"prompt": eval_prompts}),
        rollout_func=logged,
        callbacks=[rollouts],
    )
    return trainer, log


def train(model, folder, resume=None, **options):
    trainer, log = build(model, folder, **options)
    trainer.train(resume_from_checkpoint=resume)
    return log


def train_until_killed(model, folder, step, options):
    """SIGKILL comes in the rollout of `step`, as soon as some of its tokens are saved."""
    torch.set_num_threads(1)
    trainer, _ = build(model, folder, **options)

    def before_forward(module, inputs):
        if trainer.state.global_step == step and not module.training:
            time.sleep(0.05)  # The save runs beside the decoding, which must not outrun it.
            if any(key.startswith(f"train/{step}/") and len(ids) >= 2 for key, ids in saved(folder).items()):
                os.kill(os.getpid(), signal.SIGKILL)

    trainer.model.register_forward_pre_hook(before_forward)
    trainer.train()


def train_until_token(model, folder, token, options):
    """SIGKILL comes before that token of step 1's rollout, whatever is stored. A token takes 0.1 s."""
    torch.set_num_threads(1)
    trainer, _ = build(model, folder, **options)
    drawn = itertools.count()

    def before_forward(module, inputs):
        if trainer.state.global_step == 1 and not module.training:
            if next(drawn) == token:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1)

    trainer.model.register_forward_pre_hook(before_forward)
    trainer.train()


def train_as_rank(model, folder, rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    options = {"num_generations": 8, "max_steps": 2, "save_strategy": "no", "ddp_backend": "gloo"}
    logs = [train(model, folder, **options) for _ in range(2)]
    (Path(folder) / f"log-{rank}.json").write_text(json.dumps(logs))
