"""Checkpointed rollouts for verl's asynchronous trainers.

verl saves the prompts that are in flight, and generates them from scratch on resume. Here each agent-loop
worker is a capture actor that streams into a store beside verl's checkpoints, and is saved with each of them.

Invariant: saved tokens come back only with the verl checkpoint that they follow, and only as far as its
weights generated them.

The calls of one prompt are a *group*, and their ids are `group/session_id/turn`. verl gives a prompt a random
uid each time it draws it, so a group's name begins with a hash of the prompt. By that, a prompt that was
first drawn after the checkpoint finds its calls when it is drawn again.
"""

import asyncio
import json
import logging
import os
import pickle
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import transfer_queue  # type: ignore[import-untyped]
import xxhash

from rl_checkpoint import CaptureSpec, Checkpoint, Checkpointer, Prefix, open_sink
from rl_checkpoint.cluster import CaptureActor, RaySink
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.engines.model_facts import model_facts
from rl_checkpoint.errors import CheckpointError, FencedError, InvalidValueError
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.runtime import versions
from rl_checkpoint.site import load_profile
from rl_checkpoint.trainers.verl_client import CheckpointedClient, chunk_tokens

with versions.importing("verl"):
    from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
    from verl.utils.tensordict_utils import index_select_tensor_dict
    from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

__all__ = ["CheckpointedClient", "RolloutCallback", "RolloutManager"]

log = logging.getLogger("rl_checkpoint")

_FOLDER, _TOKENS = "rollouts", "rollout_tokens"
_KEEP = 100
"""How many steps the store keeps if verl keeps all its checkpoints."""


