"""Checkpointed rollouts for TRL's `GRPOTrainer`.

Invariant: a saved call is reused only at the same step, batch and row, for the same prompt and settings, and
if the weights have the same hash as when it began. The step number is not enough, because after a rollback
training can reach the same step with different weights. TRL assumes that every rollout was sampled from its
current weights, and applies no off-policy correction.

Tokens are streamed to the store, and a restart rolls forward from the last save. That cuts all the rollouts
of a batch at one instant, finished or not, so a kill favours neither short answers nor long ones.
"""

import logging
import os
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from transformers import ProcessorMixin, TrainerCallback

from rl_checkpoint import Capture, Checkpointer, open_sink
from rl_checkpoint.config import STREAM_EVERY
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.jobs.calls import CallFinder
from rl_checkpoint.jobs.saver import Saver
from rl_checkpoint.runtime import checks, versions
from rl_checkpoint.site import load_profile
from rl_checkpoint.trainers.trl_gateway import GatewayCallback
from rl_checkpoint.weights.digest import tensors_digest

versions.check("trl")

__all__ = ["CheckpointedRollouts", "GatewayCallback"]

log = logging.getLogger("rl_checkpoint")

_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_VLLM_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NO_EFFECT_ON_SAMPLES = {"pad_token_id", "bos_token_id", "cache_implementation", "use_cache"}


class _BatchId(NamedTuple):
    """The position of a rollout batch in the run. With gradient accumulation, a step can have several."""

    step: int
    number: int

    @classmethod
    def of(cls, call_id: str) -> "_BatchId":
        return cls(*map(int, call_id.split("/")[1:3]))


