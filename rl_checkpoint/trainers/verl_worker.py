"""verl's agent-loop worker, extended to record its rollouts in a capture. `RolloutManager` starts these.

The calls of one prompt are a *group*, and their ids are `group/session_id/turn`.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from rl_checkpoint import CaptureSpec, Prefix
from rl_checkpoint.cluster import CaptureActor
from rl_checkpoint.config import UPDATE_CUT_TIMEOUT
from rl_checkpoint.engines.model_facts import model_facts
from rl_checkpoint.runtime import versions
from rl_checkpoint.trainers.verl_client import CheckpointedClient

with versions.importing("verl"):
    from verl.trainer.ppo.v1 import AgentLoopWorkerTQ


def group_of(call_id: str) -> str:
    """Returns the name of the group that a call belongs to."""
    return call_id.rsplit("/", 2)[0]


class VerlCaptureWorker(AgentLoopWorkerTQ.__ray_actor_class__, CaptureActor):  # type: ignore[misc]
    """An agent-loop worker that, once `start` has run, has a `CheckpointedClient` in place of verl's."""

    def __init__(self, *args: Any) -> None:
        # This constructor must exist: Ray would pickle an inherited one by value, and so break its `super`.
        super().__init__(*args)
        self._groups: dict[str, str] = {}
        """The group of each untrained prompt, by uid."""
        self._running: dict[tuple[str, int], str] = {}
        """The group of each running agent loop, by its prompt's uid and its session id."""

    async def can_see_path(self, path: str) -> bool:
        """Whether this path exists on the worker's node. It shows whether the driver's folder is shared."""
        return os.path.exists(path)

    async def start(self, spec: CaptureSpec) -> None:
        """Opens the capture, and replaces the client. verl's constructor has no place for the spec."""
        CaptureActor.__init__(self, spec)
        model = model_facts(self.model_config.hf_config, self.tokenizer, self.model_config.generation_config)
        self.llm_client: Any = CheckpointedClient(
            self.config,
            self.llm_client._load_balancer,  # noqa: SLF001
            only_hybrid=self.llm_client._only_hybrid,  # noqa: SLF001
            capture=self.capture,
            model=replace(model, context_length=self.rollout_config.max_model_len or model.context_length),
        )
        self.llm_client.tokenizer = self.tokenizer  # verl's tracing decodes with it.

    async def _run_agent_loop(self, sampling_params: Any, trajectory: Any, **kwargs: Any) -> Any:
        uid = kwargs["uid"]
        session_id = kwargs["session_id"]
        if trajectory["validate"] or uid not in self._groups:
            return await super()._run_agent_loop(sampling_params, trajectory, **kwargs)
        group = self._groups[uid]
        self._running[uid, session_id] = group
        try:
            with self.llm_client.session(group, session_id):
                return await super()._run_agent_loop(sampling_params, trajectory, **kwargs)
        finally:
            del self._running[uid, session_id]

    async def release_other_groups(self, groups: dict[str, str]) -> list[str]:
        """Releases the calls that are neither running nor in one of `groups`, and returns their ids.

        `groups` names the group of each untrained prompt, by uid.
        """
        self._groups = groups
        needed = {*groups.values(), *self._running.values()}
        released = [call_id for call_id in self.capture.calls() if group_of(call_id) not in needed]
        # The calls are made durable first, because a restart that catches up trains on them again.
        if released:
            await self.capture.acut(UPDATE_CUT_TIMEOUT)
        for call_id in released:
            self.capture.release(call_id)
        return released

    async def resume_calls(
        self, prefixes: Collection[Prefix], groups: Collection[str] = ()
    ) -> dict[str, int]:
        """Resumes `prefixes`, none of which may be running, in place of any older copies.

        It returns the oldest policy version in each of `groups` that has a token.
        """
        live = set(self.capture.calls())
        for prefix in prefixes:
            if prefix.call_id in live:
                self.capture.release(prefix.call_id)
            self.capture.resume(prefix)
        oldest: dict[str, int] = {}
        for call_id in self.capture.calls():
            group = group_of(call_id)
            if group in groups and (first := self.capture.prefix(call_id).policy_versions[:1].tolist()):
                oldest[group] = min(first[0], oldest.get(group, first[0]))
        return oldest

    async def fingerprint(self, version: int, like: Mapping[str, Any] | None) -> Any:
        """Returns the result of `CheckpointedClient.fingerprint` to the driver."""
        return await self.llm_client.fingerprint(version, like)
