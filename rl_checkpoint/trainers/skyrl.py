"""Ties the checkpoints of a SkyRL trainer to the gateway through which it generates.

Invariant: the gateway hears of a restore after the servers hold the restored weights and before the first
request, and of each later step once they hold its weights. A checkpoint's folder has a name only while it
holds the checkpoint that was reported under that name, so a kill in a save never brings a wrong call back.
"""

import json
import logging
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import wraps
from typing import Any

from skyrl.backends.skyrl_train.utils.io import io
from skyrl.train.utils.callbacks import TrainingCallback
from skyrl_gym.envs.registration import load_env_creator, registry

from rl_checkpoint.checkpoint.identity import as_plain_data
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import GatewayError
from rl_checkpoint.gateway.settings import SCOPE_HEADER
from rl_checkpoint.trainers.reporter import Reporter, call_ids_in

log = logging.getLogger("rl_checkpoint")

_NAME_FILE = "rl_checkpoint.json"
_HARMLESS = re.compile(
    r"""
    data\.(val_data | dataloader\..*)
    | trainer\.(
        resume_.* | .*_interval | .*_timeout_s | (log|ckpt|export)_path | max_ckpts_to_keep | eval_.*
        | dump_.* | project_name | run_name | logger | tags | log_mfu | num_logger_.*
        | enable_ray_gpu_monitor | grafana_annotations\..*
        | .*\.(record_memory | torch_profiler_config\..* | lora_sync_path)
    )
    | generator\.eval_.*
    | generator\.inference_engine\.(
        external_.* | num_engines | gpu_memory_utilization | enable_ray_prometheus_stats
        | router_init_kwargs\..* | delta_weight_sync\..*_dir
    )
    """,
    re.VERBOSE,
)
"""The settings that cannot change the weights. One that is not known here counts, as a newer SkyRL's does."""
_LENGTH = ("trainer.epochs", "trainer.max_training_steps")

_group: ContextVar[str | None] = ContextVar("group", default=None)
"""In a generation worker of the fully asynchronous trainer, the uid of the prompt that it is working on."""


