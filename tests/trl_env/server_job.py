"""TRL's `GRPOTrainer` in server mode. It logs each batch. Its last rollout is long, for a kill to cut.

TRL sends weights through NCCL, which needs a GPU, so a stand-in sends them by path.
"""

import json
import sys
from pathlib import Path

SAVED, CUT = 10, 13
"""The step that is saved, and the one whose rollout the kill cuts."""


def send_weights_by_path(folder):
    from safetensors.torch import save_file
    from trl.generation.vllm_client import VLLMClient

    def update(client, _, named):
        save_file({name: tensor.detach().clone() for name, tensor in named}, folder / "model.safetensors")
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        client._post(f"{client.base_url}/collective_rpc", json=body)

    folder.mkdir(exist_ok=True)
    VLLMClient.init_communicator, VLLMClient.update_named_params = lambda *_, **__: None, update


def main(model, folder, url):
    from datasets import Dataset
    from transformers import TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint
    from trl import GRPOConfig, GRPOTrainer

    from rl_checkpoint.trainers.trl import GatewayCallback

    folder = Path(folder)

    def logged(completion_ids, trainer_state, **_):
        with (folder / ("batches.jsonl" if trainer.model.training else "evaluations.jsonl")).open("a") as log:
            log.write(json.dumps({"step": trainer_state.global_step, "ids": completion_ids}) + "\n")
        # A token counts once, or the policy could collapse onto one, and all its answers would be equal.
        return [sum(token % 2 == 0 for token in set(ids)) / len(ids) for ids in completion_ids]

    class LongLastRollout(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == CUT:
                trainer.vllm_generation.max_completion_length = 200

    args = GRPOConfig(
        str(folder / "run"),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=12,
        temperature=0.7,
        max_steps=CUT + 1,
        save_steps=SAVED,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=CUT - 1,
        logging_steps=1,
        learning_rate=0.003,
    )
    send_weights_by_path(folder / "weights")
    data = Dataset.from_dict({"prompt": [f"Say number {n}" for n in range(40)]})
    held_out = Dataset.from_dict({"prompt": ["Say a letter"]})
    trainer = GRPOTrainer(model, logged, args, data, held_out, callbacks=[LongLastRollout()])
    trainer.add_callback(GatewayCallback(trainer))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
    (folder / "history.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main(*sys.argv[1:])
