"""Hashes what must be unchanged for a restarted slime job to reuse the rollouts of its unsaved steps.

That is the job's settings and code (its *identity*), the weights that it starts from, and each batch that it
trains. This file does not import slime.
"""

import json
import re
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rl_checkpoint.checkpoint.identity import as_plain_data
from rl_checkpoint.checkpoint.sources import file_to_import, text_of

_IGNORED_SETTINGS = re.compile(
    r"""
    # Paths. slime itself sets those in the second line, by whether it has found a checkpoint.
    hf_checkpoint | tokenizer_model | prompt_data | ref_load | opd_teacher_load | .*_dir
    | load | ckpt_step | finetune | no_load_(optim|rng) | start_rollout_id
    # The servers, and how weights and requests get to them.
    | (sglang|router|update_weight|rollout_external|rollout_num|rollout_health)(_.*)? | use_fault_tolerance
    | .*_(ip|port|url|host|addr) | http_proxy | use_distributed_post | train_env_vars | .*_timeout(_.*)?
    # Saving, evaluating and logging.
    | (.*_)?(save|eval|log_function|wandb|tensorboard|profile)(_.*)? | (tb|ci|exit|memory|logging)_.*
    | log_(?!probs).* | dump_details | record_memory_history | check_weight_update_equal | (local_)?rank
    """,
    re.VERBOSE,
)
"""The settings that cannot change the weights, and so are left out of the job's identity.

Any other setting counts, including one that a newer slime adds.
"""
_RUN_LENGTH_SETTINGS = ("num_rollout", "num_epoch")
"""These change the weights only if the learning rate follows a schedule over the run's length."""
_ROLLOUT_CODE = re.compile(
    r"(data_source|rollout_(function|sample_.*|all_samples_.*)|.*_filter"
    r"|custom_(generate_function|rm|reward_post_process|convert_samples_to_train_data))_path"
)
"""The settings that name functions which run in this process, and so can be imported here.

Other functions may import only in a training process, so their files are read as text.
"""
_SAMPLES_PER_FILE = 8
_SAMPLE_BYTES = 4_096
"""`weights_name` reads this many samples, of this size, from each file of a checkpoint."""


def identity_of(args: Namespace, load_function: Callable[[str], object]) -> dict[str, Any]:
    """Returns a job's hyperparameters, its user's functions, and the models that its loss compares with."""
    settings = vars(args)
    has_fixed_rate = settings.get("lr_decay_style") == "constant" and not settings.get("lr_warmup_fraction")
    identity: dict[str, Any] = {}
    for name, value in settings.items():
        if _IGNORED_SETTINGS.fullmatch(name) or (has_fixed_rate and name in _RUN_LENGTH_SETTINGS):
            continue
        paths = [value] if isinstance(value, str) else value
        if name.endswith("_path") and isinstance(paths, list):
            read = load_function if _ROLLOUT_CODE.fullmatch(name) else _file_text
            identity[name] = [read(str(path)) for path in paths]
        else:
            identity[name] = as_plain_data(value)
    if settings.get("kl_coef") or settings.get("use_kl_loss"):
        identity["ref_load"] = weights_name(args.ref_load)
    if settings.get("opd_teacher_load"):
        identity["opd_teacher_load"] = weights_name(args.opd_teacher_load)
    return identity


def weights_name(folder: str | Path) -> str:
    """Names a checkpoint by its files' names, sizes and sampled bytes, so the name survives a move.

    A folder that this process cannot see gets a random name, which matches nothing that is stored.
    """
    root = Path(folder)
    digest = xxhash.xxh3_128()
    files = [path for path in sorted(root.rglob("*")) if path.is_file()]
    files = [path for path in files if not any(part[0] == "." for part in path.relative_to(root).parts)]
    for path in files:
        size = path.stat().st_size
        digest.update(repr((str(path.relative_to(root)), size)).encode())
        with path.open("rb") as file:
            for sample in range(_SAMPLES_PER_FILE):
                file.seek(size * sample // _SAMPLES_PER_FILE)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest() if files else uuid.uuid4().hex


def batch_digest(samples: object) -> str:
    """Hashes the tokens and labels of a rollout's samples, in any order, since a replay may reorder them."""
    digests = (
        xxhash.xxh3_128_digest(
            np.asarray(sample.tokens, np.int64).tobytes() + json.dumps(as_plain_data(sample.label)).encode()
        )
        for sample in flattened(samples)
    )
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def flattened(samples: Any) -> Iterator[Any]:
    """Yields the samples in nested lists of any depth."""
    if isinstance(samples, list | tuple):
        for item in samples:
            yield from flattened(item)
    else:
        yield samples


def _file_text(path: str) -> object:
    """Returns the text of a settings file, or a function's dotted name with the text of its module."""
    if Path(path).suffix in (".yaml", ".yml", ".json"):
        return text_of(path)
    module = path.rpartition(".")[0]
    file = file_to_import(module) if all(part.isidentifier() for part in module.split(".")) else None
    return file and [path, text_of(file)]
