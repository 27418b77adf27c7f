"""Checkpointed rollouts for verl's asynchronous trainers.

verl saves the prompts that are in flight, and generates them from scratch on resume. Here each agent-loop
worker records its requests in a capture, and the calls are saved in the folder of verl's checkpoint.

Invariant: saved tokens are restored only with the verl checkpoint that they were saved in. So when a restart
rolls the weights back, it also discards the tokens that the newer weights generated.
"""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import transfer_queue  # type: ignore[import-untyped]
import xxhash

from rl_checkpoint import Capture, Checkpointer, Prefix, open_sink
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.columns import ROUTES
from rl_checkpoint.engines.driver import ABORT, Delta, Driver, Submission
from rl_checkpoint.engines.model_facts import ModelFacts, model_facts
from rl_checkpoint.engines.sampling import RECORDING
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime import versions

with versions.importing("verl"):
    from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ
    from verl.utils import normalize_token_ids
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
    from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
    from verl.workers.rollout.replica import TokenOutput

__all__ = ["CheckpointedClient", "RolloutCallback", "RolloutManager"]

log = logging.getLogger("rl_checkpoint")

_FOLDER = "rollouts"
_PAUSE_AFTER_ABORT = 1.0
_LIMITS = ("max_tokens", "max_new_tokens")
_MEDIA = ("image_data", "video_data", "audio_data")
_KNOWN = {field.name for field in fields(Sampling) if field.name not in RECORDING} | {*_LIMITS, "logprobs"}

_session: ContextVar[tuple[str, Iterator[int]] | None] = ContextVar("session", default=None)


class CheckpointedClient(FullyAsyncLLMServerClient):  # type: ignore[misc]
    """verl's LLM client, extended to record in `capture` each request that is made in a `session`.

    If the capture already holds tokens of a request, generation continues from them.
    """

    def __init__(
        self, config: Any, load_balancer_handle: Any, *, capture: Capture, model: ModelFacts, **kwargs: Any
    ) -> None:
        super().__init__(config, load_balancer_handle, **kwargs)
        # verl sends a request's images with it, so their placeholders are no reason to refuse a call.
        self._capture, self._model = capture, replace(model, media_token_ids=frozenset())
        self._rollout = config.actor_rollout_ref.rollout
        self._unknown_settings: set[str] = set()

    @contextmanager
    def session(self, uid: str, session_id: int) -> Iterator[None]:
        """Gives this task's requests the call ids `uid/session_id/turn`, as verl's own ids are random."""
        token = _session.set((f"{uid}/{session_id}", itertools.count()))
        try:
            yield
        finally:
            _session.reset(token)

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **kwargs: Any
    ) -> Any:
        call_id = self._call_id(sampling_params, kwargs)
        if call_id is None:
            return await super().generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params, **kwargs
            )
        self._begin(call_id, normalize_token_ids(prompt_ids), sampling_params)
        replies: list[Any] = []
        ask = partial(self._ask, request_id, sampling_params, kwargs, replies)
        while (
            await _Attempt(self._capture, call_id, self._model, self._rollout, ask).generate(call_id) == ABORT
        ):
            if not self.config.get("async_training", {}).get("partial_rollout", True):
                break
            await asyncio.sleep(_PAUSE_AFTER_ABORT)
        return _output(self._capture.prefix(call_id), replies, bool(sampling_params.get("logprobs")))

    def _call_id(self, params: dict[str, Any], kwargs: dict[str, Any]) -> str | None:
        """The request's call id, or None if it is not checkpointed and goes to verl's own client."""
        if (session := _session.get()) is None:
            return None
        name, turn = session[0], next(session[1])
        if unknown := params.keys() - _KNOWN:
            for setting in unknown - self._unknown_settings:
                log.warning("requests with the sampling setting %r are not checkpointed", setting)
            self._unknown_settings |= unknown
            return None
        # A tool that runs again may return a different image under the same placeholder tokens, so
        # later turns with media are not checkpointed.
        return None if turn and any(kwargs.get(kind) for kind in _MEDIA) else f"{name}/{turn}"

    def _begin(self, call_id: str, prompt_ids: list[int], params: dict[str, Any]) -> None:
        """Begins the call, unless the capture already has it with the same prompt and settings."""
        limits = (params[name] for name in _LIMITS if params.get(name) is not None)
        limit = next(limits, self._rollout.response_length)
        given = {name: value for name, value in params.items() if name not in (*_LIMITS, "logprobs")}
        given.setdefault("ignore_eos", self._rollout.get("ignore_eos"))
        sampling = Sampling.from_dict(given).to_dict()
        try:
            saved = self._capture.prefix(call_id)
        except InvalidValueError:
            pass
        else:
            if (saved.prompt_ids.tolist(), saved.max_new_tokens, saved.sampling) == (
                prompt_ids,
                limit,
                sampling,
            ):
                return
            log.warning("call %r starts again: its prompt or settings differ from the saved ones", call_id)
            self._capture.release(call_id)
        self._capture.begin(call_id, prompt_ids, max_new_tokens=limit, sampling=sampling)

    async def _ask(
        self,
        request_id: str,
        params: dict[str, Any],
        kwargs: dict[str, Any],
        replies: list[Any],
        submission: Submission,
    ) -> Any:
        """Sends one request with the caller's own settings, since vLLM and SGLang take different ones."""
        request = submission.request
        params = {name: value for name, value in params.items() if name not in _LIMITS}
        params |= {"max_tokens": request.max_tokens, "logprobs": True}
        if "min_tokens" in params:
            params["min_tokens"] = request.min_tokens
        server_seeds = self._rollout.name == "vllm" and self._rollout.get("full_determinism")
        seeded = params.get("seed") is not None or server_seeds
        if seeded and request.in_mid_turn and request.sampling.temperature:
            params["seed"] = submission.seed  # The same seed might repeat the draws that made the prefix.
        reply = await LLMServerClient.generate(
            self, request_id, prompt_ids=request.ids.tolist(), sampling_params=params, **kwargs
        )
        replies.append(reply)
        return reply