class CheckpointedRollouts(TrainerCallback):
    """Generates and checkpoints rollouts. Pass it to `GRPOTrainer` as `rollout_func` and in `callbacks`.

    Each process streams its tokens to `store`/rank-N. It commits a checkpoint when a batch begins and ends,
    and every `every` seconds in between, which frees disk space and keeps a restart short.
    It keeps the current batch, and the first `keep` batches generated after TRL's newest checkpoint.
    """

    def __init__(self, store: str | os.PathLike[str], *, every: float = 10.0, keep: int = 16) -> None:
        self._store = os.fspath(store).rstrip("/")
        self._every = checks.seconds("every", every)
        self._keep = checks.whole_number("keep", keep, minimum=1)
        self._run: Checkpointer | None = None
        self._batches_drawn: Counter[tuple[str, int]] = Counter()
        self.tokens_generated = 0
        self.tokens_reused = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close()
        self._batches_drawn.clear()
        config = load_profile().config
        config = replace(config, stream_every=config.stream_every or STREAM_EVERY)
        run = Checkpointer(f"{self._store}/rank-{args.process_index}", keep=1, config=config)
        self._capture = run.capture("trl")
        if last := run.restore([self._capture]):
            for call_id, problem in last.problems.items():
                log.warning("part of rollout %s will be generated again: %s", call_id, problem)
            finder = CallFinder(self._capture, last.later)
            for call_id in last.later:  # Once they are live, they are kept and dropped with their batch.
                finder.find(call_id)
        self._run = run

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Drops the rollouts that TRL's new checkpoint was trained on, since a resume will not need them."""
        if self._run is not None:
            self._release({batch for batch in self._batches() if batch.step < state.global_step})
            with self._saver(state.global_step):
                pass  # It saves when the block ends.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        _check_trainer(trainer)
        max_new_tokens, sampling = (_vllm_settings if trainer.use_vllm else _settings)(trainer)
        prompt_ids = trainer._tokenize_prompts(prompts)[0]  # noqa: SLF001
        step = trainer.state.global_step
        mode = "train" if trainer.model.training else "eval"
        batch = _BatchId(step, self._batches_drawn[mode, step])
        self._batches_drawn[mode, step] += 1
        # The sampling noise depends on the call id, so a prompt that recurs anywhere gets a fresh sample.
        name = f"{mode}/{step}/{batch.number}/{trainer.args.process_index}"
        rows = {f"{name}/{row}": list(ids) for row, ids in enumerate(prompt_ids)}
        inputs: dict[str, Any] = {"max_new_tokens": max_new_tokens, "sampling": sampling}
        decode = _decode_on_vllm if trainer.use_vllm else _decode

        if mode == "train":
            capture = self._training_capture(batch)
            self._find_or_begin(capture, rows, metadata={"weights": _digest(_policy(trainer))}, **inputs)
            with self._saver(step) as saver:
                saver.request()  # Tokens of this step's weights roll forward only from a save that names it.
                self.tokens_generated += decode(trainer, capture, list(rows), step)
        else:
            capture = Capture(open_sink("memory://"))
            self._find_or_begin(capture, rows, **inputs)
            self.tokens_generated += decode(trainer, capture, list(rows), step)

        prefixes = [capture.prefix(call_id) for call_id in rows]
        if not all(len(prefix.token_ids) for prefix in prefixes):
            raise InvalidValueError("a prompt fills the model's context, so nothing can be generated for it")
        return {
            "prompt_ids": list(rows.values()),
            "completion_ids": [prefix.token_ids.tolist() for prefix in prefixes],
            "logprobs": [prefix.logprobs.tolist() for prefix in prefixes],
        }

    def _training_capture(self, batch: _BatchId) -> Capture:
        """Drops the earlier batches beyond the first `keep`, and returns the capture.

        The first ones are kept because a restart replays training from there. Batches after `batch` were
        saved before a restart, and are kept too.
        """
        if self._run is None:
            raise InvalidValueError("pass the CheckpointedRollouts in callbacks= as well as in rollout_func=")
        self._release(set(sorted(other for other in self._batches() if other < batch)[self._keep :]))
        return self._capture

    def _find_or_begin(self, capture: Capture, rows: dict[str, list[int]], **inputs: Any) -> None:
        finder = CallFinder(capture)
        for call_id, prompt_ids in rows.items():
            if stored := finder.find_or_begin(call_id, prompt_ids, **inputs):
                self.tokens_reused += len(stored.token_ids)
        if count := finder.replaced:
            log.warning("%d saved rollouts start again: their weights, prompts or settings differ", count)

    def _saver(self, step: int) -> Saver:
        """No call may be begun or released while it runs."""
        assert self._run is not None
        # After a restart the capture may hold batches of later steps, and a save must cover their tokens too.
        version = max([step, *(batch.step for batch in self._batches())])
        return Saver(partial(self._run.save, step, [self._capture], policy_version=version), self._every)

    def _batches(self) -> set[_BatchId]:
        return set(map(_BatchId.of, self._capture.calls()))

    def _release(self, batches: set[_BatchId]) -> None:
        for call_id in self._capture.calls():
            if _BatchId.of(call_id) in batches:
                self._capture.release(call_id)

    def _close(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None


def _check_trainer(trainer: Any) -> None:
    args = trainer.args
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    parallelism = trainer.accelerator.parallelism_config
    adapter = getattr(trainer.model, "active_peft_config", None)
    vllm = trainer.vllm_generation if args.use_vllm else None
    if vllm and vllm.mode == "server":
        raise InvalidValueError(
            "in vLLM's server mode the gateway saves the rollouts: "
            "point vllm_server_base_url at `rl-checkpoint serve`, and use GatewayCallback instead"
        )
    refused = {
        "vllm_tensor_parallel_size above 1": vllm and vllm.tensor_parallel_size > 1,
        "vllm_structured_outputs_regex": vllm and vllm.structured_outputs_regex,
        # TRL takes no sampling masks from a rollout function, and its ratios are biased without them.
        "top_k, top_p or min_p with vllm_importance_sampling_correction": vllm and vllm.return_sampling_mask,
        "use_transformers_continuous_batching": trainer.use_transformers_continuous_batching,
        "tools": trainer.tools,
        "environment_factory": trainer.environment_factories,
        "a multimodal processor": isinstance(trainer.processing_class, ProcessorMixin),
        "prompt-learning adapters": adapter and adapter.is_prompt_learning,
        # A sharded model must decode in lockstep, but here each process stops when its own rows end.
        "FSDP": trainer.is_fsdp_enabled,
        "DeepSpeed ZeRO-3": deepspeed and deepspeed.zero_stage == 3,
        "parallelism_config": parallelism and parallelism.non_data_parallel_size > 1,
        # TRL would compare our log-probs with ones that it has taken at its own temperature.
        "off_policy_mask_threshold with generation_kwargs that change the temperature": (
            args.off_policy_mask_threshold is not None
            and not vllm
            and (_temperature(_given(trainer)) or 1) != args.temperature
        ),
    }
    if names := [name for name, used in refused.items() if used]:
        raise InvalidValueError(f"CheckpointedRollouts does not support {', '.join(names)}")


def _settings(trainer: Any) -> tuple[int | None, dict[str, Any]]:
    """The token limit and the sampling settings that TRL would have passed to `generate`."""
    given = _given(trainer)
    max_new_tokens = given.pop("max_new_tokens", None)
    ends = given.pop("eos_token_id", [])
    given["temperature"] = _temperature(given)
    given.pop("do_sample", None)
    if given.get("min_p") == 0:
        del given["min_p"]
    if unknown := sorted(given.keys() - _OUR_NAMES.keys() - _NO_EFFECT_ON_SAMPLES):
        raise InvalidValueError(f"CheckpointedRollouts cannot sample with {', '.join(unknown)}")
    sampling = Sampling(
        seed=trainer.args.seed,
        ignore_eos=True,  # TRL's end tokens replace the model's.
        stop_token_ids=[ends] if isinstance(ends, int) else ends,
        # TRL divides its own logits by the temperature, and compares the result with these log-probs.
        logprobs_mode=None if given["temperature"] in (0, 1) else "tempered",
        **{_OUR_NAMES[name]: value for name, value in given.items() if name in _OUR_NAMES},
    )
    return max_new_tokens, sampling.to_dict()


def _vllm_settings(trainer: Any) -> tuple[int | None, dict[str, Any]]:
    """The same for a colocated vLLM. TRL starts it with processed log-probs."""
    vllm = trainer.vllm_generation
    given = {name: getattr(vllm, name) for name in _VLLM_FIELDS} | {"max_tokens": vllm.max_completion_length}
    given = {name: value for name, value in (given | vllm.generation_kwargs).items() if value is not None}
    max_new_tokens = given.pop("max_tokens", None)
    sampling = Sampling.from_dict({"seed": trainer.args.seed} | given | {"logprobs_mode": "processed"})
    return max_new_tokens, sampling.to_dict()


def _decode(trainer: Any, capture: Capture, call_ids: list[str], step: int) -> int:
    """Generates the calls to their ends, and returns how many tokens that took."""
    engine = TransformersEngine(
        _policy(trainer), trainer.processing_class, capture, batch_size=len(call_ids), policy_version=step
    )
    for call_id in call_ids:
        engine.submit(call_id)
    engine.run()
    return engine.tokens_generated


def _decode_on_vllm(trainer: Any, capture: Capture, call_ids: list[str], step: int) -> int:
    """In sleep mode, vLLM is woken and put back to sleep as TRL's own generation does it."""
    from rl_checkpoint.engines.vllm import VLLMEngine

    vllm = trainer.vllm_generation
    if vllm.enable_sleep_mode:
        if vllm._llm_weights_sleeping:  # noqa: SLF001
            vllm.sync_weights()
        vllm.llm.wake_up(tags=["kv_cache"])
    engine = VLLMEngine(vllm.llm, capture, policy_version=step)
    engine.run(call_ids)
    if vllm.enable_sleep_mode:
        vllm.llm.sleep(level=2)
        vllm._llm_weights_sleeping = True  # noqa: SLF001
    return engine.tokens_generated


def _given(trainer: Any) -> dict[str, Any]:
    return {name: value for name, value in trainer.generation_kwargs.items() if value is not None}


def _temperature(given: dict[str, Any]) -> float:
    return float(given.get("temperature", 1.0)) if given.get("do_sample", True) else 0.0


def _policy(trainer: Any) -> Any:
    """The unwrapped transformers model. PEFT's layers are inside it, so PEFT's wrapper is not needed."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _digest(model: Any) -> str:
    return tensors_digest(model.state_dict().values())
