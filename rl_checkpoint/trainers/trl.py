"""The adapter for TRL's `GRPOTrainer` when it generates in its own processes.

`CheckpointedRollouts` decodes the rollouts itself, and streams their tokens to a store. For trainers that use
a vLLM server, see `trl_gateway.py`.

TRL assumes that every rollout was sampled from its current weights, and applies no off-policy correction.

Invariant: a stored call is reused only at the same step, batch and row, and for the same prompt and settings.
At the step that TRL resumes from, the weights must have the digest that was saved with it, because after a
rollback training can reach the same step with other weights. The calls of later steps are reused as far as
the run catches up, which means that it is given the same batches and rebuilds the same weights.
"""

import logging
import os
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object
from transformers import ProcessorMixin, TrainerCallback

from rl_checkpoint import Capture, Checkpointer, Prefix, open_sink
from rl_checkpoint.checkpoint.hooks import keep_later_calls, later_calls, start_over
from rl_checkpoint.checkpoint.lost_steps import digest_of
from rl_checkpoint.config import CATCH_UP_STEPS, STREAM_EVERY
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.transformers import TransformersEngine, fingerprint_of
from rl_checkpoint.errors import InvalidValueError, SaveError, StorageError
from rl_checkpoint.jobs.calls import CallFinder, read_later
from rl_checkpoint.runtime import checks, versions
from rl_checkpoint.site import load_profile
from rl_checkpoint.trainers.trl_gateway import GatewayCallback
from rl_checkpoint.trainers.trl_identity import identity_of
from rl_checkpoint.weights.digest import tensors_digest

versions.check("trl")

__all__ = ["CheckpointedRollouts", "GatewayCallback"]

log = logging.getLogger("rl_checkpoint")

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
"""The field of `Sampling` for each argument of transformers' `generate` that is supported."""
_VLLM_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NO_EFFECT_ON_SAMPLES = {"pad_token_id", "bos_token_id", "cache_implementation", "use_cache"}
_SHORTEST_INTERVAL = 0.01