class _Attempt(StreamingEngine, Driver):
    """One request to a verl server, which replies only once: when the request ends or is aborted."""

    def __init__(
        self,
        capture: Capture,
        call_id: str,
        model: ModelFacts,
        rollout: Any,
        ask: Callable[[Submission], Awaitable[Any]],
    ) -> None:
        # The server's version is known only from its reply.
        super().__init__(capture, policy_version=int(capture.prefix(call_id).policy_versions.max(initial=0)))
        self.facts, self._ask = model, ask
        self.penalises_prompt = rollout.name != "sglang"

    async def driver(self) -> Driver:
        return self

    async def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        reply = await self._ask(submission)
        version = reply.extra_fields.get("global_steps")
        if version is not None and version < self.policy_version:
            self._begin_again(submission.request.call_id)
            yield Delta(finish_reason=ABORT, policy_version=version)
        else:
            reason = ABORT if reply.stop_reason in ("abort", "aborted") else reply.stop_reason or "stop"
            yield Delta(reply.token_ids, reply.log_probs or (), reason, reply.routed_experts, version)

    def _begin_again(self, call_id: str) -> None:
        """Rewinds the call to its prompt.

        Unlike a restart of the turn, this drops the prompt's routes, which came from the newer weights too.
        """
        log.warning("call %r starts again: it has tokens of newer weights than the server's", call_id)
        has_routes = ROUTES in self.capture.prefix(call_id).columns
        self.capture.rewind(call_id, 0, rows={ROUTES: 0} if has_routes else None)


def _output(prefix: Prefix, replies: list[Any], with_logprobs: bool) -> Any:
    """The call as verl's `TokenOutput`.

    It reports the tokens' own policy versions, so verl's metrics show how stale a restored prefix is.
    """
    versions = (
        prefix.policy_versions.tolist() or [r.extra_fields.get("global_steps") for r in replies] or [None]
    )
    reason = prefix.finish_reason or "aborted"
    return TokenOutput(
        token_ids=prefix.token_ids.tolist(),
        log_probs=prefix.logprobs.tolist() if with_logprobs else [],
        routed_experts=prefix.columns[ROUTES].copy() if ROUTES in prefix.columns else None,
        stop_reason="completed" if reason == "stop" else reason,
        num_preempted=sum(reply.num_preempted or 0 for reply in replies),
        extra_fields={
            "global_steps": versions[-1],
            "min_global_steps": versions[0],
            "max_global_steps": versions[-1],
            "num_cached_tokens": replies[0].extra_fields.get("num_cached_tokens") if replies else None,
        },
    )


