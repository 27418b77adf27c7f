"""SkyRL's own inference client and weight sync, on real vLLM."""

import asyncio

import real_engines
import skyrl_job
from own_clients import (
    TOKENS,
    Answer,
    WithOwnClients,
    assert_routes_are_the_models,
    event_loop,
    make_model,
    steps_of,
    until_in_mid_answer,
    vllm_with_stand_ins,
)
from real_engines import Servers, count, status
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.inference_servers.setup import build_new_inference_client
from transformers import AutoTokenizer


class Clients:
    def __init__(self, model, root, addresses, **more):
        more["generator.sampling_params.max_generate_length"] = TOKENS
        self._cfg = skyrl_job.config(model, root, addresses, **more)
        self._client, _ = build_new_inference_client(self._cfg, AutoTokenizer.from_pretrained(model))
        self._dispatch = skyrl_job.Dispatch(self._cfg, self._client, lambda _: self._folder)

    async def open(self):
        assert await self._client.get_world_size() == (len(self._client.server_urls), 1)
        await asyncio.to_thread(self._dispatch.init_weight_sync_state, self._client)

    async def close(self):
        await self._client.aclose()

    async def generate(self, prompt):
        request = {
            "prompt_token_ids": [ids := list(prompt.encode())],
            "sampling_params": get_sampling_params_for_backend("vllm", self._cfg.generator.sampling_params),
            "session_ids": [prompt],
            "cache_salt": str(self._client.weight_version),
        }
        reply = await self._client.generate(request)
        (routes,) = reply.get("rollout_expert_indices") or [None]
        return Answer(ids, reply["response_ids"][0], reply["response_logprobs"][0], routes)

    async def update(self, folder, step):
        self._folder = folder
        await self._dispatch.save_weights_for_sampler()


class TestOnVLLM(WithOwnClients):
    serve, Clients = staticmethod(vllm_with_stand_ins), Clients


def test_an_answer_with_expert_routes_outlives_a_killed_server(tmp_path):
    folder = make_model(tmp_path / "model", 0, experts=True)
    with Servers(lambda: vllm_with_stand_ins(folder, routes=True)) as servers:
        roots = servers.start({}, {})
        with real_engines.gateway(tmp_path / "store", roots) as gateway, event_loop() as submit:
            with_routes = {"generator.inference_engine.enable_return_routed_experts": True}
            clients = Clients(folder, gateway, [gateway], **with_routes)
            submit(clients.generate("Wait")).result()  # This runner is slow to give the fingerprint on a CPU.
            until_in_mid_answer(gateway, futures := [submit(clients.generate("Routes")) for _ in range(4)])
            servers.kill(max(status(gateway)["upstreams"], key=lambda one: one["requests"])["url"])
            answers = [future.result() for future in futures]
            submit(clients.close()).result()
            assert count(gateway, "continuations", "")
            assert status(gateway)["counts"]["requests"] == {"continued": 5}
    model = real_engines.load_model(folder)
    for answer in answers:
        assert set(steps_of(answer, [model])) == {0}
        assert_routes_are_the_models(answer, model)