class CheckpointedRollouts(TrainerCallback):
    """Generates and checkpoints the rollouts of TRL's `GRPOTrainer`.

    Pass the same object as `rollout_func` and in `callbacks`. After a kill, TRL trains its unsaved steps
    again on their stored rollouts, and the interrupted batch continues from its last streamed token.

    Args:
        store: A directory or a bucket's URL. Each process streams its tokens to `rank-N` in it.
        every: Tokens are streamed at least this often, in seconds, whatever the site's profile says.
        keep: For how many steps after TRL's newest checkpoint the rollouts are kept. By default that is
            `save_steps`, and at least 100.

    Attributes:
        tokens_generated: How many tokens this object has generated.
        tokens_reused: How many tokens it has taken from the store.

    Raises:
        ValueError: `every` or `keep` is invalid.
    """

    def __init__(
        self, store: str | os.PathLike[str], *, every: float = 10.0, keep: int | None = None
    ) -> None:
        self._store = os.fspath(store).rstrip("/")
        self._every = max(checks.seconds("every", every), _SHORTEST_INTERVAL)
        self._keep = None if keep is None else checks.whole_number("keep", keep, minimum=1)
        self._exits = ExitStack()
        self._trainer: Any = None
        """The trainer, from the first training rollout on. Until then the store is not open."""
        self._batches_drawn: Counter[tuple[str, int]] = Counter()
        """How many batches have been generated, by mode ("train" or "eval") and step."""
        self._trained: list[Prefix] = []
        """The rollouts that TRL has been given in this step."""
        self.tokens_generated = 0
        self.tokens_reused = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._exits.close()
        self._batches_drawn.clear()
        self._trained = []
        self._trainer = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Reports the new weights. The processes share a gradient, so all catch up or none does."""
        if self._trainer is None:
            return
        trained = self._trained
        self._trained = []
        processes = gather_object([(digest_of(trained), self._run.catching_up)])
        if self._run.catching_up and not all(is_catching_up for _, is_catching_up in processes):
            self._run.stop_catching_up("another process cannot catch up with it")
        # The digests of all processes are reported as if they were ids, so each compares everyone's rollouts.
        ids = [prefix.call_id for prefix in trained] + [digest for digest, _ in processes if digest]
        self._run.serving(state.global_step, [self._capture], trained=ids, fingerprint=self._fingerprint)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Saves the rollouts to go with the checkpoint that TRL has just written."""
        try:
            if self._trainer is not None:
                self._save(state.global_step, _digest(self._trainer))
        except (SaveError, StorageError) as error:
            log.warning("a resume from step %d will generate its rollouts anew: %s", state.global_step, error)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._exits.close()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Generates one completion for each prompt, and reuses the stored tokens that match. TRL calls this.

        Args:
            prompts: This process's share of the batch.
            trainer: The `GRPOTrainer`.

        Returns:
            The lists `prompt_ids`, `completion_ids` and `logprobs`, with one item for each prompt.

        Raises:
            ValueError: The trainer has a setting that is not supported, this object is not among its
                callbacks, or a prompt fills the model's context.
            StorageError: The store cannot be opened or written at the first rollout.
            DamagedError: The store's manifest or state is damaged.
            FencedError: Another job has opened the store while this one was restoring it.
        """
        _check_trainer(trainer)
        settings_of = _vllm_settings if trainer.use_vllm else _transformers_settings
        max_new_tokens, sampling = settings_of(trainer)
        prompt_ids = trainer._tokenize_prompts(prompts)[0]  # noqa: SLF001
        step = trainer.state.global_step
        mode = "train" if trainer.model.training else "eval"
        # The sampling noise depends on the call id, so a prompt that recurs anywhere gets a fresh sample.
        name = f"{mode}/{step}/{self._batches_drawn[mode, step]}/{trainer.args.process_index}"
        self._batches_drawn[mode, step] += 1
        rows = {f"{name}/{row}": list(ids) for row, ids in enumerate(prompt_ids)}

        if mode == "train" and self._trainer is None:
            self._open(trainer)
        # Evaluations are decoded in the same way, but are not saved.
        capture = self._capture if mode == "train" else Capture(open_sink("memory://"))
        finder = CallFinder(capture, read_later(later_calls(self._run), rows) if mode == "train" else {})
        for call_id, ids in rows.items():
            if stored := finder.find_or_begin(call_id, ids, max_new_tokens=max_new_tokens, sampling=sampling):
                self.tokens_reused += len(stored.token_ids)
        if finder.replaced:
            log.warning("%d saved rollouts start again: their prompts or settings differ", finder.replaced)
        decode = _decode_on_vllm if trainer.use_vllm else _decode_on_transformers
        try:
            self.tokens_generated += decode(trainer, capture, list(rows), step)
        finally:
            capture.cut()

        prefixes = [capture.prefix(call_id) for call_id in rows]
        for call_id in rows:
            capture.release(call_id)
        if mode == "train":
            self._trained += prefixes
        if not all(len(prefix.token_ids) for prefix in prefixes):
            raise InvalidValueError("a prompt fills the model's context, so nothing can be generated for it")
        return {
            "prompt_ids": list(rows.values()),
            "completion_ids": [prefix.token_ids.tolist() for prefix in prefixes],
            "logprobs": [prefix.logprobs.tolist() for prefix in prefixes],
        }

    def _open(self, trainer: Any) -> None:
        """Opens and restores the store. This waits for the first rollout, since callbacks get no trainer."""
        if self not in trainer.callback_handler.callbacks:
            raise InvalidValueError("pass the CheckpointedRollouts in callbacks= as well as in rollout_func=")
        config = load_profile().config
        config = replace(config, stream_every=min(config.stream_every or STREAM_EVERY, self._every))
        folder = f"{self._store}/rank-{trainer.args.process_index}"
        steps = self._keep or max(CATCH_UP_STEPS, int(trainer.state.save_steps))
        run = Checkpointer(folder, keep=1, catch_up_steps=steps, config=config)
        self._run = self._exits.enter_context(run)
        self._capture = run.capture("trl")
        step = trainer.state.global_step
        digest = _digest(trainer)
        identity = identity_of(trainer)
        keep_later_calls(run)
        last = run.restore([self._capture], identity=identity)
        if not last or (last.step, last.state.get("weights")) != (step, digest):
            # TRL's weights are not those of the store's checkpoint, so the restored calls are dropped. The
            # exception is a store of an earlier release, which kept the weights' digest in each call.
            for call_id in self._capture.calls():
                is_this_step = call_id.startswith(f"train/{step}/")
                if not is_this_step or self._capture.prefix(call_id).metadata.get("weights") != digest:
                    self._capture.release(call_id)
            start_over(run, step, identity)
            # A failure here must raise, or the new tokens would roll forward from the other weights' save.
            self._save(step, digest)
        self._trainer = trainer

    def _save(self, step: int, digest: str) -> None:
        self._run.save(step, [self._capture], state={"weights": digest}, policy_version=step)

    def _fingerprint(self, like: Any) -> Any:
        """Takes the fingerprint on the main process, for all. A colocated vLLM has the same weights."""
        fingerprint = None
        if self._trainer.accelerator.is_main_process:
            # A model that only vLLM can decode has no fingerprint.
            with suppress(InvalidValueError):
                fingerprint = fingerprint_of(_policy(self._trainer), like)
        return gather_object([fingerprint])[0]


def _check_trainer(trainer: Any) -> None:
    """Raises `InvalidValueError` if the trainer has a setting that these rollouts cannot honour."""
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
            and (_temperature(_generation_kwargs(trainer)) or 1) != args.temperature
        ),
    }
    if names := [name for name, used in refused.items() if used]:
        raise InvalidValueError(f"CheckpointedRollouts does not support {', '.join(names)}")


def _transformers_settings(trainer: Any) -> tuple[int | None, dict[str, Any]]:
    """Returns the token limit and the sampling settings that TRL would have passed to `generate`."""
    given = _generation_kwargs(trainer)
    max_new_tokens = given.pop("max_new_tokens", None)
    end_tokens = given.pop("eos_token_id", [])
    given["temperature"] = _temperature(given)
    given.pop("do_sample", None)
    if given.get("min_p") == 0:
        del given["min_p"]
    if unknown := sorted(given.keys() - _SAMPLING_NAMES.keys() - _NO_EFFECT_ON_SAMPLES):
        raise InvalidValueError(f"CheckpointedRollouts cannot sample with {', '.join(unknown)}")
    sampling = Sampling(
        seed=trainer.args.seed,
        ignore_eos=True,  # TRL's end tokens replace the model's.
        stop_token_ids=[end_tokens] if isinstance(end_tokens, int) else end_tokens,
        # TRL divides its own logits by the temperature, and compares the result with these log-probs.
        logprobs_mode=None if given["temperature"] in (0, 1) else "tempered",
        **{_SAMPLING_NAMES[name]: value for name, value in given.items() if name in _SAMPLING_NAMES},
    )
    return max_new_tokens, sampling.to_dict()


def _vllm_settings(trainer: Any) -> tuple[int | None, dict[str, Any]]:
    """Returns the token limit and the sampling settings that TRL would have passed to its colocated vLLM.

    TRL starts that vLLM with processed log-probs.
    """
    vllm = trainer.vllm_generation
    given = {name: getattr(vllm, name) for name in _VLLM_FIELDS} | {"max_tokens": vllm.max_completion_length}
    given = {name: value for name, value in (given | vllm.generation_kwargs).items() if value is not None}
    max_new_tokens = given.pop("max_tokens", None)
    sampling = Sampling.from_dict({"seed": trainer.args.seed} | given | {"logprobs_mode": "processed"})
    return max_new_tokens, sampling.to_dict()


def _decode_on_transformers(trainer: Any, capture: Capture, call_ids: list[str], step: int) -> int:
    """Generates the calls to their ends, and returns how many tokens that took."""
    engine = TransformersEngine(
        _policy(trainer), trainer.processing_class, capture, batch_size=len(call_ids), policy_version=step
    )
    for call_id in call_ids:
        engine.submit(call_id)
    engine.run()
    return engine.tokens_generated


def _decode_on_vllm(trainer: Any, capture: Capture, call_ids: list[str], step: int) -> int:
    """Works like `_decode_on_transformers`. In sleep mode, it wakes vLLM and puts it back, as TRL does."""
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


def _generation_kwargs(trainer: Any) -> dict[str, Any]:
    return {name: value for name, value in trainer.generation_kwargs.items() if value is not None}


def _temperature(given: dict[str, Any]) -> float:
    return float(given.get("temperature", 1.0)) if given.get("do_sample", True) else 0.0


def _policy(trainer: Any) -> Any:
    """Returns the bare transformers model. PEFT's layers are inside it, so PEFT's wrapper is not needed."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _digest(trainer: Any) -> str:
    """Hashes every tensor of the model, to tell whether TRL has resumed from the weights that were saved."""
    return tensors_digest(_policy(trainer).state_dict().values())