class _Worker(AgentLoopWorkerTQ.__ray_actor_class__):  # type: ignore[misc]
    """verl's agent-loop worker, with a `CheckpointedClient` in place of its own client.

    The worker never saves its capture: the manager copies the calls into each of verl's checkpoints.
    """

    def __init__(self, config: Any, llm_client: Any, *args: Any) -> None:
        super().__init__(config, llm_client, *args)
        model = model_facts(self.model_config.hf_config, self.tokenizer, self.model_config.generation_config)
        self._capture = Capture(open_sink("memory://"))
        self._running: set[tuple[str, int]] = set()
        self.llm_client = CheckpointedClient(
            config,
            llm_client._load_balancer,  # noqa: SLF001
            only_hybrid=llm_client._only_hybrid,  # noqa: SLF001
            capture=self._capture,
            model=replace(model, context_length=self.rollout_config.max_model_len or model.context_length),
        )
        self.llm_client.tokenizer = self.tokenizer  # verl's tracing decodes with it.

    async def _run_agent_loop(self, sampling_params: Any, trajectory: Any, **kwargs: Any) -> Any:
        if trajectory["validate"]:
            return await super()._run_agent_loop(sampling_params, trajectory, **kwargs)
        session = kwargs["uid"], kwargs["session_id"]
        self._running.add(session)
        try:
            with self.llm_client.session(*session):
                return await super()._run_agent_loop(sampling_params, trajectory, **kwargs)
        finally:
            self._running.discard(session)

    async def hold(self, uids: set[str], restored: list[Prefix]) -> None:
        """Releases the calls of prompts that are neither in `uids` nor running, and resumes `restored`."""
        needed = uids | {uid for uid, _ in self._running}
        for call_id in self._capture.calls():
            if _uid(call_id) not in needed:
                self._capture.release(call_id)
        for prefix in restored:
            self._capture.resume(prefix)

    async def prefixes(self, uids: set[str]) -> list[Prefix]:
        return [self._capture.prefix(call_id) for call_id in self._capture.calls() if _uid(call_id) in uids]


class RolloutManager(AgentLoopManagerTQ):  # type: ignore[misc]
    """The class to set as `rollout.agent.agent_loop_manager_class`.

    On resume, it sends each prompt's saved calls to the worker that is given the prompt.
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
        super().__init__(config, llm_client, *args, **kwargs)
        self.agent_loop_workers_class = ray.remote(_Worker)
        self._restored: defaultdict[str, list[Prefix]] = defaultdict(list)
        for prefix in _restore(config.trainer):
            self._restored[_uid(prefix.call_id)].append(prefix)

    def generate_sequences(self, prompts: Any) -> None:
        uids = _untrained_uids()
        for uid in self._restored.keys() - uids:
            del self._restored[uid]
        workers = self.agent_loop_workers
        chunks = prompts.chunk(len(workers))
        shares = [[prefix for uid in chunk["uid"] for prefix in self._take(uid)] for chunk in chunks]
        ray.get([w.hold.remote(uids, share or []) for w, share in itertools.zip_longest(workers, shares)])
        ray.get([w.generate_sequences.remote(chunk) for w, chunk in zip(workers, chunks, strict=False)])

    def _take(self, uid: str) -> list[Prefix]:
        """Removes and returns a prompt's restored calls, and dates the prompt by their oldest token.

        verl treats a reissued prompt as new, which would hide its old tokens from the staleness limit.
        """
        prefixes = self._restored.pop(uid, [])
        if versions := [int(prefix.policy_versions[0]) for prefix in prefixes if len(prefix.token_ids)]:
            # Step n samples from the weights of version n - 1.
            transfer_queue.kv_put(key=uid, partition_id="train", tag={"global_steps": min(versions) + 1})
        return prefixes

    def save_rollouts(self, step: int, folder: Path) -> None:
        """Saves the calls of all untrained prompts into verl's checkpoint in `folder`."""
        uids = _untrained_uids()
        held = ray.get([worker.prefixes.remote(uids) for worker in self.agent_loop_workers])
        with Checkpointer(folder / _FOLDER, keep=1) as run:
            capture = run.capture("verl")
            for prefix in itertools.chain(*held):
                capture.resume(prefix)
            run.save(step, [capture], state={"queue": _queue_digest(folder)}, timeout=None)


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


def _restore(trainer: Any) -> list[Prefix]:
    """The calls in the checkpoint that verl resumes from."""
    found = None
    if trainer.resume_mode == "auto":
        found = find_latest_ckpt_path(trainer.default_local_dir)
    elif trainer.resume_mode == "resume_path":
        found = trainer.resume_from_path
    if found is None:
        return []
    last, store = None, Path(found, _FOLDER)
    if store.exists():
        with Checkpointer(store, read_only=True) as run:
            last = run.restore()
    if last is None or last.state["queue"] != _queue_digest(Path(found)):
        log.warning("no rollouts were saved with %s, so those in flight start from their prompts", found)
        return []
    for call_id, problem in last.problems.items():
        log.warning("part of rollout %s will be generated again: %s", call_id, problem)
    return list(last.prefixes.values())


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


def _uid(call_id: str) -> str:
    return call_id.rsplit("/", 2)[0]
