"""TRL's `AsyncGRPOTrainer` on the CPU. It logs what it trains on, and keeps every adapter that it publishes.

Two stand-ins take the place of what needs a GPU: the attention kernel, and the device's peak speed.
"""

import json
import shutil
import sys
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

STEPS, SAVED, MAX_STALENESS = 16, 10, 3


def even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, **_):
    import torch
    from torch.nn.attention.bias import causal_lower_right

    parts = []
    for at in range(len(cu_seqlens_q) - 1):
        q = query[cu_seqlens_q[at] : cu_seqlens_q[at + 1]].transpose(0, 1)
        k, v = (x[cu_seqlens_k[at] : cu_seqlens_k[at + 1]].transpose(0, 1) for x in (key, value))
        mask = causal_lower_right(q.shape[1], k.shape[1])
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale))
    return torch.cat(parts, 1).transpose(0, 1)


def main(model, folder, url, life, waits_after):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers.trainer_utils import get_last_checkpoint
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer
    from trl.trainer import async_grpo_trainer as module

    from rl_checkpoint.trainers.trl import GatewayCallback

    module._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=attention)
    module.get_peak_flops_per_device = lambda *_, **__: 1.0
    folder, batches = Path(folder), deque()
    collate, publish = module.DataCollatorForRollout.torch_call, module.save_lora_adapter

    def collate_and_note(self, examples):
        batches.append([sample for row in examples[0] for sample in row.samples])
        return collate(self, examples)

    def publish_and_keep(model, accelerator, name, path):
        publish(model, accelerator, name, path)
        shutil.copytree(path, folder / "adapters" / f"{life}-{trainer.state.global_step}")

    class Trainer(AsyncGRPOTrainer):
        def training_step(self, *arguments):
            if self.state.global_step == int(waits_after):
                (folder / f"waiting-{life}").touch()
                while not (folder / f"go-on-{life}").exists():
                    time.sleep(0.05)
            with (folder / "trained.jsonl").open("a") as log:
                for sample in batches.popleft():
                    row = {
                        name: sample[name].tolist()
                        for name in ("input_ids", "completion_mask", "old_log_probs")
                    }
                    log.write(json.dumps(row | {"life": int(life), "step": self.state.global_step}) + "\n")
            return super().training_step(*arguments)

    module.DataCollatorForRollout.torch_call, module.save_lora_adapter = collate_and_note, publish_and_keep
    args = AsyncGRPOConfig(
        str(folder / "run"),
        vllm_server_base_url=url,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        max_steps=STEPS,
        save_steps=SAVED,
        max_staleness=MAX_STALENESS,
        num_generations=2,
        max_completion_length=24,
        token_budget=256,
        gradient_accumulation_steps=1,
        max_concurrent_rollouts=4,
        learning_rate=0.01,
        lr_scheduler_type="constant",
    )
    prompts = [
        [{"role": "system", "content": ""}, {"role": "user", "content": f"Say {n}"}] for n in range(200)
    ]
    trainer = Trainer(
        model,
        reward_funcs=even_tokens,
        args=args,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"]),
    )
    trainer.add_callback(GatewayCallback(trainer))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))


if __name__ == "__main__":
    main(*sys.argv[1:])