class _Worker(AgentLoopWorkerTQ.__ray_actor_class__, CaptureActor):  # type: ignore[misc]
    """verl's agent-loop worker. Once it is started, it has a `CheckpointedClient` in place of verl's."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)  # Ray would pickle an inherited constructor by value, and break its `super`.
        self._groups: dict[str, str] = {}
        self._running: dict[tuple[str, int], str] = {}

    async def sees(self, path: str) -> bool:
        return os.path.exists(path)

    async def start(self, spec: CaptureSpec) -> None:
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
        group = self._running[uid, session_id] = self._groups[uid]
        try:
            with self.llm_client.session(group, session_id):
                return await super()._run_agent_loop(sampling_params, trajectory, **kwargs)
        finally:
            del self._running[uid, session_id]

    async def hold(
        self, groups: dict[str, str], prefixes: Collection[Prefix] = (), asked: Collection[str] = ()
    ) -> dict[str, int]:
        """Resumes `prefixes`, and releases the calls that are neither running nor in one of `groups`.

        `groups` names the group of each untrained prompt, by uid. It returns the oldest policy version of
        each of the `asked` groups that has a token.
        """
        self._groups = groups
        needed = {*groups.values(), *self._running.values()}
        for prefix in prefixes:
            self.capture.resume(prefix)
        oldest: dict[str, int] = {}
        for call_id in self.capture.calls():
            if (group := _group(call_id)) not in needed:
                self.capture.release(call_id)
            elif group in asked and (first := self.capture.prefix(call_id).policy_versions[:1].tolist()):
                oldest[group] = min(first[0], oldest.get(group, first[0]))
        return oldest


class RolloutManager(AgentLoopManagerTQ):  # type: ignore[misc]
    """The class to set as `rollout.agent.agent_loop_manager_class`.

    On resume, it sends each prompt to the worker that holds its saved calls.
    """

    def __init__(self, config: Any, llm_client: Any, *args: Any, **kwargs: Any) -> None:
        if type(llm_client) is not FullyAsyncLLMServerClient:
            raise InvalidValueError(
                f"RolloutManager replaces FullyAsyncLLMServerClient, not {type(llm_client).__name__}: "
                "set trainer.v1.trainer_mode to colocate_async or separate_async"
            )
        if not config.trainer.get("checkpoint_callback_class"):
            raise InvalidValueError(
                "nothing would save the rollouts: "
                f"set trainer.checkpoint_callback_class={__name__}.RolloutCallback"
            )
        chunk_tokens(config)
        super().__init__(config, llm_client, *args, **kwargs)
        self.agent_loop_workers_class = ray.remote(_Worker)
        self._store = Path(config.trainer.default_local_dir, _FOLDER).absolute()
        self._lineage = uuid.uuid4().hex
        """It goes into each prompt's hash, so a run that starts over finds no group of an earlier one."""
        self._groups: dict[str, str] = {}
        """The group of each untrained prompt, by uid."""
        self._holders: dict[str, int] = {}
        """Which worker a restored group is on, until its prompt is sent there."""
        self._unplaced: Mapping[str, Prefix] = {}
        """The restored calls that are on no worker. `_waiting` has their ids, by group."""
        self._waiting: defaultdict[str, list[str]] = defaultdict(list)

    async def _init_agent_loop_workers(self) -> None:
        await super()._init_agent_loop_workers()
        await asyncio.to_thread(self._start)

    def _start(self) -> None:
        """Opens the store, restores it and saves once, so that a store that fails is noticed now."""
        kept = self.config.trainer.get("max_actor_ckpt_to_keep")
        site = load_profile().config
        self._run = Checkpointer(
            self._store,
            keep=kept + 1 if kept else _KEEP,  # verl may save in the background, and so lag by a step.
            sink=self._sink(),
            config=replace(site, stream_every=site.stream_every or STREAM_EVERY),
        )
        workers = enumerate(self.agent_loop_workers)
        ray.get([worker.start.remote(self._run.capture_spec(f"worker-{at}")) for at, worker in workers])
        folder = _resumed_checkpoint(self.config.trainer)
        step = int(folder.name.split("global_step_")[-1]) if folder else 0
        digest = _queue_digest(folder) if folder else None
        if folder and not self._restore(folder, step, digest):
            log.warning("no rollouts were saved with %s, so those in flight start from their prompts", folder)
        self._save(step, digest)

    def _sink(self) -> RaySink | None:
        """None if every worker can write to the store. Otherwise an actor on this node writes for them."""
        tokens = self._store.with_name(_TOKENS)
        self._store.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._store.parent) as probe:
            is_shared = all(ray.get([worker.sees.remote(probe.name) for worker in self.agent_loop_workers]))
        if not is_shared:
            log.warning("not all workers can reach %s, so their tokens pass through this node", self._store)
        elif not tokens.exists():
            return None
        return RaySink(tokens, units=1, nodes=[ray.get_runtime_context().get_node_id()])

    def _restore(self, folder: Path, step: int, digest: str | None) -> bool:
        """Takes up the calls that follow verl's checkpoint in `folder`. Returns whether it found them."""
        last: Checkpoint | None = None
        # Release 0.1.0 kept a store in each checkpoint. The other lies beside them, perhaps in another run.
        for store in (folder / _FOLDER, folder.parent / _FOLDER):
            if store.resolve() == self._store.resolve():
                if step in self._run.steps():
                    last = self._run.restore(self.agent_loop_workers, step, group_by=_group)
            elif store.exists():
                tokens = store.with_name(_TOKENS)
                with Checkpointer(
                    store, sink=open_sink(tokens) if tokens.exists() else None, read_only=True
                ) as run:
                    last = run.restore(step=step) if step in run.steps() else None
            if last and last.state["queue"] == digest:
                break
        else:
            return False
        for call_id, problem in last.problems.items():
            log.warning("part of rollout %s will be generated again: %s", call_id, problem)
        saved = {_group(call_id) for call_id in last.prefixes}
        self._lineage = last.state.get("lineage", self._lineage)
        self._groups = last.state.get("groups", {uid: uid for uid in saved})
        self._holders = {_group(call): int(name.split("-")[1]) for call, name in last.assignment.items()}
        self._unplaced = last.later if last.assignment else {**last.prefixes, **last.later}
        evicted = saved - set(self._groups.values())
        for call_id in self._unplaced:
            if _group(call_id) not in evicted:
                self._waiting[_group(call_id)].append(call_id)
        return True

    def generate_sequences(self, prompts: Any) -> None:
        if prompts.get("validate"):
            super().generate_sequences(prompts)
            return
        self._forget_trained()
        self._name_groups(prompts)
        workers = self.agent_loop_workers
        uids = list(prompts["uid"])
        rows: list[list[int]] = [[] for _ in workers]
        asked: list[set[str]] = [set() for _ in workers]
        prefixes: list[list[Prefix]] = [[] for _ in workers]
        for row, uid in enumerate(uids):
            group = self._groups[uid]
            at = self._holders.get(group, row * len(workers) // len(uids))
            rows[at].append(row)
            if self._holders.pop(group, None) is not None or group in self._waiting:
                asked[at].add(group)
                prefixes[at] += read_later(self._unplaced, self._waiting.pop(group, ())).values()
        holds = [
            worker.hold.remote(self._groups, prefixes[at], asked[at]) for at, worker in enumerate(workers)
        ]
        oldest = {group: version for found in ray.get(holds) for group, version in found.items()}
        for uid in uids:
            # verl takes a reissued prompt for new, which would hide its old tokens from the staleness limit.
            if (version := oldest.get(self._groups[uid])) is not None:
                tag = {"global_steps": version + 1}  # Step n samples from the weights of version n - 1.
                transfer_queue.kv_put(key=uid, partition_id="train", tag=tag)
        shares = {at: index_select_tensor_dict(prompts, share) for at, share in enumerate(rows) if share}
        ray.get([workers[at].generate_sequences.remote(share) for at, share in shares.items()])

    def _forget_trained(self) -> None:
        uids = _untrained_uids()
        for uid in self._groups.keys() - uids:
            self._waiting.pop(self._groups.pop(uid), None)

    def _name_groups(self, prompts: Any) -> None:
        """Gives each new prompt a group that waits for it, or else a new one."""
        free = defaultdict(list)
        for group in sorted(self._waiting.keys() - set(self._groups.values())):
            free[group.partition("-")[0]].append(group)
        for uid, prompt in zip(prompts["uid"], prompts["raw_prompt"], strict=True):
            if uid not in self._groups:
                text = json.dumps([self._lineage, prompt], default=_hash_of)
                digest = xxhash.xxh3_128_hexdigest(text.encode())
                self._groups[uid] = free[digest].pop() if free[digest] else f"{digest}-{uid}"

    def save_rollouts(self, step: int, folder: Path) -> None:
        """Saves the calls of all untrained prompts, to go with verl's checkpoint in `folder`."""
        self._forget_trained()
        try:
            self._save(step, _queue_digest(folder))
        except FencedError:
            raise
        except (CheckpointError, OSError) as error:
            log.warning("a resume from step %d will generate its rollouts in flight anew: %s", step, error)

    def _save(self, step: int, digest: str | None) -> None:
        ray.get([worker.hold.remote(self._groups) for worker in self.agent_loop_workers])
        state = {"queue": digest, "lineage": self._lineage, "groups": self._groups}
        self._run.save(step, self.agent_loop_workers, state=state, policy_version=step)


class RolloutCallback(CheckpointCallback):  # type: ignore[misc]
    """The class to set as `trainer.checkpoint_callback_class`.

    It adds the rollouts in flight to each of verl's checkpoints.
    """

    def on_save(self, trainer: Any, global_step: int, checkpoint_dir: str, **_: Any) -> None:
        if not isinstance(trainer.agent_loop_manager, RolloutManager):
            raise InvalidValueError(
                "nothing has recorded the rollouts: set "
                f"+actor_rollout_ref.rollout.agent.agent_loop_manager_class={__name__}.RolloutManager"
            )
        trainer.agent_loop_manager.save_rollouts(global_step, Path(checkpoint_dir))


def _resumed_checkpoint(trainer: Any) -> Path | None:
    """The folder of the checkpoint that verl resumes from."""
    found = None
    if trainer.resume_mode == "auto":
        found = find_latest_ckpt_path(trainer.default_local_dir)
    elif trainer.resume_mode == "resume_path":
        found = trainer.resume_from_path
    return None if found is None else Path(found).absolute()


def _queue_digest(folder: Path) -> str:
    """A hash of the checkpoint's TransferQueue snapshot.

    It tells this checkpoint from one that the run wrote to the same folder before a restart.
    """
    digest = xxhash.xxh3_128()
    for path in sorted(filter(Path.is_file, (folder / "transfer_queue").rglob("*"))):
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()


def _untrained_uids() -> set[str]:
    """The ids of the prompts in verl's queue.

    verl removes a prompt from the queue when it samples the prompt's group for training, or evicts it.
    """
    tags = (transfer_queue.kv_list("train") or {}).get("train", {})
    return {key for key, tag in tags.items() if tag.get("is_prompt")}


def _hash_of(value: object) -> str:
    """Stands for a part of a prompt that is not JSON, such as an image."""
    return xxhash.xxh3_128_hexdigest(pickle.dumps(value))


def _group(call_id: str) -> str:
    return call_id.rsplit("/", 2)[0]
