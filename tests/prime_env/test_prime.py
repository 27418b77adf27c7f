"""prime-rl's own inference pool and rollout client, in front of its own server on the vLLM that it pins."""

from pathlib import Path

import real_engines
import verifiers.v1 as vf
from own_clients import TOKENS, VLLM, Answer, WithOwnClients
from prime_rl.configs.orchestrator import TrainSamplingConfig
from prime_rl.configs.shared import ClientConfig
from prime_rl.utils.client import InferencePool
from renderers import DefaultRendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.dialects import ChatDialect

# The orchestrator's configuration adds these to every environment that samples from the policy.
ADDED = {"top_k": -1, "min_p": 0.0, "return_token_ids": True}


class TestOnItsOwnServer(WithOwnClients):
    updates_from_disk = True

    @staticmethod
    def serve(folder):
        flags = real_engines.flags(VLLM | {"model": folder, "served-model-name": None})
        variables = real_engines.VLLM_ON_THE_CPU | {"VLLM_USE_V2_MODEL_RUNNER": "0"}
        return real_engines.server(Path(__file__).with_name("prime_server.py"), *flags, **variables)

    class Clients:
        def __init__(self, model, root, addresses):
            self._model, self._version = model, 0
            self._config = ClientConfig(base_url=f"{root}/v1", admin_base_url=addresses)

        async def open(self):
            self._pool = InferencePool(
                self._config, self._model, "renderer", renderer_config=DefaultRendererConfig()
            )
            await self._pool.wait_for_ready(self._model, timeout=60)
            self._client = TrainClient(self._pool.train_client)

        async def close(self):
            await self._client.close()
            for client in self._pool.admin_clients:
                await client.aclose()

        async def generate(self, prompt):
            extra = ADDED | {"cache_salt": str(self._version)}
            settings = TrainSamplingConfig(max_completion_tokens=TOKENS, extra_body=extra).to_sampling_args()
            body = {"model": self._model, "messages": [{"role": "user", "content": prompt}]}
            reply = await self._client.get_response(
                ChatDialect(), body, vf.SamplingConfig(**settings), prompt
            )
            tokens = reply.tokens
            return Answer(tokens.prompt_ids, tokens.completion_ids, tokens.completion_logprobs)

        async def update(self, folder, step):
            await self._pool.update_weights(Path(folder), step=step)
            self._version = step
