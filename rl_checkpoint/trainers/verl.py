"""Checkpointed rollouts for verl's asynchronous trainers.

verl saves the prompts that are in flight, and generates them from scratch on resume. Here each agent-loop
worker is a capture actor that streams into a store beside verl's checkpoints, and is saved with each of them.

Invariant: saved tokens come back only with the verl checkpoint that they follow. Those of later weights come
back as the run catches up, and until then their prompt is not sent to a worker.

verl gives a prompt a random uid each time it draws it, so the name of a prompt's group begins with a hash of
the prompt. By that, a prompt that was drawn after the checkpoint finds its calls when it is drawn again.
"""

import asyncio
import json
import logging
import pickle
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import transfer_queue  # type: ignore[import-untyped]
import xxhash

from rl_checkpoint import Checkpoint, Checkpointer, Prefix, open_sink
from rl_checkpoint.checkpoint.checkpointer import report_step
from rl_checkpoint.checkpoint.hooks import catch_up_of, keep_earlier_logs, later_calls, lost_calls, start_over
from rl_checkpoint.cluster import RaySink
from rl_checkpoint.config import CATCH_UP_STEPS, STREAM_EVERY
from rl_checkpoint.errors import CheckpointError, FencedError, InvalidValueError
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.runtime import versions
from rl_checkpoint.site import load_profile
from rl_checkpoint.trainers import verl_job
from rl_checkpoint.trainers.verl_client import CheckpointedClient, chunk_tokens
from rl_checkpoint.trainers.verl_worker import CaptureWorker, group_of

with versions.importing("verl"):
    from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ
    from verl.utils.tensordict_utils import index_select_tensor_dict
    from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

__all__ = ["CheckpointedClient", "RolloutCallback", "RolloutManager"]

log = logging.getLogger("rl_checkpoint")