class GatewayCallback(TrainingCallback):  # type: ignore[misc]
    """Tells the gateway what a `RayPPOTrainer` or `FullyAsyncRayPPOTrainer` serves, saves and restores.

    Args:
        identity: What else must stay the same for a catch-up, beside the configuration and the code of the
            trainer, the generator and the environments: plain data, functions and classes.
    """

    def __init__(self, identity: object = None) -> None:
        self._identity = identity
        self._trainer: Any = None
        self._groups: defaultdict[str, list[str]] = defaultdict(list)
        """The calls of each prompt that the asynchronous trainer has not consumed yet."""
        self._step = 0
        """How many steps the weights have had. The asynchronous trainer's own count can be ahead of it."""
        self._unsynced_since: int | None = None
        """The client's count of weight syncs at the end of the last step, until that step is reported."""
        self._is_evaluating = False
        self._sees_calls = False

    def on_train_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        """Both trainers have just sent the servers the weights that they start from."""
        client, config = trainer.inference_engine_client, trainer.cfg.trainer
        self._reporter = Reporter(client.proxy_url)
        root = self._reporter.client.url
        if around := [url for url in client.server_urls if not f"{url}/".startswith(f"{root}/")]:
            raise InvalidValueError(
                f"weight updates to {around[0]} would go around the gateway: set external_proxy_url to the "
                "gateway's URL, and external_server_urls to its addresses for the servers, /workers/ID"
            )
        if trainer is not self._trainer:
            self._attach(trainer)
        self._groups.clear()
        self._unsynced_since = None
        self._step, name = _restored_checkpoint(trainer)
        self._reporter.restored(
            self._step,
            name,
            identity=identity_of(trainer) | {"identity": self._identity},
            max_staleness=config.fully_async.max_staleness_steps if self._loader else 0,
            # Such a save is reported before it is written, so a restart may find only the one before it.
            catch_up=config.strategy == "megatron" and config.policy.megatron_config.async_dist_ckpt_save,
        )

    def _attach(self, trainer: Any) -> None:
        """No event has the replies, says which prompt a request is for, or comes before a save."""
        self._trainer = trainer
        self._loader = getattr(trainer, "async_train_dataloader", None)
        http = trainer.inference_engine_client._get_generate_client()  # noqa: SLF001
        post, save = http._post, trainer.save_checkpoints  # noqa: SLF001

        @wraps(post)
        async def post_and_note(url: str, json: dict[str, Any], headers: Any = None, **kwargs: Any) -> Any:
            # SkyRL evaluates on a resume too. That must not take the calls of a later step, and wait for it.
            if self._is_evaluating and _group.get() is None:
                headers = {**(headers or {}), SCOPE_HEADER: f"the evaluation of step {self._step}"}
            reply = await post(url, json, headers, **kwargs)
            self._note(call_ids_in(reply))
            return reply

        @wraps(save)
        def unname_and_save(*args: Any, **kwargs: Any) -> Any:
            if io.exists(path := os.path.join(_folder_of_step(trainer), _NAME_FILE)):
                io.remove(path)
            return save(*args, **kwargs)

        http._post, trainer.save_checkpoints = post_and_note, unname_and_save  # noqa: SLF001
        if self._loader:
            next_prompt = self._loader.get_next_non_consumed_data

            @wraps(next_prompt)
            async def next_prompt_and_note() -> Any:
                prompts = await next_prompt()
                _group.set(prompts[0]["uid"] if prompts else None)
                return prompts

            self._loader.get_next_non_consumed_data = next_prompt_and_note

    def _note(self, call_ids: list[str]) -> None:
        self._sees_calls |= bool(call_ids)
        if (group := _group.get()) is not None:
            self._groups[group] += call_ids
        elif not self._is_evaluating:  # An evaluation's scope keeps its calls from any other step.
            self._reporter.used(call_ids)

    def _note_groups(self, uids: Iterable[str], *, are_trained: bool = True) -> None:
        for uid in self._groups.keys() & uids:
            self._reporter.used(self._groups.pop(uid), is_trained=are_trained)

    def _note_consumed(self) -> None:
        """A resume skips the prompts that were trained or filtered out."""
        if self._loader:
            self._note_groups(self._loader.get_consumed_uids_list())

    def on_step_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._step += 1
        self._unsynced_since = trainer.inference_engine_client.weight_version
        self._note_consumed()

    def _report_if_synced(self) -> None:
        """No event follows a weight sync. The asynchronous trainer saves after it, and the other before."""
        if self._unsynced_since in (None, self._trainer.inference_engine_client.weight_version):
            return
        self._unsynced_since = None
        if self._sees_calls:
            self._reporter.serving(self._step)
        elif not self._loader:  # Only in the synchronous trainer are the delivered calls the trained ones.
            with _only_warning("a resume may not catch up with this step"):
                self._reporter.client.serving(self._step)

    def on_eval_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._report_if_synced()
        self._is_evaluating = True

    def on_eval_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._is_evaluating = False

    def on_log(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._report_if_synced()

    def on_epoch_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        """The next epoch has the same uids, and nothing that is left of this one is ever trained."""
        self._note_groups(list(self._groups), are_trained=False)

    def on_save(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._report_if_synced()
        self._note_consumed()
        name = uuid.uuid4().hex
        with io.open_file(os.path.join(callback_input.ckpt_path, _NAME_FILE), "w") as file:
            json.dump({"step": self._step, "checkpoint": name}, file)
        if self._sees_calls:
            self._reporter.saved(self._step, name)
        else:  # The generator has an HTTP client of its own, so the gateway must tell what was trained.
            with _only_warning("a resume from this checkpoint may generate its rollouts anew"):
                self._reporter.client.saved(self._step, checkpoint=name)


@contextmanager
def _only_warning(cost: str) -> Iterator[None]:
    try:
        yield
    except GatewayError as error:
        log.warning("%s: %s", cost, error)


def _folder_of_step(trainer: Any) -> str:
    return os.path.join(trainer.cfg.trainer.ckpt_path, f"global_step_{trainer.global_step}")


def _restored_checkpoint(trainer: Any) -> tuple[int, str]:
    """Its step and its name. One without a name gets a new one, so that nothing is replayed."""
    config = trainer.cfg.trainer
    if not trainer.global_step:
        return 0, f"the start from {config.policy.model.path}"
    folder = config.resume_path if config.resume_mode == "from_path" else _folder_of_step(trainer)
    if io.exists(path := os.path.join(folder, _NAME_FILE)):
        with io.open_file(path, "r") as file, suppress(ValueError):  # A kill has cut the file short.
            named = json.load(file)
            return named["step"], named["checkpoint"]
    return trainer.global_step, uuid.uuid4().hex


def identity_of(trainer: Any) -> dict[str, Any]:
    """The settings of a SkyRL trainer that can change its weights, and the code that shapes its rewards."""
    settings = dict(_flattened(asdict(trainer.cfg)))
    schedules = (value for name, value in settings.items() if name.endswith(".optimizer_config.scheduler"))
    ignored = _LENGTH if set(schedules) <= {"constant", "constant_with_warmup"} else ()
    kept = {
        name: value
        for name, value in settings.items()
        if not _HARMLESS.fullmatch(name) and name not in ignored
    }
    identity: dict[str, Any] = as_plain_data(kept)
    code = {"trainer": type(trainer), "generator": type(trainer.generator)}
    return identity | code | {"environments": _users_environments()}


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _users_environments() -> dict[str, Any]:
    """A data set's rows may name any of them. SkyRL's own are left out, since many need other packages."""
    found = {}
    for name, spec in registry.items():
        if not (isinstance(creator := spec.entry_point, str) and creator.startswith("skyrl_gym.")):
            with suppress(ImportError, AttributeError):  # Then this job cannot be using it.
                found[name] = load_env_creator(creator) if isinstance(creator, str) else creator
    return found
