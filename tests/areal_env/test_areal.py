"""AReaL's own remote engines. They update SGLang from disk, and vLLM by a stand-in for a transfer."""

import asyncio
import os
import time
import uuid
from functools import partial
from unittest import mock

import aiohttp
import real_engines
import sglang_setup
from areal.api import ModelRequest, ParamSpec, WeightUpdateMeta
from areal.api.alloc_mode import ModelAllocation
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.engine.vllm_remote import RemotevLLMEngine
from areal.utils import name_resolve, names
from own_clients import TOKENS, Answer, WithOwnClients, steps_of, vllm_with_stand_ins


class Clients:
    """The calls of `update` are those of AReaL's training engines, in their order."""

    def __init__(self, model, root, addresses):
        self._addresses = [address.removeprefix("http://") for address in addresses]
        self._config = InferenceEngineConfig(
            experiment_name="test", trial_name=uuid.uuid4().hex, consumer_batch_size=1, backend=self.backend
        )
        self._engine = self.engine_class(self._config)
        self._names = f"{model}/../names"
        self.versions = {}
        """The versions that AReaL has given to the tokens of each answer."""

    async def open(self):
        name_resolve.reconfigure(NameResolveConfig(nfs_record_root=self._names))
        with mock.patch.dict(os.environ, AREAL_LLM_SERVER_ADDRS=",".join(self._addresses)):
            await asyncio.to_thread(self._engine.initialize, train_data_parallel_size=1)

    async def close(self):
        await asyncio.to_thread(self._engine.destroy)

    async def generate(self, prompt):
        settings = GenerationHyperparameters(max_new_tokens=TOKENS, stop_token_ids=[2])
        reply = await self._engine.agenerate(ModelRequest(input_ids=list(prompt.encode()), gconfig=settings))
        self.versions[tuple(reply.output_tokens)] = reply.output_versions
        return Answer(reply.input_tokens, reply.output_tokens, reply.output_logprobs)

    async def update(self, folder, step):
        def update():
            self._engine.pause()
            self._engine.pause_generation()
            self.transfer(folder)
            self._engine.continue_generation()
            self._engine.set_version(step)
            self._engine.resume()

        await asyncio.to_thread(update)


class OnAReaL(WithOwnClients):
    def check_across_an_update(self, job, answers):
        """AReaL dates a whole reply by its present version, so its pause must end the reply."""
        super().check_across_an_update(job, answers)
        for answer in answers:
            assert job.clients.versions[tuple(answer.token_ids)] == steps_of(answer, job.models)


class TestOnSGLang(OnAReaL):
    updates_from_disk = True

    @staticmethod
    def serve(folder):
        return sglang_setup.serve(folder, {"enable-return-routed-experts": None})

    def hold_still(self, root):
        real_engines.post(f"{root}/pause_generation", {"mode": "in_place"}, sglang_setup.ADMIN_KEY)

    class Clients(Clients):
        engine_class, backend = RemoteSGLangEngine, "sglang:d1"

        async def update(self, folder, step):
            """This SGLang is newer than AReaL's own, and its admin routes need the server's key."""
            key = {"Authorization": f"Bearer {sglang_setup.ADMIN_KEY}"}
            with mock.patch("aiohttp.ClientSession", partial(aiohttp.ClientSession, headers=key)):
                await super().update(folder, step)

        def transfer(self, folder):
            meta = WeightUpdateMeta(type="disk", path=folder, clear_checkpoint_after_load=False)
            loading = self._engine.update_weights_from_disk(meta)
            written = names.update_weights_from_disk(
                "test", self._config.trial_name, self._engine.get_version()
            )
            name_resolve.add(written, str(time.time()), replace=True)
            loading.result()


class TestOnVLLM(OnAReaL):
    serve = staticmethod(vllm_with_stand_ins)

    class Clients(Clients):
        engine_class, backend = RemotevLLMEngine, "vllm:d1"

        def transfer(self, folder):
            meta = WeightUpdateMeta(
                type="xccl",
                gen_allocation=ModelAllocation.from_str(f"vllm:d{len(self._addresses)}"),
                nccl_master_address="127.0.0.1",
                nccl_master_port=0,
                nccl_group_name=folder,
            )
            self._engine.init_weights_update_group(meta).result()
            for bucket in ("first", "second"):
                self._engine.update_weights_from_distributed(
                    meta, [ParamSpec(bucket, (1,), "float32")]
                ).result()
