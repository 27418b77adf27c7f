"""Collects the *identity* of a TRL job: the settings and code that determine its weights.

A restarted job reuses the rollouts of its unsaved steps only if its identity is unchanged. Both TRL adapters
use this file, and `checkpoint/identity.py` hashes its result.
"""

import re
from functools import partial
from typing import Any

from rl_checkpoint.checkpoint.identity import as_plain_data

_IGNORED_SETTINGS = re.compile(
    r"""
    output_dir | run_name | project | report_to | resume_from_checkpoint | do_(train|eval|predict)
    | (logging|log|trackio|save|eval|hub|ddp|vllm_server)_.* | .*_eval(_.*)? | .*_timeout | .*_port
    | push_to_hub | enable_jit_checkpoint | load_best_model_at_end | metric_for_best_model | greater_is_better
    | disable_tqdm | debug | num_completions_to_print | skip_memory_metrics | prediction_loss_only
    | include_(for_metrics|num_input_tokens_seen) | local_rank | torch_empty_cache_steps
    | dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor|multiprocessing_context)
    | vllm_(gpu_memory_utilization|enable_sleep_mode)
    """,
    re.VERBOSE,
)
"""The settings that cannot change the weights, and so are left out of the job's identity.

Any other setting counts, including one that a newer TRL adds.
"""
_RUN_LENGTH_SETTINGS = ("max_steps", "num_train_epochs")
"""These change the weights only if the learning rate follows a schedule over the run's length."""
_CODE_ATTRIBUTES = ("reward_funcs", "tools", "environment_factory", "environment_factories", "rollout_func")


def identity_of(trainer: Any) -> dict[str, Any]:
    """Collects a trainer's hyperparameters, and the code that shapes its rewards.

    Args:
        trainer: A `GRPOTrainer` or an `AsyncGRPOTrainer`. The latter knows its reward functions only in the
            main process.

    Returns:
        An `identity` for `Checkpointer.restore`. Each setting has an entry, so that a message can name it.
    """
    args = trainer.args
    ignored = () if _schedule_needs_length(args) else _RUN_LENGTH_SETTINGS
    identity = {
        name: as_plain_data(value)
        for name, value in args.to_dict().items()
        if not _IGNORED_SETTINGS.fullmatch(name) and name not in ignored
    }
    worker = getattr(trainer, "rollout_worker", None)
    attributes = worker._loop_kwargs if worker else vars(trainer)  # noqa: SLF001
    identity |= {name: _code_identity(attributes[name]) for name in _CODE_ATTRIBUTES if attributes.get(name)}
    # A subclass may have a loss or a rollout loop of its own.
    identity["trainer"] = [type(trainer), getattr(trainer, "loop_cls", None)]
    identity["processes"] = trainer.accelerator.num_processes
    return identity


def _schedule_needs_length(args: Any) -> bool:
    """Whether the learning rate depends on the run's length. A warm-up below 1 is a share of that length."""
    is_constant = args.lr_scheduler_type in ("constant", "constant_with_warmup")
    return not is_constant or 0 < (args.warmup_steps or 0) < 1 or bool(getattr(args, "warmup_ratio", None))


def _code_identity(value: Any) -> Any:
    """Adds what source files do not show: the arguments of a `partial`, and a reward model's name."""
    if isinstance(value, list | tuple):
        return [_code_identity(item) for item in value]
    if isinstance(value, dict):
        return {name: _code_identity(item) for name, item in value.items()}
    if isinstance(value, partial):
        return [value, as_plain_data(value.args), as_plain_data(value.keywords)]
    return getattr(value, "name_or_path", value)
