"""`VLLMEngine`: generates a capture's calls on vLLM in this process, with `AsyncLLM` or `LLM`.

`_AsyncLLMDriver` drives an `AsyncLLM`, and `_OfflineLLM` makes the synchronous `LLM` look like one.
"""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any

from rl_checkpoint import Capture
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import Delta, Driver, EngineOptions, Submission
from rl_checkpoint.engines.keyed_sampler import KeyedSampler
from rl_checkpoint.engines.model_facts import ModelFacts, decoder, media_of_config, token_ids
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.engines.sampling import PROCESSED, RAW, Sampling
from rl_checkpoint.engines.vllm_request import ProcessorArgument, check_limits, settings
from rl_checkpoint.errors import EngineError, InvalidTypeError, InvalidValueError
from rl_checkpoint.format.fingerprint import START, Fingerprint
from rl_checkpoint.runtime import checks, versions
from rl_checkpoint.wire.vllm import ONE_TOKEN

with versions.importing("vllm"):
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

__all__ = ["KeyedSampler", "VLLMEngine"]

log = logging.getLogger("rl_checkpoint")

_STAGES = {"raw_logprobs": RAW, "processed_logprobs": PROCESSED}
# When `KeyedSampler` draws the token, these settings turn off vLLM's own sampling and penalties.
_GREEDY = {
    "temperature": 0.0,
    "seed": None,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class VLLMEngine(StreamingEngine):
    """Generates the new and restored calls of a capture on vLLM in this process.

    Await `generate` from one event loop. With the synchronous `LLM`, a caller without an event loop can use
    `run` and `weights_updated` instead.

    Args:
        llm: An `AsyncLLM` or an `LLM`, which you must still shut down yourself. An `LLM` must have no other
            requests while the engine uses it.
        capture: Holds the calls, and gets their tokens.
        policy_version: The version of the weights that vLLM has now.
        lora: The `LoRARequest` for calls that name none.

    Raises:
        ValueError: vLLM's `logprobs_mode` is neither "raw_logprobs" nor "processed_logprobs", or
            `policy_version` is negative.
    """

    def __init__(self, llm: Any, capture: Capture, *, policy_version: int = 0, lora: Any = None) -> None:
        super().__init__(capture, policy_version=policy_version, lora=lora)
        self._offline = hasattr(llm, "llm_engine")
        self._driver = _AsyncLLMDriver(_OfflineLLM(llm) if self._offline else llm)

    async def driver(self) -> Driver:
        return self._driver

    async def take_fingerprint(self, like: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """Takes the fingerprint of vLLM's weights: the log-probs that they give to a short probe.

        Call it only while vLLM is awake.

        Args:
            like: An earlier fingerprint, whose probe is scored. By default a new probe is drawn.

        Returns:
            The fingerprint as plain data. It is None if vLLM has LoRA enabled, or fails to score the probe.
        """
        driver = self._driver
        if not driver.can_score:
            return None
        try:
            if like is None:
                return (await Fingerprint.drawn(driver.draw, driver.score)).to_stored()
            return (await Fingerprint.from_stored(like).retaken(driver.score)).to_stored()
        except EngineError as error:
            log.warning("the weights have no fingerprint: %s", error)
            return None

    def run(self, call_ids: Iterable[str], *, timeout: float | None = None, **options: Any) -> dict[str, str]:
        """Generates calls together on the synchronous `LLM`, for a caller without an event loop.

        Args:
            call_ids: Calls that have been begun or resumed in the capture.
            timeout: After how many seconds the unfinished calls are stopped. They stay open. None is no
                limit.
            **options: Keywords of `generate`, which apply to every call.

        Returns:
            The finish reason of each call that has ended, by call id.

        Raises:
            ValueError: The engine has an `AsyncLLM`, or `generate` refuses a call.
            EngineError: The last weight update failed, or vLLM fails on a call. The other calls are stopped.
        """
        self._need_offline("run", "await generate")
        if not self._attempts.may_start.is_set():
            raise EngineError("the last weight update failed, so call weights_updated again first")
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        return asyncio.run(self._run(checks.call_ids(call_ids), seconds, options))

    def weights_updated(self, policy_version: int, *, lora: Any = None) -> None:
        """Tells the engine, between two runs, that the weights of its synchronous `LLM` have changed.

        Args:
            policy_version: The version that later tokens get.
            lora: The new `LoRARequest` for calls that name none. By default the adapter stays.

        Raises:
            ValueError: The engine has an `AsyncLLM`, or `policy_version` is below the present one.
            EngineError: vLLM could not drop the KV cache of the old weights.
        """

        async def update() -> None:
            async with self.weight_update(policy_version, lora=lora):
                pass

        self._need_offline("weights_updated", "weight_update")
        asyncio.run(update())

    def _need_offline(self, method: str, other: str) -> None:
        if not self._offline:
            raise InvalidValueError(f"{method} is for vLLM's synchronous LLM; with AsyncLLM, use {other}")

    async def _run(
        self, call_ids: list[str], timeout: float | None, options: dict[str, Any]
    ) -> dict[str, str]:
        """Returns at the timeout or the first error. `asyncio.run` then cancels the unfinished requests."""
        tasks = {call_id: asyncio.create_task(self.generate(call_id, **options)) for call_id in call_ids}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
        done = {call_id: task for call_id, task in tasks.items() if task.done()}
        # Every exception is retrieved before the first is raised, or asyncio would log the others.
        for error in [task.exception() for task in done.values()]:
            if error is not None:
                raise error
        return {call_id: task.result() for call_id, task in done.items()}


class _AsyncLLMDriver(Driver):
    """Drives an `AsyncLLM`, whose config says what it can do."""

    logprobs_advice = "start vLLM with logprobs_mode 'raw_logprobs' or 'processed_logprobs' to match"

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        config = llm.vllm_config
        model = config.model_config
        if model.logprobs_mode not in _STAGES:
            raise InvalidValueError(
                f"logprobs_mode must be 'raw_logprobs' or 'processed_logprobs', not {model.logprobs_mode!r}"
            )
        self._stage = _STAGES[model.logprobs_mode]
        names = (KeyedSampler, f"{__name__}:KeyedSampler")
        self._processor = any(given in names for given in model.logits_processors or ())
        # The releases that have only the V2 runner have dropped this property.
        self._keyed = getattr(config, "use_v2_model_runner", True) and config.speculative_config is None
        self._masks = getattr(model, "return_sampling_mask", False)
        self.can_score = config.lora_config is None
        """Whether vLLM is asked to score a prompt. With LoRA enabled, that crashes its CPU build."""
        self.gives_routes = getattr(config, "aux_output_config", model).enable_return_routed_experts
        ends = token_ids(model.try_get_generation_config().get("eos_token_id"))
        self.facts = ModelFacts(
            eos_token_ids=ends | token_ids(getattr(llm.tokenizer, "eos_token_id", None)),
            context_length=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            decode=decoder(llm.tokenizer),
            media_token_ids=media_of_config(model.hf_config),
        )

    def check(self, request: TurnRequest, options: EngineOptions) -> None:
        check_limits(request)
        if options.lora is not None and not isinstance(options.lora, LoRARequest):
            raise InvalidTypeError(f"lora must be a LoRARequest, not {checks.shown(options.lora)}")
        if request.sampling.sampling_mask and not self._masks:
            raise EngineError("sampling_mask needs a vLLM that was started with return_sampling_mask")

    async def has_processor(self) -> bool:
        return self._processor

    async def keys_noise(self) -> bool:
        return bool(self._keyed)

    async def logprobs_stages(self, sampling: Sampling) -> Sequence[str]:
        return [self._stage]

    async def flush_cache(self) -> None:
        """`reset_connector` also drops the KV that was offloaded to the CPU or to disk."""
        if not await self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise EngineError("vLLM could not drop the KV cache of the old weights")

    async def stream(self, submission: Submission) -> AsyncGenerator[Delta, None]:
        params = settings(submission)
        first = submission.first_route
        if self._processor:
            params["extra_args"] = ProcessorArgument.of(submission.request).extra_args()
            params |= _GREEDY if self._stage == RAW else {}
        outputs = self._outputs(submission.request.ids.tolist(), params, first, submission.options)
        async with aclosing(outputs):
            async for output in outputs:
                ids = list(output.token_ids)
                # With an abort, vLLM 0.24 repeats all earlier rows, after those of any tokens that waited.
                rows = islice(output.logprobs or (), len(ids))
                top = [{token: entry.logprob for token, entry in row.items()} for row in rows]
                mask = getattr(output, "sampling_mask", None)
                yield Delta(
                    ids,
                    [row[token] for token, row in zip(ids, top, strict=True)],
                    output.finish_reason,
                    output.routed_experts,
                    first_route=first,
                    top_logprobs=top,
                    masks=() if mask is None else mask.token_ids,
                )

    async def fetch_routes(self, ids: list[int], first: int, options: EngineOptions) -> Delta:
        *_, last = [output async for output in self._outputs(ids, ONE_TOKEN, first, options)]
        return Delta(finish_reason=last.finish_reason, routes=last.routed_experts, first_route=first)

    async def draw(self, tokens: int, seed: int) -> tuple[list[int], list[float]]:
        """Has the model write a fingerprint's probe. Returns its tokens and their log-probs."""
        tokens = min(tokens, (self.facts.context_length or 2**32) - 2)
        params = self._probing | {"max_tokens": tokens, "seed": seed, "logprobs": 0, "ignore_eos": True}
        outputs = [output async for output in self._outputs(START, params, 0, EngineOptions())]
        drawn = [
            pair for output in outputs for pair in zip(output.token_ids, output.logprobs or (), strict=False)
        ]
        if len(drawn) < tokens:
            raise EngineError("vLLM has aborted the probe")
        return [token for token, _ in drawn], [row[token].logprob for token, row in drawn]

    async def score(self, ids: list[int]) -> list[float]:
        """Returns the log-probs that the model gives to the tokens of a probe."""
        params = self._probing | {"max_tokens": 1, "prompt_logprobs": 0}
        results = [result async for result in self._results(START + ids, params, 0, EngineOptions())]
        rows = [row for result in results for row in result.prompt_logprobs or () if row]
        if len(rows) != len(ids):
            raise EngineError("vLLM has not scored the probe")
        return [row[token].logprob for token, row in zip(ids, rows, strict=True)]

    @property
    def _probing(self) -> dict[str, Any]:
        """The sampling settings of a probe. A vLLM with `return_sampling_mask` needs some top-k."""
        return {"temperature": 1.0} | ({"top_k": 1000} if self._masks else {})

    async def _outputs(
        self, ids: list[int], params: dict[str, Any], first_route: int, options: EngineOptions
    ) -> AsyncGenerator[Any, None]:
        async with aclosing(self._results(ids, params, first_route, options)) as results:
            async for result in results:
                yield result.outputs[0]

    async def _results(
        self, ids: list[int], params: dict[str, Any], first_route: int, options: EngineOptions
    ) -> AsyncGenerator[Any, None]:
        keywords = {
            "lora_request": options.lora,
            "priority": options.priority,
            "data_parallel_rank": options.data_parallel_rank,
        }
        try:
            if grammar := params.get("structured_outputs"):
                params = params | {"structured_outputs": StructuredOutputsParams(**grammar)}
            if self.gives_routes:
                params = params | {"routed_experts_prompt_start": first_route}
            results = self._llm.generate(
                tokens_input(ids, cache_salt=options.cache_salt),
                SamplingParams(**params, detokenize=False, output_kind=RequestOutputKind.DELTA),
                uuid.uuid4().hex,
                **{name: value for name, value in keywords.items() if value is not None},
            )
            async with aclosing(results):
                async for result in results:
                    yield result
        except Exception as error:  # vLLM's errors have no common base class in all of its releases.
            raise EngineError(f"vLLM: {str(error) or error.__cause__ or type(error).__name__}") from error


class _OfflineLLM:
    """Gives the synchronous `LLM` the two methods of `AsyncLLM` that we use, and steps it for our requests.

    The steps run on the event loop's own thread, because that is the thread on which a trainer has selected
    its GPU.
    """

    def __init__(self, llm: Any) -> None:
        self._engine = llm.llm_engine
        self.vllm_config = self._engine.vllm_config
        self.tokenizer = self._engine.tokenizer
        self._results: dict[str, asyncio.Queue[Any]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def reset_prefix_cache(self, **options: bool) -> bool:
        return bool(self._engine.reset_prefix_cache(**options))

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        if "data_parallel_rank" in options:
            raise EngineError("data_parallel_rank needs AsyncLLM or a server: an LLM is one rank")
        if not self._results and self._engine.has_unfinished_requests():
            raise EngineError("the LLM holds requests of someone else, whose outputs our steps would take")
        self._engine.add_request(request_id, prompt, params, **options)
        results = self._results[request_id] = asyncio.Queue()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        finished = False
        try:
            while not finished:
                if isinstance(result := await results.get(), Exception):
                    raise result
                finished = result.finished
                yield result
        finally:
            del self._results[request_id]
            if not finished:
                self._engine.abort_request([request_id])

    async def _step(self) -> None:
        try:
            while self._results and self._engine.has_unfinished_requests():
                for result in self._engine.step():
                    self._results[result.request_id].put_nowait(result)
                await asyncio.sleep(0)
        except Exception as error:
            for results in self._results.values():
                results.put_nowait(error)
