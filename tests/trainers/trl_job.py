"""A small GRPO run that logs each rollout, and can kill itself in the middle of one."""

import itertools
import json
import os
import shutil
import signal
import time
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rl_checkpoint import Checkpointer
from rl_checkpoint.trainers.trl import CheckpointedRollouts
from rl_checkpoint.weights.digest import tensors_digest

LENGTH = 12
PROMPTS = ["Once upon", "a time", "there was", "a model", "Once a", "upon there", "time was", "model a"]


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def saved(folder, rank=0):
    """The tokens of each call that the saved weights have drawn."""
    with Checkpointer(Path(folder) / "rollouts" / f"rank-{rank}", read_only=True) as run:
        last = run.restore()
        return {key: prefix.token_ids.tolist() for key, prefix in {**last.prefixes, **last.later}.items()}


def build(
    model,
    folder,
    *,
    prompts=PROMPTS,
    reward=even_tokens,
    eval_prompts=None,
    every=0,
    keep=16,
    gradient=1,
    **config,
):
    """Returns the trainer, and the list to which each of its rollouts is added.

    Each gradient is multiplied by `gradient`, which is a change that no identity shows.
    """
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
        trainer.is_in_rollout = True
        output = rollouts(prompts, trainer)
        trainer.is_in_rollout = False
        counts = {
            "generated": rollouts.tokens_generated - generated,
            "reused": rollouts.tokens_reused - reused,
            "weights": tensors_digest(trainer.model.parameters()),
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
    trainer.rollouts = rollouts
    for parameter in trainer.model.parameters():
        parameter.register_hook(lambda values: values * gradient)
    return trainer, log


def train(model, folder, resume=None, **options):
    trainer, log = build(model, folder, **options)
    trainer.train(resume_from_checkpoint=resume)
    return log


def train_until_killed(model, folder, step, resume, options):
    """SIGKILL comes in `step`: after three tokens of its rollout, or before its training if it needs none."""
    torch.set_num_threads(1)
    trainer, log = build(model, folder, **options)
    drawn = itertools.count()

    def before_forward(module, inputs):
        if trainer.state.global_step != step:
            return
        if module.training or (trainer.is_in_rollout and next(drawn) == 3):
            capture = trainer.rollouts._capture
            capture.cut()
            rows = [capture.prefix(call_id).token_ids.tolist() for call_id in capture.calls()]
            (Path(folder) / "killed.json").write_text(json.dumps([log, rows]))
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.model.register_forward_pre_hook(before_forward)
    trainer.train(resume_from_checkpoint=resume)


def train_until_token(model, folder, token, options):
    """SIGKILL comes before that token of step 1's rollout, whatever is stored. A token takes 0.1 s."""
    torch.set_num_threads(1)
    trainer, _ = build(model, folder, **options)
    drawn = itertools.count()

    def before_forward(module, inputs):
        if trainer.state.global_step == 1 and trainer.is_in_rollout:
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
    options["learning_rate"] = 1e-6
    logs = [train(model, folder, **options) for _ in range(2)]

    if rank == 1:
        shutil.rmtree(Path(folder) / "rollouts" / "rank-1")
    logs.append(train(model, folder, **options))

    trainer, log = build(model, folder, **options)
    if rank == 1:  # Its prompts get another token, and no weight changes enough for the fingerprint.
        tokenize = trainer._tokenize_prompts
        trainer._tokenize_prompts = lambda prompts: ([[7, *ids] for ids in tokenize(prompts)[0]],)
    trainer.train()
    logs.append(log)
    (Path(folder) / f"log-{rank}.json").write_text(json.dumps(logs))
