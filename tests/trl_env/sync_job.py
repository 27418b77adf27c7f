"""TRL's `GRPOTrainer` on real vLLM. It logs each batch, and can kill itself in the rollout of step 1.

On the CPU vLLM repacks its weights, which TRL then cannot replace, so a colocated one is kept from that.
"""

import json
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import real_engines


def keep_weights_unpacked():
    """And in float32, which vLLM would narrow, so that its log-probs can be compared closely."""
    import torch
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    vllm_generation.LLM = partial(vllm_generation.LLM, dtype="float32")
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )


def main(model, folder, dies):
    from datasets import Dataset
    from transformers.trainer_utils import get_last_checkpoint
    from trl import GRPOConfig, GRPOTrainer

    from rl_checkpoint import Checkpointer
    from rl_checkpoint.trainers.trl import CheckpointedRollouts

    folder = Path(folder)

    def logged(completion_ids, trainer_state, **_):
        with (folder / "batches.jsonl").open("a") as log:
            log.write(json.dumps({"step": trainer_state.global_step, "ids": completion_ids}) + "\n")
        return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

    def die_in_mid_rollout():
        store = folder / "rollouts/rank-0"
        while not (folder / "run" / "checkpoint-1").exists():
            time.sleep(0.01)
        while True:
            last = Checkpointer(store, read_only=True).restore()
            open_calls = [
                one for one in (*last.prefixes.values(), *last.later.values()) if not one.finish_reason
            ]
            if saved := [one.token_ids.tolist() for one in open_calls if len(one.token_ids) > 2]:
                (folder / "saved.json").write_text(json.dumps(saved))
                os.killpg(os.getpid(), signal.SIGKILL)

    args = GRPOConfig(
        str(folder / "run"),
        use_vllm=True,
        use_cpu=True,
        bf16=False,
        report_to="none",
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=200,
        temperature=0.7,
        max_steps=3,
        save_steps=1,
        logging_steps=1,
        learning_rate=0.003,
        vllm_max_model_length=256,
    )
    data = Dataset.from_dict({"prompt": [f"Say number {n}" for n in range(20)]})
    keep_weights_unpacked()
    rollouts = CheckpointedRollouts(folder / "rollouts", every=0.02)
    trainer = GRPOTrainer(model, logged, args, data, rollout_func=rollouts, callbacks=[rollouts])
    if dies:
        threading.Thread(target=die_in_mid_rollout, daemon=True).start()
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
    (folder / "history.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    os.environ["MASTER_PORT"] = str(real_engines.free_port())
    main(*sys.argv[1:])
