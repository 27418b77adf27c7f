"""Reads what the verl adapter needs from verl's config and checkpoints.

That is the adapter's own settings, the checkpoint that verl resumes from, and the job's *identity*: the
settings and code that must be unchanged for a restart to reuse the rollouts of its unsaved steps.
"""

import math
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

import xxhash

from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.runtime import checks, versions

with versions.importing("verl"):
    from omegaconf import OmegaConf
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

_CATCH_UP_WAIT = 300.0
_SAMPLED_BYTES = 2**20
_IGNORED_SETTINGS = re.compile(
    r"""
    transfer_queue | ray_kwargs | rl_checkpoint | (global_)?profiler | trace | prometheus | disable_log_stats
    | checkpoint(_engine|_callback_class)? | save_freq | resume_.* | .*ckpt.* | .*_dir | esi_redundant_time
    | project_name | experiment_name | logger | test_freq | (log_)?val_.* | validation_.* | total_epochs
    | nnodes | n_gpus_per_node | .*_workers | .*_timeout | .*_port | url | max_concurrent | use_shm
    | gpu_memory_utilization | max_num_(seqs|batched_tokens) | .*_offload | .*micro_batch.*
    | .*max_token_len.*
    """,
    re.VERBOSE,
)
"""The settings and sections that cannot change the weights, and so are left out of the job's identity.

Any other setting counts, including one that a newer verl adds.
"""


def identity_of(config: Any) -> dict[str, Any]:
    """Returns verl's hyperparameters, and the files that they name, such as the reward function's."""
    return dict(_settings(OmegaConf.to_container(config, resolve=True), ""))


def _settings(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each setting that counts."""
    for key, value in section.items():
        name = f"{prefix}{key}"
        if _IGNORED_SETTINGS.fullmatch(str(key)):
            continue
        # The user chooses the names in `reward_kwargs`, so it counts whole, and none of them is ignored.
        if isinstance(value, dict) and key != "reward_kwargs":
            yield from _settings(value, f"{name}.")
        elif name.endswith(("path", "_file", "_files")):
            yield (
                name,
                [_file_identity(str(path)) for path in (value if isinstance(value, list) else [value])],
            )
        else:
            yield name, value


def _file_identity(location: str) -> object:
    """Returns what stands for a path in the identity: the text of code or settings, or else the file's name.

    So models and data can move without changing the identity.
    """
    if location.startswith("pkg://"):
        spec = find_spec(location.removeprefix("pkg://").replace("/", "."))
        location = (spec and spec.origin) or location
    path = Path(location.removeprefix("file://"))
    if path.suffix not in (".py", ".yaml", ".yml") or not path.is_file():
        return path.name
    if path.suffix != ".py":
        return path.read_bytes()
    # The file is wrapped in a function, which is never run. In an identity, a function stands for its file
    # and for the user's modules that it imports.
    return FunctionType(compile(path.read_bytes(), path, "exec"), {"__name__": path.stem})


def catches_up(config: Any) -> bool:
    """Returns the setting `rl_checkpoint.catch_up`: whether the rollouts of unsaved steps are reused."""
    given = config.get("rl_checkpoint", {}).get("catch_up", True)
    if not isinstance(given, bool):
        raise InvalidTypeError(f"rl_checkpoint.catch_up must be True or False, not {checks.shown(given)}")
    return given


def catch_up_wait(config: Any) -> float:
    """Returns the setting `rl_checkpoint.catch_up_wait`: the extra seconds for repeating a lost step."""
    given = config.get("rl_checkpoint", {}).get("catch_up_wait", _CATCH_UP_WAIT)
    return checks.seconds("rl_checkpoint.catch_up_wait", given)


def max_staleness(config: Any) -> int:
    """Returns by how many steps a group can be trained sooner or later than it was before a restart.

    That is verl's staleness limit, or without one the number of batches in flight.
    """
    v1 = config.trainer.v1
    return int(v1.sampler.max_off_policy_threshold or math.ceil(v1[v1.trainer_mode].num_warmup_batches) + 1)


def saves_in_background(config: Any) -> bool:
    """Whether verl writes its checkpoints asynchronously, so that a kill can leave the newest unfinished."""
    return bool(config.actor_rollout_ref.actor.get("checkpoint", {}).get("async_save"))


def resumed_checkpoint(trainer: Any) -> Path | None:
    """Returns the folder of the checkpoint that verl resumes from, or None. `trainer` is a config section."""
    found = None
    if trainer.resume_mode == "auto":
        found = find_latest_ckpt_path(trainer.default_local_dir)
    elif trainer.resume_mode == "resume_path":
        found = trainer.resume_from_path
    return None if found is None else Path(found).absolute()


def queue_digest(folder: Path) -> str:
    """Hashes the snapshot of TransferQueue in a checkpoint.

    The hash tells this checkpoint from one that the run wrote to the same folder before a restart.
    """
    digest = xxhash.xxh3_128()
    for path in sorted(filter(Path.is_file, (folder / "transfer_queue").rglob("*"))):
        with path.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()


def first_model_digest(model: Any) -> str:
    """Names the weights that a run starts from, by their paths and by the end of each file there."""
    digest = xxhash.xxh3_128()
    for location in filter(None, (model.path, model.get("lora_adapter_path"))):
        digest.update(location.encode())
        for path in sorted(filter(Path.is_file, Path(location).expanduser().glob("*"))):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES))
                digest.update(file.read())
    return digest.hexdigest()
