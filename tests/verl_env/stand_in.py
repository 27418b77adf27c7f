"""A server that answers as verl's do, from a script. Token n of a sequence is 100 + n."""

import asyncio
from pathlib import Path

import hydra
import numpy as np
import ray
import verl
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import get_router_handle


def verl_config(*overrides):
    with hydra.initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None
    ):
        return hydra.compose("ppo_trainer", ["actor_rollout_ref.rollout.name=vllm", *overrides])


class Server:
    def __init__(self):
        self.requests, self.replies, self.version = [], [], 0

    async def script(self, version, replies):
        """A reply is (a count or a list of tokens, stop reason). Requests beyond them never return."""
        self.requests, self.replies, self.version = [], list(replies), version

    async def seen(self):
        return self.requests

    async def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        self.requests.append((prompt_ids, sampling_params))
        if not self.replies:
            await asyncio.Event().wait()
        tokens, reason = self.replies.pop(0)
        if isinstance(tokens, int):
            tokens = [100 + len(prompt_ids) + i for i in range(min(tokens, sampling_params["max_tokens"]))]
        rows = len(prompt_ids) + len(tokens) - 1
        routes = np.stack([np.arange(rows), np.full(rows, self.version)], 1)[:, None].astype(np.uint8)
        return TokenOutput(
            token_ids=tokens,
            log_probs=[-token / 4 for token in tokens] if tokens and sampling_params["logprobs"] else None,
            routed_experts=routes if tokens else None,
            stop_reason=reason,
            extra_fields={"global_steps": self.version},
        )


class Servers:
    """One stand-in behind verl's own load balancer."""

    def __init__(self):
        self._server = ray.remote(Server).remote()
        self.balancer = get_router_handle({"stand-in": self._server})

    def script(self, version, *replies):
        ray.get(self._server.script.remote(version, replies))

    def seen(self):
        return ray.get(self._server.seen.remote())
