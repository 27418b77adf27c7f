"""What must stay the same for a restarted TRL trainer to rebuild the weights that it has lost."""

import re
from functools import partial
from typing import Any

from rl_checkpoint.checkpoint.identity import as_plain_data

_HARMLESS = re.compile(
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
"""The settings that cannot change the weights. One that is not known here counts, as a newer TRL's does."""
_LENGTH = ("max_steps", "num_train_epochs")
_CODE = ("reward_funcs", "tools", "environment_factory", "environment_factories", "rollout_func")


def identity_of(trainer: Any) -> dict[str, Any]:
    """The hyperparameters of a `GRPOTrainer` or `AsyncGRPOTrainer`, and the code that shapes its rewards.

    Args:
        trainer: An asynchronous one knows its reward functions only in the main process.

    Returns:
        An `identity` for `Checkpointer.restore`. Each setting has an entry, so a message can name it.
    """
    args = trainer.args
    ignored = () if _schedule_needs_length(args) else _LENGTH
    identity = {
        name: as_plain_data(value)
        for name, value in args.to_dict().items()
        if not _HARMLESS.fullmatch(name) and name not in ignored
    }
    worker = getattr(trainer, "rollout_worker", None)
    holder = worker._loop_kwargs if worker else vars(trainer)  # noqa: SLF001
    identity |= {name: _code(holder[name]) for name in _CODE if holder.get(name)}
    # A subclass may have a loss or a rollout loop of its own.
    identity["trainer"] = [type(trainer), getattr(trainer, "loop_cls", None)]
    identity["processes"] = trainer.accelerator.num_processes
    return identity


def _schedule_needs_length(args: Any) -> bool:
    """A warm-up below 1 is a share of the run's length."""
    is_constant = args.lr_scheduler_type in ("constant", "constant_with_warmup")
    return not is_constant or 0 < (args.warmup_steps or 0) < 1 or bool(getattr(args, "warmup_ratio", None))


def _code(value: Any) -> Any:
    """Adds what source files do not show: the arguments of a `partial`, and a reward model's name."""
    if isinstance(value, list | tuple):
        return [_code(item) for item in value]
    if isinstance(value, dict):
        return {name: _code(item) for name, item in value.items()}
    if isinstance(value, partial):
        return [value, as_plain_data(value.args), as_plain_data(value.keywords)]
    return getattr(value, "name_or_path", value)