_FOLDER, _TOKENS = "rollouts", "rollout_tokens"
_KEEP = 100
"""How many steps the store keeps if verl keeps all its checkpoints."""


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
        self._catches_up = verl_job.catches_up(config)
        self._catch_up_wait = verl_job.catch_up_wait(config)
        super().__init__(config, llm_client, *args, **kwargs)
        self.agent_loop_workers_class = ray.remote(CaptureWorker)
        self._store = Path(config.trainer.default_local_dir, _FOLDER).absolute()
        self._lineage = uuid.uuid4().hex
        """It goes into each prompt's hash, so a run that starts over finds no group of an earlier one."""
        self._groups: dict[str, str] = {}
        """The group of each untrained prompt, by uid."""
        self._holders: dict[str, int] = {}
        """Which worker a restored group is on, until its prompt is sent there."""
        self._foreign: Mapping[str, Prefix] = {}
        """The calls that were restored from another store than ours."""
        self._stored: defaultdict[str, set[str]] = defaultdict(set)
        """By group, the ids of the calls that are read from a store when its prompt is sent."""
        self._last_growth: dict[str, int] = {}
        """By group, the last lost version under which its calls grew."""
        self._unsent: list[Any] = []
        """Batches of prompts that wait for a lost version."""
        self._trained: list[str] = []
        """The calls that were trained or evicted since the last report."""
        self._reported = -1
        self._reported_at = time.monotonic()
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()
        """The timer holds it too."""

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
            catch_up_steps=max(CATCH_UP_STEPS, self.config.trainer.get("save_freq") or 0),
            sink=self._sink(),
            config=replace(site, stream_every=site.stream_every or STREAM_EVERY),
        )
        workers = enumerate(self.agent_loop_workers)
        ray.get([worker.start.remote(self._run.capture_spec(f"worker-{at}")) for at, worker in workers])
        folder = verl_job.resumed_checkpoint(self.config.trainer)
        step = int(folder.name.split("global_step_")[-1]) if folder else 0
        model = self.config.actor_rollout_ref.model
        digest = verl_job.queue_digest(folder) if folder else verl_job.first_model_digest(model)
        if not self._restore(folder, step, digest) and folder:
            log.warning("no rollouts were saved with %s, so those in flight start from their prompts", folder)
        self._save(step, digest)
        if self._catches_up and verl_job.saves_in_background(self.config):
            keep_earlier_logs(self._run)
        self._trained.clear()
        self._reported = step - 1  # A save in the middle of a catch-up comes before the report of its step.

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

    def _restore(self, folder: Path | None, step: int, digest: str) -> bool:
        """Takes up the calls that follow verl's checkpoint in `folder`. Returns whether it found them."""
        identity = verl_job.identity_of(self.config)
        is_automatic = self.config.trainer.resume_mode == "auto"
        # Release 0.1.0 kept a store in each checkpoint. The other lies beside them, perhaps in another run.
        stores = [folder / _FOLDER, folder.parent / _FOLDER] if folder else [self._store] * is_automatic
        for store in stores:
            is_ours = store.resolve() == self._store.resolve()
            last = self._restore_ours(step, identity, is_automatic) if is_ours else _look(store, step)
            if last and last.state["queue"] == digest:
                break
        else:
            start_over(self._run, step, identity)
            return False
        if not is_ours:
            start_over(self._run, step, identity)
            self._foreign = {**last.prefixes, **last.later}
        for call_id, problem in last.problems.items():
            log.warning("part of rollout %s will be generated again: %s", call_id, problem)
        saved = {group_of(call_id) for call_id in last.prefixes}
        self._lineage = last.state.get("lineage", self._lineage)
        self._groups = last.state.get("groups", {uid: uid for uid in saved})
        self._holders = {group_of(call): int(name.split("-")[1]) for call, name in last.assignment.items()}
        evicted, lost = saved - set(self._groups.values()), lost_calls(self._run)
        for call_id in (*(self._foreign or last.later), *lost):
            if (group := group_of(call_id)) not in evicted:
                self._stored[group].add(call_id)
                self._last_growth[group] = max(lost.get(call_id, -1), self._last_growth.get(group, -1))
        return True

    def _restore_ours(self, step: int, identity: object, is_automatic: bool) -> Checkpoint | None:
        """An older step than the newest is a rollback, unless verl falls back to it of its own accord."""
        if step not in self._run.steps():
            return None
        may_lag = is_automatic and verl_job.saves_in_background(self.config)
        catch_up = (may_lag or None) if self._catches_up else False
        workers = self.agent_loop_workers
        return self._run.restore(workers, step, identity=identity, catch_up=catch_up, group_by=group_of)

    def generate_sequences(self, prompts: Any) -> None:
        if prompts.get("validate"):
            super().generate_sequences(prompts)
            return
        with self._lock:
            self._forget_trained()
            self._name_groups(prompts)
            self._release_trained()
            version = prompts["global_steps"] - 1  # Step n samples from the weights of version n - 1.
            if self._catches_up and version > self._reported:
                self._report(version)
            self._unsent.append(prompts)
            self._send_ready()

    def _forget_trained(self) -> None:
        for uid in self._groups.keys() - _untrained_uids():
            group = self._groups.pop(uid)
            self._stored.pop(group, None)
            self._holders.pop(group, None)

    def _name_groups(self, prompts: Any) -> None:
        """Gives each new prompt a stored group, or else a new one. Equal prompts get the oldest first."""
        free = defaultdict(list)
        for group in sorted(self._stored.keys() - set(self._groups.values()), reverse=True):
            free[group.partition("-")[0]].append(group)
        for uid, prompt in zip(prompts["uid"], prompts["raw_prompt"], strict=True):
            if uid not in self._groups:
                text = json.dumps([self._lineage, prompt], default=_hash_of)
                digest = xxhash.xxh3_128_hexdigest(text.encode())
                new = f"{digest}-{prompts['global_steps']:09}-{uid}"
                self._groups[uid] = free[digest].pop() if free[digest] else new

    def _release_trained(self) -> None:
        released = ray.get([worker.keep_only.remote(self._groups) for worker in self.agent_loop_workers])
        if self._catches_up:
            self._trained += [call_id for call_ids in released for call_id in call_ids]

    def _report(self, version: int) -> None:
        """Logs the servers' new version, and how long its step took. If it was lost, its calls come back."""
        workers = self.agent_loop_workers
        grown = report_step(
            self._run,
            version,
            workers,
            self._trained,
            lambda like: ray.get(workers[0].fingerprint.remote(version, like)),
            max_staleness=verl_job.max_staleness(self.config),
            note=time.monotonic() - self._reported_at,
        )
        self._trained = []
        self._reported = version
        self._reported_at = time.monotonic()
        # A save takes a worker's copy of a call, so that must not be the older one.
        prefixes: list[list[Prefix]] = [[] for _ in workers]
        for prefix in self._read(call_id for call_id in grown.call_ids if group_of(call_id) in self._holders):
            prefixes[self._holders[group_of(prefix.call_id)]].append(prefix)
        ray.get([worker.take_up.remote(some) for worker, some in zip(workers, prefixes, strict=True) if some])
        if self._timer:
            self._timer.cancel()
        if lost := catch_up_of(self._run).steps.lost:
            seconds = min(self._catch_up_wait + 2 * lost[0].note, threading.TIMEOUT_MAX)
            self._timer = threading.Timer(seconds, self._stop_waiting, (version, seconds))
            self._timer.daemon = True
            self._timer.start()

    def _stop_waiting(self, version: int, seconds: float) -> None:
        """verl may need the prompts that wait in order to fill its batch, and would then wait for ever.

        All of them go on from the same version, so what is dropped does not depend on how they turned out.
        """
        with self._lock:
            if self._reported == version:
                with suppress(FencedError):  # The next report raises it in verl's own thread.
                    self._run.stop_catching_up(f"verl has not reached it within {seconds:.0f} s")
                self._send_ready()

    def _send_ready(self) -> None:
        """Sends the prompts whose calls have no tokens in the lost steps that are still ahead."""
        lost = catch_up_of(self._run).steps.lost
        batches, self._unsent = self._unsent, []
        for prompts in batches:
            ready: list[int] = []
            waiting: list[int] = []
            for row, uid in enumerate(prompts["uid"]):
                if group := self._groups.get(uid):
                    must_wait = lost and self._last_growth.get(group, -1) >= lost[0].version
                    (waiting if must_wait else ready).append(row)
            if waiting:
                self._unsent.append(index_select_tensor_dict(prompts, waiting))
            if ready:
                self._send(prompts, ready)

    def _send(self, prompts: Any, rows: list[int]) -> None:
        """Sends these rows to the workers that hold their calls, and shares the others out."""
        workers, uids = self.agent_loop_workers, list(prompts["uid"])
        shares: defaultdict[int, list[int]] = defaultdict(list)
        for place, row in enumerate(rows):
            shares[self._holders.get(self._groups[uids[row]], place * len(workers) // len(rows))].append(row)
        answers = []
        for at, share in shares.items():
            groups = {self._groups[uids[row]] for row in share}
            if restored := {group for group in groups if group in self._holders or group in self._stored}:
                call_ids = [call_id for group in restored for call_id in self._stored.pop(group, ())]
                answers.append(workers[at].take_up.remote(self._read(call_ids), restored))
            for group in restored:
                self._holders.pop(group, None)
        oldest = {group: version for found in ray.get(answers) for group, version in found.items()}
        for uid in (uids[row] for row in rows):
            # verl takes a reissued prompt for new, which would hide its old tokens from the staleness limit.
            if (version := oldest.get(self._groups[uid])) is not None:
                tag = {"global_steps": min(version + 1, prompts["global_steps"])}
                transfer_queue.kv_put(key=uid, partition_id="train", tag=tag)
        batches = {at: index_select_tensor_dict(prompts, share) for at, share in shares.items()}
        ray.get([workers[at].generate_sequences.remote(batch) for at, batch in batches.items()])

    def _read(self, call_ids: Iterable[str]) -> list[Prefix]:
        return list(read_later(self._foreign or later_calls(self._run), call_ids).values())

    def save_rollouts(self, step: int, folder: Path) -> None:
        """Saves the calls of all untrained prompts, to go with verl's checkpoint in `folder`."""
        with self._lock:
            self._forget_trained()
            try:
                self._save(step, verl_job.queue_digest(folder))
            except FencedError:
                raise
            except (CheckpointError, OSError) as error:
                log.warning(
                    "a resume from step %d will generate its rollouts in flight anew: %s", step, error
                )

    def _save(self, step: int, digest: str) -> None:
        self._release_trained()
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


def _look(store: Path, step: int) -> Checkpoint | None:
    """That step of a store which is not this run's own."""
    if not store.exists():
        return None
    tokens = store.with_name(_TOKENS)
    with Checkpointer(store, sink=open_sink(tokens) if tokens.exists() else None, read_only=True) as run:
        return run.restore(step=step) if step in run.steps() else None


def _untrained_uids() -> set[str]:
    """The ids of the prompts in verl's queue.

    verl removes a prompt from the queue when it samples the prompt's group for training, or evicts it.
    """
    tags = (transfer_queue.kv_list("train") or {}).get("train", {})
    return {key for key, tag in tags.items() if tag.get("is_prompt")}


def _hash_of(value: object) -> str:
    """Stands for a part of a prompt that is not JSON, such as an image."""
    return xxhash.xxh3_128_hexdigest(pickle.dumps(value))
