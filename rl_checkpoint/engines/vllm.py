"""Generates a capture's calls on vLLM in this process: on an `AsyncLLM`, or on the synchronous `LLM`."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any

from rl_checkpoint import Capture
from rl_checkpoint.engines.async_engine import StreamingEngine
from rl_checkpoint.engines.driver import Delta, Driver, Options, Submission
from rl_checkpoint.engines.keyed_sampler import KeyedSampler
from rl_checkpoint.engines.model_facts import ModelFacts, decoder, media_of_config, token_ids
from rl_checkpoint.engines.resume import Request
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
# When our logits processor draws the token, these settings spare vLLM its own sampling and penalties.
_GREEDY = {
    "temperature": 0.0,
    "seed": None,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class VLLMEngine(StreamingEngine):
    """Generates the calls of `capture` on an `AsyncLLM` or an `LLM`, which the caller must still shut down.

    `lora` is the `LoRARequest` of calls that name none.
    """

    def __init__(self, llm: Any, capture: Capture, *, policy_version: int = 0, lora: Any = None) -> None:
        super().__init__(capture, policy_version=policy_version, lora=lora)
        self._offline = hasattr(llm, "llm_engine")
        self._driver = _InProcess(_OfflineLLM(llm) if self._offline else llm)

    async def driver(self) -> Driver:
        return self._driver

    async def take_fingerprint(self, like: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """The fingerprint of its weights as plain data, on the probe of `like` or else on a new one.

        It is None if vLLM cannot score. Call it only while vLLM is awake.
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
        """Generates these calls on an `LLM` together, for a caller without an event loop.

        It returns the calls that ended, each with its reason. After `timeout` seconds the others are
        stopped, and stay open. `options` are those of `generate`.
        """
        self._need_offline("run", "await generate")
        if not self._attempts.may_start.is_set():
            raise EngineError("the last weight update failed, so call weights_updated again first")
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        return asyncio.run(self._run(checks.inventory(call_ids), seconds, options))

    def weights_updated(self, policy_version: int, *, lora: Any = None) -> None:
        """Tells the engine, between two runs, that the weights of its `LLM` have changed."""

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
        """`asyncio.run` cancels the tasks that are left, which aborts their requests."""
        tasks = {call_id: asyncio.create_task(self.generate(call_id, **options)) for call_id in call_ids}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
        done = {call_id: task for call_id, task in tasks.items() if task.done()}
        for error in [task.exception() for task in done.values()]:
            if error is not None:
                raise error
        return {call_id: task.result() for call_id, task in done.items()}


class _InProcess(Driver):
    """Drives an `AsyncLLM`, whose config says what it can do."""

    logprobs_advice = "start vLLM with logprobs_mode 'raw_logprobs' or 'processed_logprobs' to match"

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        config, model = llm.vllm_config, llm.vllm_config.model_config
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
        """With LoRA enabled, scoring a prompt crashes vLLM's CPU build."""
        self.gives_routes = getattr(config, "aux_output_config", model).enable_return_routed_experts
        ends = token_ids(model.try_get_generation_config().get("eos_token_id"))
        self.facts = ModelFacts(
            eos_token_ids=ends | token_ids(getattr(llm.tokenizer, "eos_token_id", None)),
            context_length=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            decode=decoder(llm.tokenizer),
            media_token_ids=media_of_config(model.hf_config),
        )

    def check(self, request: Request, options: Options) -> None:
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
        asked, first = settings(submission), submission.first_route
        if self._processor:
            asked["extra_args"] = ProcessorArgument.of(submission.request).extra_args()
            asked |= _GREEDY if self._stage == RAW else {}
        outputs = self._outputs(submission.request.ids.tolist(), asked, first, submission.options)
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

    async def fetch_routes(self, ids: list[int], first: int, options: Options) -> Delta:
        *_, last = [output async for output in self._outputs(ids, ONE_TOKEN, first, options)]
        return Delta(finish_reason=last.finish_reason, routes=last.routed_experts, first_route=first)

    async def draw(self, tokens: int, seed: int) -> tuple[list[int], list[float]]:
        tokens = min(tokens, (self.facts.context_length or 2**32) - 2)
        asked = self._probing | {"max_tokens": tokens, "seed": seed, "logprobs": 0, "ignore_eos": True}
        outputs = [output async for output in self._outputs(START, asked, 0, Options())]
        drawn = [
            pair for output in outputs for pair in zip(output.token_ids, output.logprobs or (), strict=False)
        ]
        if len(drawn) < tokens:
            raise EngineError("vLLM has aborted the probe")
        return [token for token, _ in drawn], [row[token].logprob for token, row in drawn]

    async def score(self, ids: list[int]) -> list[float]:
        asked = self._probing | {"max_tokens": 1, "prompt_logprobs": 0}
        results = [result async for result in self._results(START + ids, asked, 0, Options())]
        rows = [row for result in results for row in result.prompt_logprobs or () if row]
        if len(rows) != len(ids):
            raise EngineError("vLLM has not scored the probe")
        return [row[token].logprob for token, row in zip(ids, rows, strict=True)]

    @property
    def _probing(self) -> dict[str, Any]:
        """A vLLM with `return_sampling_mask` needs some top-k."""
        return {"temperature": 1.0} | ({"top_k": 1000} if self._masks else {})

    async def _outputs(
        self, ids: list[int], asked: dict[str, Any], first_route: int, options: Options
    ) -> AsyncGenerator[Any, None]:
        async with aclosing(self._results(ids, asked, first_route, options)) as results:
            async for result in results:
                yield result.outputs[0]

    async def _results(
        self, ids: list[int], asked: dict[str, Any], first_route: int, options: Options
    ) -> AsyncGenerator[Any, None]:
        keywords = {
            "lora_request": options.lora,
            "priority": options.priority,
            "data_parallel_rank": options.data_parallel_rank,
        }
        try:
            if grammar := asked.get("structured_outputs"):
                asked = asked | {"structured_outputs": StructuredOutputsParams(**grammar)}
            if self.gives_routes:
                asked = asked | {"routed_experts_prompt_start": first_route}
            results = self._llm.generate(
                tokens_input(ids, cache_salt=options.cache_salt),
                SamplingParams(**asked, detokenize=False, output_kind=RequestOutputKind.DELTA),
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

    The steps run on the event loop's own thread, since a trainer has chosen the GPU for that thread.
    """

    def __init__(self, llm: Any) -> None:
        self._engine = llm.llm_engine
        self.vllm_config, self.tokenizer = self._engine.vllm_config, self._engine.tokenizer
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
