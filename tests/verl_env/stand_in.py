"""A server that answers as verl's do, from a script. Token n of a sequence is 100 + n."""

import asyncio
from pathlib import Path

import hydra
import numpy as np
import ray
import verl
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import get_router_handle

FIRST_PLANNED = 48_000
"""No prompt has a token this high."""


def verl_config(*overrides):
    with hydra.initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None
    ):
        return hydra.compose("ppo_trainer", ["actor_rollout_ref.rollout.name=vllm", *overrides])


class Server:
    def __init__(self):
        self.requests, self.replies, self.version = [], [], 0
        self.plan, self.life, self.drift, self.parked = None, 0, 0.0, 0
        self.updated = asyncio.Event()

    async def script(self, version, replies):
        """A reply is (a count or a list of tokens, stop reason). Requests beyond them never return."""
        self.requests, self.replies, self.version = [], list(replies), version
        self.plan, self.drift = None, 0.0

    async def follow(self, plan, life, drift):
        """Answers by `plan`, a function of the prompt that says how many versions its answer spans.

        Each version gives an answer two tokens, which name the life and the version.
        """
        self.plan, self.life, self.drift = plan, life, drift
        self.requests, self.parked = [], 0

    async def update(self, version):
        self.version, self.parked = version, 0
        self.updated.set()
        self.updated = asyncio.Event()

    async def waiting(self):
        """How many requests wait for the next version."""
        return self.parked

    async def _planned(self, prompt_ids):
        life, answer = self.life, [token for token in prompt_ids if token >= FIRST_PLANNED]
        if answer and answer[-1] % 100 == self.version:
            self.parked += 1
            await self.updated.wait()
        if life != self.life:
            await asyncio.Event().wait()
        self.requests.append((prompt_ids, self.version))
        is_last = len(answer) + 2 == 2 * self.plan(prompt_ids)
        return TokenOutput(
            token_ids=[FIRST_PLANNED + 100 * life + self.version] * 2,
            log_probs=[-1.0] * 2,
            stop_reason="completed" if is_last else "aborted",
            extra_fields={"global_steps": self.version},
        )

    def _probed(self, prompt_ids, params):
        """A fingerprint's request. The scores are laid out as by verl's `extract_prompt_logprobs`."""
        tokens = list(range(1, params["max_tokens"] + 1))
        fields = {"global_steps": self.version}
        if params.get("prompt_logprobs") == 0:
            fields["prompt_logprobs"] = [[-token - self.drift] for token in prompt_ids[1:]] + [[0.0]]
        logprobs = [-token - self.drift for token in tokens]
        return TokenOutput(token_ids=tokens, log_probs=logprobs, stop_reason="completed", extra_fields=fields)

    async def seen(self):
        return self.requests

    async def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        if prompt_ids[0] == 0:
            return self._probed(prompt_ids, sampling_params)
        if self.plan:
            return await self._planned(prompt_ids)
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

    def follow(self, plan, life, drift=0.0):
        ray.get(self._server.follow.remote(plan, life, drift))

    def update(self, version):
        ray.get(self._server.update.remote(version))

    def waiting(self):
        return ray.get(self._server.waiting.remote())
