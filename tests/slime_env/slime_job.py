"""slime's own train.py on Ray, with a stand-in for Megatron. As a script, it is the job that gets killed.

The stand-in's weights depend on every token that it has trained on, so only the same batches rebuild them.
"""

import json
import shutil
import time
import zlib
from pathlib import Path

import ray
import slime_on_cpu  # noqa: F401
import torch
from safetensors.torch import load_file, save_file

PARALLEL = {"dp_size": 1, "cp_size": 1, "vpp_size": 1, "microbatch_group_size_per_vp_stage": 1}
LATEST = "latest_checkpointed_iteration.txt"
WEIGHTS = "model.safetensors"


def seed_of(batch):
    (shard,) = batch
    return zlib.crc32(repr(sorted(ids.tolist() for ids in ray.get(shard.inner)["tokens"])).encode())


class Trainer:
    """It has the methods that slime calls on a training process. The test looks into `args.dump_details`."""

    def init(self, args, role, **_):
        self.args, self.pushes = args, 0
        latest = Path(args.load, LATEST)
        self.step = int(latest.read_text()) + 1 if latest.exists() else 0
        folder = Path(args.load, f"iter_{self.step - 1:07d}" if self.step else "")
        self.weights = load_file(folder / WEIGHTS)
        return self.step

    def set_rollout_manager(self, manager):
        ray.get(manager.set_train_parallel_config.remote(PARALLEL))

    def train(self, rollout_id, batch, external_data):
        shared = Path(self.args.dump_details)
        (shared / f"training-{rollout_id}").touch()
        while (shared / f"hold-{rollout_id}").exists():
            time.sleep(0.05)
        noise = torch.Generator().manual_seed(seed_of(batch))
        for _, tensor in sorted(self.weights.items()):
            tensor += 0.02 * torch.randn(tensor.shape, generator=noise)
        self.step += 1

    def save_model(self, rollout_id, force_sync):
        self._write(Path(self.args.save, f"iter_{rollout_id:07d}"))
        Path(self.args.save, LATEST).write_text(str(rollout_id))

    def update_weights(self):
        self.pushes += 1
        self._write(Path(self.args.update_weight_disk_dir, f"weight_v{self.pushes:06d}"))
        self._write(Path(self.args.dump_details, f"step-{self.step}"))

    def clear_memory(self):
        pass

    def _write(self, folder):
        shutil.copytree(self.args.hf_checkpoint, folder, dirs_exist_ok=True)
        save_file(self.weights, folder / WEIGHTS, {"format": "pt"})


async def generate(args, sample, sampling_params):
    """The user's own function. It writes down the gateway's field of each reply."""
    from slime.rollout import sglang_rollout
    from slime.utils import http_utils

    async def post(*arguments, **options):
        reply = await http_utils.post(*arguments, **options)
        with Path(args.dump_details, "replies.jsonl").open("a") as file:
            print(json.dumps({"ids": reply["output_ids"]} | reply["rl_checkpoint"][0]), file=file)
        return reply

    sglang_rollout.post = post
    return await sglang_rollout.generate(args, sample, sampling_params)


async def reward(args, sample):
    return float(sum(sample.tokens) % 2)


def main():
    import train
    from slime.ray import placement_group

    from rl_checkpoint.cluster import local_cluster

    class OnTheCpu(placement_group.RayTrainGroup):
        def _allocate_gpus_for_actor(self, *_):
            self._actor_handlers = [ray.remote(Trainer).remote()]

    placement_group.RayTrainGroup = OnTheCpu
    train.create_placement_groups = lambda args: dict.fromkeys(("actor", "rollout"))
    args = train.parse_args()
    with local_cluster():
        train.train(args)


if __name__ == "__main__":
    main()
