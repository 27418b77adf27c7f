"""`CheckpointedClient`, through which verl's agent loops send their requests to the inference servers.

It records each request as a call in the worker's capture, and continues a call that has saved tokens. The
rules for continuing are those of every engine, so they come from `engines/`: `_ServerDriver` only translates
between that package and verl's servers.
"""

import asyncio
import itertools
import logging
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from functools import partial
from typing import Any

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.config import FINGERPRINT_TIMEOUT
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.columns import ROUTES
from rl_checkpoint.engines.driver import ABORT, Delta, Driver, Submission
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.plan import why_not_continued
from rl_checkpoint.engines.sampling import RECORDING
from rl_checkpoint.errors import TransientError
from rl_checkpoint.format.fingerprint import START, Fingerprint
from rl_checkpoint.jobs.calls import CallFinder
from rl_checkpoint.runtime import checks, versions

with versions.importing("verl"):
    from verl.utils import normalize_token_ids
    from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
    from verl.workers.rollout.replica import TokenOutput

log = logging.getLogger("rl_checkpoint")

_PAUSE_AFTER_ABORT = 1.0
_CHUNK_TOKENS = 1_024
_ABORTED = ("abort", "aborted")
_LIMITS = ("max_tokens", "max_new_tokens")
_PLAIN_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "repetition_penalty": 1.0,
    "ignore_eos": True,
}
"""The settings under which a fingerprint is taken: the model's own distribution, with no early end."""
_MEDIA = ("image_data", "video_data", "audio_data")
_SUPPORTED_SETTINGS = {field.name for field in fields(Sampling) if field.name not in RECORDING} | {
    *_LIMITS,
    "logprobs",
}

_session: ContextVar[tuple[str, Iterator[int]] | None] = ContextVar("session", default=None)
"""The prefix of the current task's call ids, and the counter of its turns."""


