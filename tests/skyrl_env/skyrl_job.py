"""A SkyRL job without GPUs. As a script, it is the trainer that gets killed.

The trainers' loops, their checkpoints, the generator and the clients are SkyRL's. The training is not:
the weights of each step lie ready in a folder, which the transfer names.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import skyrl_gym
from manual import EXAMPLES
from skyrl.backends.skyrl_train.weight_sync.control_plane import SkyrlWeightSyncClient
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.entrypoints import main_base
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl_gym.envs.base_text_env import BaseTextEnv

BATCH, GROUP = 2, 2
STEPS, SAVE_EVERY = 8, 4


def config(model, root, addresses, **more):
    settings = {
        "trainer.policy.model.path": model,
        "trainer.placement.colocate_all": False,
        "generator.inference_engine.run_engines_locally": False,
        "generator.inference_engine.external_proxy_url": root,
        "generator.inference_engine.external_server_urls": addresses,
        "generator.inference_engine.served_model_name": "tiny",
        "generator.inference_engine.enable_ray_prometheus_stats": False,
    } | more
    return SkyRLTrainConfig.from_cli_overrides(
        [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    )


class Dispatch(WorkerDispatch):
    """It syncs weights as SkyRL does. `folder_of(step)` has the weights after that many steps."""

    def __init__(self, cfg, client, folder_of):
        super().__init__(cfg, None, inference_engine_client=client)
        self.step, self._folder_of = 0, folder_of

    def init_weight_sync_state(self, client):
        self._sender = SkyrlWeightSyncClient(client.server_urls)
        self._sender.init_weight_transfer_engine({})

    def _broadcast_to_inference_engines(self, client, model_id=None):
        self._sender.start_weight_update()
        for chunk in range(2):
            self._sender.update_weights({"folder": self._folder_of(self.step), "chunk": chunk})
        self._sender.finish_weight_update()
        self._sender.reset_prefix_cache()

    def save_checkpoint(self, model, folder, tokenizer):
        Path(folder).write_text(str(self.step))

    def load_checkpoint(self, model, folder, **_):
        self.step = int(Path(folder).read_text())

    def get_lcm_dp_size(self):
        return 1

    def dp_size(self, model):
        return 1

    def finalize_pending_saves(self, model):
        pass


class Parity(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()

    def step(self, action):
        return {"observations": [], "reward": float(len(action) % 2), "done": True, "metadata": {}}


def without_gpus(trainer_class, folder, stops_in):
    class Trainer(trainer_class):
        def fwd_logprobs_values_reward(self, batch):
            batch["values"] = None
            return batch

        def train_critic_and_policy(self, batch):
            if self.global_step == stops_in:
                (folder / "stopped").touch()
                time.sleep(3600)
            self.dispatch.step += 1
            rows = zip(batch["sequences"], batch["attention_mask"], strict=True)
            samples = sorted(ids[mask.bool()].tolist() for ids, mask in rows)
            with (folder / "batches").open("a") as file:
                print(json.dumps([self.global_step, samples]), file=file)
            return {}

        def _cleanup_old_checkpoints(self):
            pass

    return Trainer


def main(folder, models, root, addresses, stops_in, settings):
    folder = Path(folder)
    for name, prompts in (("train", BATCH * STEPS), ("eval", 2)):
        rows = [{"prompt": [{"role": "user", "content": f"{name} {number}"}]} for number in range(prompts)]
        (folder / f"{name}.json").write_text(json.dumps(rows))
    defaults = {
        "data.train_data": [f"{folder}/train.json"],
        "data.val_data": [f"{folder}/eval.json"],
        "data.dataloader.num_workers": 0,
        "environment.env_class": "parity",
        "generator.n_samples_per_prompt": GROUP,
        "generator.sampling_params.max_generate_length": 40,
        "generator.eval_sampling_params.max_generate_length": 8,
        "trainer.train_batch_size": BATCH,
        "trainer.policy_mini_batch_size": BATCH,
        "trainer.algorithm.use_kl_loss": False,
        "trainer.ckpt_interval": SAVE_EVERY,
        "trainer.eval_interval": 3,
        "trainer.ckpt_path": f"{folder}/checkpoints",
        "trainer.export_path": f"{folder}/exports",
        "trainer.log_path": f"{folder}/logs",
        "trainer.logger": "console",
        "trainer.log_mfu": False,
        "trainer.enable_ray_gpu_monitor": False,
        "trainer.print_example_interval": 0,
    }
    cfg = config(models[0], root, addresses, **defaults | settings)
    skyrl_gym.register("parity", entry_point=Parity)
    trainer_class = FullyAsyncRayPPOTrainer if cfg.trainer.fully_async.enabled else main_base.RayPPOTrainer
    main_base.RayPPOTrainer = without_gpus(trainer_class, folder, stops_in)
    main_base.PromptDataset = lambda **arguments: PromptDataset(**arguments | {"num_workers": 1})
    exec(EXAMPLES["docs/guides/skyrl.md:1"], manual := {"__name__": "manual"})
    experiment = manual["Experiment"](cfg)
    client = experiment.get_inference_client()
    trainer = experiment.get_trainer(
        cfg=cfg,
        tracker=experiment.get_tracker(),
        tokenizer=experiment.tokenizer,
        train_dataset=experiment.train_dataset,
        eval_dataset=experiment.eval_dataset,
        inference_engine_client=client,
        generator=experiment.get_generator(cfg, experiment.tokenizer, client),
        colocate_pg=None,
    )
    trainer.trajectory_logger = experiment.get_trajectory_logger()
    trainer.dispatch = Dispatch(cfg, client, models.__getitem__)
    asyncio.run(trainer.train())


if __name__ == "__main__":
    os.environ["HF_DATASETS_CACHE"] = f"{json.loads(sys.argv[1])['folder']}/datasets"
    main(**json.loads(sys.argv[1]))
