"""The adapter for verl's asynchronous trainers.

By itself, verl saves the prompts that are in flight, and generates their answers from scratch on resume. Here
each agent-loop worker records its tokens (`verl_worker.py`, `verl_client.py`) and streams them into a store
beside verl's checkpoints. `RolloutCallback` commits that store whenever verl saves, and `RolloutManager`
restores it and sends each prompt to the worker that has its tokens.

The calls of one prompt are a *group*. verl gives a prompt a random uid each time it draws it, so a group's
name begins with a hash of the prompt. By that hash, a prompt that was drawn after the checkpoint finds its
calls when it is drawn again.

Invariant: saved tokens come back only with the verl checkpoint that they follow. Tokens of later weights,
which the kill has lost, come back only once verl has trained its way to those weights again (*catching up*).
Until then their prompt is not sent to a worker. For that, each step is *reported* to the `Checkpointer`. A
step that was reported and not saved before a kill is *lost*.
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
from rl_checkpoint.checkpoint.hooks import (
    catch_up_of,
    keep_earlier_logs,
    keep_later_calls,
    later_calls,
    lost_calls,
    start_over,
)
from rl_checkpoint.cluster import RaySink
from rl_checkpoint.config import CATCH_UP_STEPS, STREAM_EVERY
from rl_checkpoint.errors import CheckpointError, FencedError, InvalidValueError
from rl_checkpoint.jobs.calls import read_later
from rl_checkpoint.runtime import versions
from rl_checkpoint.site import load_profile
from rl_checkpoint.trainers import verl_job
from rl_checkpoint.trainers.verl_client import CheckpointedClient, chunk_tokens
from rl_checkpoint.trainers.verl_worker import VerlCaptureWorker, group_of

with versions.importing("verl"):
    from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ
    from verl.utils.tensordict_utils import index_select_tensor_dict
    from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

__all__ = ["CheckpointedClient", "RolloutCallback", "RolloutManager"]

log = logging.getLogger("rl_checkpoint")

_STORE_FOLDER = "rollouts"
_TOKENS_FOLDER = "rollout_tokens"
_KEEP = 100
"""How many checkpoints the store keeps if verl keeps all of its own."""


class RolloutManager(AgentLoopManagerTQ):  # type: ignore[misc]
    """verl's agent-loop manager, extended to checkpoint the rollouts in flight. verl constructs it.

    Name it in `actor_rollout_ref.rollout.agent.agent_loop_manager_class`, and name `RolloutCallback` in
    `trainer.checkpoint_callback_class`. The tokens are stored in `rollouts` under
    `trainer.default_local_dir`. On resume, each prompt goes to the worker that holds its saved calls.

    Args:
        config: verl's config. Its optional section `rl_checkpoint` may set `chunk_tokens`, `catch_up` and
            `catch_up_wait`.
        llm_client: verl's `FullyAsyncLLMServerClient`, which each worker replaces with a
            `CheckpointedClient`.
        *args: Passed on to verl's manager.
        **kwargs: Passed on to verl's manager.

    Raises:
        ValueError: The trainer is not asynchronous, no checkpoint callback is set, or a setting under
            `rl_checkpoint` is invalid.
        StorageError: When the workers start, if the store cannot be read or written.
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
        # This checks the setting now, in the driver. Each worker reads it again.
        chunk_tokens(config)
        self._catches_up = verl_job.catches_up(config)
        self._catch_up_wait = verl_job.catch_up_wait(config)
        super().__init__(config, llm_client, *args, **kwargs)
        self.agent_loop_workers_class = ray.remote(VerlCaptureWorker)
        self._store = Path(config.trainer.default_local_dir, _STORE_FOLDER).absolute()
        self._lineage = uuid.uuid4().hex
        """A random id that goes into each prompt's hash, so a run that starts over finds no earlier group."""
        self._groups: dict[str, str] = {}
        """The group of each untrained prompt, by uid."""
        self._worker_of_group: dict[str, int] = {}
        """The index of the worker that holds each restored group, until its prompt is sent there."""
        self._other_store_calls: Mapping[str, Prefix] = {}
        """The calls that were restored from another run's store, or from one inside verl's checkpoint."""
        self._stored_calls: defaultdict[str, set[str]] = defaultdict(set)
        """By group, the ids of the calls that no worker holds. They are read when their prompt is sent."""
        self._last_growth: dict[str, int] = {}
        """By group, the version of the last lost step in which it got tokens. Its prompt waits for that."""
        self._unsent: list[Any] = []
        """The batches of prompts that wait until verl has trained a lost step again."""
        self._trained: list[str] = []
        """The calls that were trained or evicted since the last report."""
        self._reported_version = -1
        self._reported_at = time.monotonic()
        self._timer: threading.Timer | None = None
        """Ends the catch-up if verl does not reach the next lost step in time."""
        self._lock = threading.Lock()
        """Guards this object's state between verl's thread and the timer's."""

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
        ray.get([worker.start.remote(self._run.capture_spec(f"worker-{index}")) for index, worker in workers])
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
        # The restored step is reported too, since a save during a catch-up comes before that step's report.
        self._reported_version = step - 1

    def _sink(self) -> RaySink | None:
        """Returns None if every worker can write to the store, or else a sink that writes on this node.

        A run that has used such a sink keeps it, since its tokens lie there.
        """
        tokens = self._store.with_name(_TOKENS_FOLDER)
        self._store.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._store.parent) as probe:
            is_shared = all(
                ray.get([worker.can_see_path.remote(probe.name) for worker in self.agent_loop_workers])
            )
        if not is_shared:
            log.warning("not all workers can reach %s, so their tokens pass through this node", self._store)
        elif not tokens.exists():
            return None
        return RaySink(tokens, units=1, nodes=[ray.get_runtime_context().get_node_id()])

    def _restore(self, folder: Path | None, step: int, digest: str) -> bool:
        """Restores the calls that belong to verl's checkpoint in `folder`. Returns whether it found them.

        `folder` is None if verl starts from its first model. `digest` identifies the checkpoint or that
        model.
        """
        identity = verl_job.identity_of(self.config)
        is_automatic = self.config.trainer.resume_mode == "auto"
        if folder:
            # Release 0.1.0 kept a store inside each checkpoint. Now one store lies beside all checkpoints. It
            # is another run's if verl resumes from that run's checkpoint.
            stores = [folder / _STORE_FOLDER, folder.parent / _STORE_FOLDER]
        else:
            stores = [self._store] if is_automatic else []
        for store in stores:
            is_own_store = store.resolve() == self._store.resolve()
            if is_own_store:
                last = self._restore_own_store(step, identity, is_automatic)
            else:
                last = _read_other_store(store, step)
            if last and last.state["queue"] == digest:
                break
        else:
            start_over(self._run, step, identity)
            return False
        if not is_own_store:
            start_over(self._run, step, identity)
            self._other_store_calls = {**last.prefixes, **last.later}
        for call_id, problem in last.problems.items():
            log.warning("part of rollout %s will be generated again: %s", call_id, problem)
        saved = {group_of(call_id) for call_id in last.prefixes}
        self._lineage = last.state.get("lineage", self._lineage)
        self._groups = last.state.get("groups", {uid: uid for uid in saved})
        self._worker_of_group = {  # The captures are named "worker-N".
            group_of(call): int(name.split("-")[1]) for call, name in last.assignment.items()
        }
        evicted = saved - set(self._groups.values())
        lost = lost_calls(self._run)
        for call_id in (*(self._other_store_calls or last.later), *lost):
            if (group := group_of(call_id)) not in evicted:
                self._stored_calls[group].add(call_id)
                self._last_growth[group] = max(lost.get(call_id, -1), self._last_growth.get(group, -1))
        return True

    def _restore_own_store(self, step: int, identity: object, is_automatic: bool) -> Checkpoint | None:
        """Restores `step` from this run's store, or returns None if the store does not have it.

        A step older than the newest is a rollback, which drops the later work, unless verl has fallen back to
        it because a background save never finished.
        """
        if step not in self._run.steps():
            return None
        may_lag = is_automatic and verl_job.saves_in_background(self.config)
        catch_up: bool | None = None  # The job catches up only if `step` is the newest.
        if not self._catches_up:
            catch_up = False
        elif may_lag:
            catch_up = True
        workers = self.agent_loop_workers
        keep_later_calls(self._run)
        return self._run.restore(workers, step, identity=identity, catch_up=catch_up, group_by=group_of)

    def generate_sequences(self, prompts: Any) -> None:
        """Sends a batch of prompts to the workers, and first reports the step if the weights are new."""
        if prompts.get("validate"):
            super().generate_sequences(prompts)
            return
        with self._lock:
            self._forget_trained()
            self._name_groups(prompts)
            self._release_trained()
            version = prompts["global_steps"] - 1  # Step n samples from the weights of version n - 1.
            if self._catches_up and version > self._reported_version:
                self._report(version)
            self._unsent.append(prompts)
            self._send_ready()

    def _forget_trained(self) -> None:
        """Forgets the groups whose prompts have left verl's queue."""
        for uid in self._groups.keys() - _untrained_uids():
            group = self._groups.pop(uid)
            self._stored_calls.pop(group, None)
            self._worker_of_group.pop(group, None)

    def _name_groups(self, prompts: Any) -> None:
        """Gives each new prompt a stored group with the same hash, oldest first, or else a new group."""
        unclaimed = defaultdict(list)
        for group in sorted(self._stored_calls.keys() - set(self._groups.values()), reverse=True):
            unclaimed[group.partition("-")[0]].append(group)
        for uid, prompt in zip(prompts["uid"], prompts["raw_prompt"], strict=True):
            if uid not in self._groups:
                text = json.dumps([self._lineage, prompt], default=_hash_of)
                digest = xxhash.xxh3_128_hexdigest(text.encode())
                new = f"{digest}-{prompts['global_steps']:09}-{uid}"
                self._groups[uid] = unclaimed[digest].pop() if unclaimed[digest] else new

    def _release_trained(self) -> None:
        """Has the workers release the calls of forgotten groups, and notes their ids for the next report."""
        released = ray.get(
            [worker.release_other_groups.remote(self._groups) for worker in self.agent_loop_workers]
        )
        if self._catches_up:
            self._trained += [call_id for call_ids in released for call_id in call_ids]

    def _report(self, version: int) -> None:
        """Reports the servers' new version to the `Checkpointer`, and how long its step took.

        If that step was lost in a restart, the calls that grew in it become available. A timer then limits
        the wait for the next lost step.
        """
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
        self._reported_version = version
        self._reported_at = time.monotonic()
        # A save takes the worker's copy of a call, so a worker that holds an older copy gets the new one now.
        prefixes: list[list[Prefix]] = [[] for _ in workers]
        held = [call_id for call_id in grown.call_ids if group_of(call_id) in self._worker_of_group]
        for prefix in self._read(held):
            prefixes[self._worker_of_group[group_of(prefix.call_id)]].append(prefix)
        shares = zip(workers, prefixes, strict=True)
        ray.get([worker.resume_calls.remote(share) for worker, share in shares if share])
        if self._timer:
            self._timer.cancel()
        if lost := catch_up_of(self._run).steps.lost:
            # The note is the number of seconds that the step took before the restart.
            seconds = min(self._catch_up_wait + 2 * lost[0].note, threading.TIMEOUT_MAX)
            self._timer = threading.Timer(seconds, self._stop_waiting, (version, seconds))
            self._timer.daemon = True
            self._timer.start()

    def _stop_waiting(self, version: int, seconds: float) -> None:
        """Ends a catch-up that has stalled, and sends the prompts that wait. The timer calls it.

        verl may need those prompts to fill its batch, and would then wait for ever. All of them go on from
        the same version, so which tokens are dropped does not depend on how the answers turned out.
        """
        with self._lock:
            if self._reported_version == version:
                # If another job has taken the store, the next report raises that in verl's own thread.
                with suppress(FencedError):
                    self._run.stop_catching_up(f"verl has not reached it within {seconds:.0f} s")
                self._send_ready()

    def _send_ready(self) -> None:
        """Sends the prompts whose calls have no tokens in the lost steps that are still ahead."""
        lost = catch_up_of(self._run).steps.lost
        batches = self._unsent
        self._unsent = []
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
        """Sends these rows to the workers that hold their calls, and spreads the others evenly."""
        workers = self.agent_loop_workers
        uids = list(prompts["uid"])
        shares: defaultdict[int, list[int]] = defaultdict(list)
        for position, row in enumerate(rows):
            even_share = position * len(workers) // len(rows)
            shares[self._worker_of_group.get(self._groups[uids[row]], even_share)].append(row)
        answers = []
        for index, share in shares.items():
            groups = {self._groups[uids[row]] for row in share}
            if restored := {
                group for group in groups if group in self._worker_of_group or group in self._stored_calls
            }:
                call_ids = [call_id for group in restored for call_id in self._stored_calls.pop(group, ())]
                answers.append(workers[index].resume_calls.remote(self._read(call_ids), restored))
            for group in restored:
                self._worker_of_group.pop(group, None)
        oldest = {group: version for found in ray.get(answers) for group, version in found.items()}
        for uid in (uids[row] for row in rows):
            # verl tags a prompt that it sends again with the present step, which would hide its old tokens
            # from the staleness limit.
            if (version := oldest.get(self._groups[uid])) is not None:
                tag = {"global_steps": min(version + 1, prompts["global_steps"])}
                transfer_queue.kv_put(key=uid, partition_id="train", tag=tag)
        batches = {index: index_select_tensor_dict(prompts, share) for index, share in shares.items()}
        ray.get([workers[index].generate_sequences.remote(batch) for index, batch in batches.items()])

    def _read(self, call_ids: Iterable[str]) -> list[Prefix]:
        return list(read_later(self._other_store_calls or later_calls(self._run), call_ids).values())

    def save_rollouts(self, step: int, folder: Path) -> None:
        """Saves the calls of all untrained prompts, to go with verl's checkpoint in `folder`.

        A failure is only a warning, so that training goes on. It raises `FencedError` if another job has
        opened the store.
        """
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
    """Saves the rollouts in flight with each of verl's checkpoints. verl constructs it.

    Name it in `trainer.checkpoint_callback_class`. If you have a checkpoint callback already, derive that
    from this class, and call its `on_save`.
    """

    def on_save(self, trainer: Any, global_step: int, checkpoint_dir: str, **_: Any) -> None:
        """Saves the calls of all untrained prompts. A store that fails only logs a warning.

        Args:
            trainer: verl's trainer.
            global_step: The step that verl has just saved.
            checkpoint_dir: The folder of that checkpoint.
            **_: Any further arguments from verl, which are ignored.

        Raises:
            ValueError: The trainer's agent-loop manager is not a `RolloutManager`.
            FencedError: Another job has opened the store.
        """
        if not isinstance(trainer.agent_loop_manager, RolloutManager):
            raise InvalidValueError(
                "nothing has recorded the rollouts: set "
                f"+actor_rollout_ref.rollout.agent.agent_loop_manager_class={__name__}.RolloutManager"
            )
        trainer.agent_loop_manager.save_rollouts(global_step, Path(checkpoint_dir))


def _read_other_store(store: Path, step: int) -> Checkpoint | None:
    """Reads a step from a store that is not this run's own. Returns None if it has no such step."""
    if not store.exists():
        return None
    tokens = store.with_name(_TOKENS_FOLDER)
    with Checkpointer(store, sink=open_sink(tokens) if tokens.exists() else None, read_only=True) as run:
        return run.restore(step=step) if step in run.steps() else None


def _untrained_uids() -> set[str]:
    """Returns the uids of the prompts in verl's queue.

    verl removes a prompt from the queue when it samples the prompt's group for training, or evicts it.
    """
    tags = (transfer_queue.kv_list("train") or {}).get("train", {})
    return {key for key, tag in tags.items() if tag.get("is_prompt")}


def _hash_of(value: object) -> str:
    """Hashes a part of a prompt that is not JSON, such as an image."""
    return xxhash.xxh3_128_hexdigest(pickle.dumps(value))