class CheckpointedClient(FullyAsyncLLMServerClient):  # type: ignore[misc]
    """verl's LLM client, extended to record each request that is made within a `session`.

    `RolloutManager` gives one to each agent-loop worker.

    Args:
        config: verl's config.
        load_balancer_handle: The handle of verl's load balancer.
        capture: Where the calls are recorded.
        model: The model's end tokens, context length and the like.
        **kwargs: Passed on to verl's client.

    Raises:
        ValueError: `rl_checkpoint.chunk_tokens` is not a whole number of at least 0.
    """

    def __init__(
        self, config: Any, load_balancer_handle: Any, *, capture: Capture, model: ModelFacts, **kwargs: Any
    ) -> None:
        super().__init__(config, load_balancer_handle, **kwargs)
        self._capture = capture
        # verl sends a request's images with it, so their placeholders are no reason to refuse a call.
        self._model = replace(model, media_token_ids=frozenset())
        self._rollout = config.actor_rollout_ref.rollout
        self._unknown_settings: set[str] = set()
        self._chunk_tokens = chunk_tokens(config)
        self._continues_after_abort = config.get("async_training", {}).get("partial_rollout", True)

    @contextmanager
    def session(self, uid: str, session_id: int) -> Iterator[None]:
        """Gives this task's requests the call ids `uid/session_id/turn`, since verl's own ids are random.

        Args:
            uid: The name of the prompt's group.
            session_id: The number of the sample within its group.
        """
        token = _session.set((f"{uid}/{session_id}", itertools.count()))
        try:
            yield
        finally:
            _session.reset(token)

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **kwargs: Any
    ) -> Any:
        """Generates one turn, and continues from its saved tokens if the capture has any.

        A saved call is used only if its prompt and settings are the same. A request is left to verl's own
        client, and not recorded, if it is made outside a `session`, has a sampling setting that `Sampling`
        lacks, or is a later turn with images, video or audio.

        Args:
            request_id: verl's id for the request, by which it chooses the server.
            prompt_ids: The prompt's token ids.
            sampling_params: The sampling settings, as verl's server takes them.
            **kwargs: Passed on to the server, such as `image_data`.

        Returns:
            verl's `TokenOutput` for the whole turn, including the tokens that were saved.

        Raises:
            ValueError: A sampling setting has an invalid value.
            EngineError: The call cannot be generated, or the server's reply does not fit the request.
        """
        call_id = self._call_id(sampling_params, kwargs)
        if call_id is None:
            return await super().generate(
                request_id, prompt_ids=prompt_ids, sampling_params=sampling_params, **kwargs
            )
        self._find_or_begin(call_id, normalize_token_ids(prompt_ids), sampling_params)
        # Each chunk sends the whole prefix again, which is slow with media or without a prefix cache.
        chunks_are_cheap = self._rollout.get("enable_prefix_caching") and not _has_media(kwargs)
        chunk = self._chunk_tokens if chunks_are_cheap and self._continues_after_abort else 0
        send = partial(LLMServerClient.generate, self, request_id, **kwargs)
        driver = _ServerDriver(send, sampling_params, chunk, self._capture, self._model, self._rollout)
        while True:
            finish_reason = await _SingleCallEngine(self._capture, call_id, driver).generate(call_id)
            if finish_reason != ABORT or not self._continues_after_abort:
                break
            # verl aborts all requests to update the weights, so the call goes on after a pause.
            await asyncio.sleep(_PAUSE_AFTER_ABORT)
        return _output(self._capture.prefix(call_id), driver.replies, bool(sampling_params.get("logprobs")))

    async def fingerprint(self, version: int, like: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """Takes a fingerprint of the servers' weights: the log-probs that they give to some probe tokens.

        Args:
            version: The policy version that the servers should have.
            like: An earlier fingerprint whose probe tokens are scored, or None to draw new ones.

        Returns:
            The fingerprint as plain data. It is None if the servers cannot score a prompt, and also, with a
                warning, if they fail, do not answer in time or have another version.
        """
        if self._rollout.name not in ("vllm", "sglang"):  # verl's other servers cannot score a prompt.
            return None
        send = partial(LLMServerClient.generate, self, uuid.uuid4().hex)

        async def ask(prompt_ids: list[int], **params: Any) -> Any:
            reply = await send(prompt_ids=prompt_ids, sampling_params=_PLAIN_SAMPLING | params)
            if reply.stop_reason in _ABORTED or reply.extra_fields.get("global_steps") != version:
                raise TransientError("the server has paused, or has other weights")
            return reply

        async def draw(tokens: int, _: int) -> tuple[list[int], list[float]]:
            reply = await ask(START, max_tokens=tokens, logprobs=True)
            return list(reply.token_ids), reply.log_probs

        async def score(answer: list[int]) -> list[float]:
            reply = await ask(START + answer, max_tokens=1, logprobs=False, prompt_logprobs=0)
            # verl leaves out the row of the first token, and pads the rows with one more.
            return [row[0] for row in reply.extra_fields["prompt_logprobs"][len(START) - 1 : -1]]

        taking = (
            Fingerprint.drawn(draw, score) if like is None else Fingerprint.from_stored(like).retaken(score)
        )
        try:
            return (await asyncio.wait_for(taking, FINGERPRINT_TIMEOUT)).to_stored()
        except Exception as error:  # Training must go on, whatever a server has raised.
            log.warning("the weights of step %d have no fingerprint: %r", version, error)
            return None

    def _call_id(self, params: dict[str, Any], kwargs: dict[str, Any]) -> str | None:
        """Returns the request's call id, or None if it is not checkpointed and goes to verl's own client."""
        if (session := _session.get()) is None:
            return None
        name, turns = session
        turn = next(turns)
        if unknown := params.keys() - _SUPPORTED_SETTINGS:
            for setting in unknown - self._unknown_settings:
                log.warning("requests with the sampling setting %r are not checkpointed", setting)
            self._unknown_settings |= unknown
            return None
        # A tool that runs again may return a different image under the same placeholder tokens, so
        # later turns with media are not checkpointed.
        return None if turn and _has_media(kwargs) else f"{name}/{turn}"

    def _find_or_begin(self, call_id: str, prompt_ids: list[int], params: dict[str, Any]) -> None:
        """Keeps the capture's call of this id if its prompt and settings match, or else begins it anew."""
        limits = (params[name] for name in _LIMITS if params.get(name) is not None)
        limit = next(limits, self._rollout.response_length)
        given = {name: value for name, value in params.items() if name not in (*_LIMITS, "logprobs")}
        given.setdefault("ignore_eos", self._rollout.get("ignore_eos"))
        sampling = Sampling.from_dict(given).to_dict()
        finder = CallFinder(self._capture)
        finder.find_or_begin(call_id, prompt_ids, max_new_tokens=limit, sampling=sampling)
        if finder.replaced:
            log.warning("call %r starts again: its prompt or settings differ from the saved ones", call_id)


class _SingleCallEngine(StreamingEngine):
    """An engine for one attempt at one call, which lasts until the call ends or is aborted."""

    def __init__(self, capture: Capture, call_id: str, driver: Driver) -> None:
        # The server's version is known only from its reply, so the engine starts with the call's newest.
        super().__init__(capture, policy_version=_newest_version(capture, call_id))
        self._driver = driver

    async def driver(self) -> Driver:
        return self._driver


class _ServerDriver(Driver):
    """Sends one call's requests, with the caller's own `params`, since vLLM and SGLang take different ones.

    A verl server replies only when a request is over. So it is asked for `chunk` tokens at a time, which
    bounds what a kill can cost. With 0, it is asked for all at once.
    """

    def __init__(
        self,
        send: Callable[..., Awaitable[Any]],
        params: dict[str, Any],
        chunk: int,
        capture: Capture,
        model: ModelFacts,
        rollout: Any,
    ) -> None:
        self._send = send
        self._params = {name: value for name, value in params.items() if name not in _LIMITS}
        server_seeds = rollout.name == "vllm" and rollout.get("full_determinism")
        self._is_seeded = params.get("seed") is not None or server_seeds
        self._chunk = 0 if self._is_seeded else chunk  # Chunks would change a seed's tokens.
        self._capture = capture
        self.facts = model
        self.penalises_prompt = rollout.name != "sglang"
        self.replies: list[Any] = []

    async def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        request = submission.request
        chunk = 0 if await why_not_continued(request.sampling, self) else self._chunk
        while left := request.max_tokens:
            asked = min(left, chunk or left)
            reply = await self._ask(submission, asked)
            version = reply.extra_fields.get("global_steps")
            if version is not None and version < _newest_version(self._capture, request.call_id):
                self._begin_again(request.call_id)
                yield Delta(finish_reason=ABORT, policy_version=version)
                return
            reason = ABORT if reply.stop_reason in _ABORTED else reply.stop_reason or "stop"
            # verl reports "completed" both for a stop and for a token limit. So a full chunk is taken as
            # unfinished. If it ends in an end token, the engine notices that when it records the chunk.
            is_partial = len(reply.token_ids) == asked < left and reason in ("completed", "length")
            ending = None if is_partial else reason
            yield Delta(reply.token_ids, reply.log_probs or (), ending, reply.routed_experts, version)

    async def _ask(self, submission: Submission, max_tokens: int) -> Any:
        request = submission.request
        params = self._params | {"max_tokens": max_tokens, "logprobs": True}
        if "min_tokens" in params:
            params["min_tokens"] = min(request.min_tokens, max_tokens)
        if self._is_seeded and request.in_mid_turn and request.sampling.temperature:
            params["seed"] = submission.seed  # The same seed might repeat the draws that made the prefix.
        reply = await self._send(prompt_ids=request.ids.tolist(), sampling_params=params)
        self.replies.append(reply)
        return reply

    def _begin_again(self, call_id: str) -> None:
        """Rewinds the call to its prompt.

        Unlike a restart of the turn, this also drops the prompt's expert routes, which came from the newer
        weights too.
        """
        log.warning("call %r starts again: it has tokens of newer weights than the server's", call_id)
        has_routes = ROUTES in self._capture.prefix(call_id).columns
        self._capture.rewind(call_id, 0, rows={ROUTES: 0} if has_routes else None)


def chunk_tokens(config: Any) -> int:
    """Returns the setting `rl_checkpoint.chunk_tokens`: the tokens to ask for at a time, or 0 for all."""
    given = config.get("rl_checkpoint", {}).get("chunk_tokens", _CHUNK_TOKENS)
    return checks.whole_number("rl_checkpoint.chunk_tokens", given)


def _has_media(kwargs: dict[str, Any]) -> bool:
    return any(map(kwargs.get, _MEDIA))


def _newest_version(capture: Capture, call_id: str) -> int:
    return int(capture.prefix(call_id).policy_versions.max(initial=0))


def _output(prefix: Prefix, replies: list[Any], with_logprobs: bool) -> Any:
    """Converts a call to verl's `TokenOutput`.

    It reports the tokens' own policy versions, so verl's metrics show how stale a restored prefix is.
    """
    versions = (
        prefix.policy_versions.tolist()
        or [reply.extra_fields.get("global_steps") for reply in replies]
        or [None]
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
