"""The adapter for SkyRL: a callback that tells the gateway of the trainer's steps, saves and restores.

SkyRL generates through the gateway, which stores the rollouts and replays them after a restart. Each of
SkyRL's checkpoints gets a random name, which is written into its folder and reported to the gateway.

Invariants:

1. The gateway hears of a restore after the servers hold the restored weights and before the first request,
   and of each later step once they hold its weights. So every token is labelled with the weights that drew
   it.
2. A checkpoint's folder has a name only while it holds the checkpoint that was reported under that name. So a
   kill during a save never brings a wrong call back.
"""

import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import wraps
from typing import Any

from skyrl.backends.skyrl_train.utils.io import io
from skyrl.train.utils.callbacks import TrainingCallback
from skyrl_gym.envs.registration import load_env_creator, registry

from rl_checkpoint.checkpoint.identity import as_plain_data
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway.settings import SCOPE_HEADER
from rl_checkpoint.trainers.reporter import (
    SAVE_NOT_REPORTED,
    STEP_NOT_REPORTED,
    Reporter,
    call_ids_in,
    warn_if_unreported,
)

_NAME_FILE = "rl_checkpoint.json"
_IGNORED_SETTINGS = re.compile(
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
"""The settings that cannot change the weights, and so are left out of the job's identity.

Any other setting counts, including one that a newer SkyRL adds.
"""
_RUN_LENGTH_SETTINGS = ("trainer.epochs", "trainer.max_training_steps")
"""These change the weights only if the learning rate follows a schedule over the run's length."""

_current_uid: ContextVar[str | None] = ContextVar("uid", default=None)
"""In a generation worker of the fully asynchronous trainer, the uid of the prompt that it is working on."""


class SkyRLCallback(TrainingCallback):  # type: ignore[misc]
    """Tells the gateway what a `RayPPOTrainer` or `FullyAsyncRayPPOTrainer` serves, saves and restores.

    Pass it to `trainer.add_callback`. The trainer's `external_proxy_url` must be the gateway's URL, and its
    `external_server_urls` the gateway's addresses for the servers. A restarted job then gets back the
    rollouts of its unsaved steps, and those that were in flight.

    Args:
        identity: What else must be unchanged for those rollouts to be reused, beside the configuration and
            the code of the trainer, the generator and the environments: plain data, functions and classes.

    Raises:
        ValueError: When training starts, if weight updates would bypass the gateway, or `identity` holds
            another kind of object.
        GatewayError: When training starts, if the gateway cannot be told of it.
    """

    def __init__(self, identity: object = None) -> None:
        self._identity = identity
        self._trainer: Any = None
        self._calls_by_uid: defaultdict[str, list[str]] = defaultdict(list)
        """The call ids of each prompt that the asynchronous trainer has not consumed yet."""
        self._step = 0
        """How many training steps the weights have had. The asynchronous trainer's own count can be ahead."""
        self._syncs_at_step_end: int | None = None
        """The client's count of weight syncs at the end of the last step.

        It is None once that is reported.
        """
        self._is_evaluating = False
        self._has_seen_call_ids = False
        """Whether any reply has passed through SkyRL's own HTTP client, where its call ids can be read."""

    def on_train_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        """Reports the restore. Both trainers have just sent the servers the weights that they start from."""
        client = trainer.inference_engine_client
        config = trainer.cfg.trainer
        self._reporter = Reporter(client.proxy_url)
        root = self._reporter.client.url
        if bypassing := [url for url in client.server_urls if not f"{url}/".startswith(f"{root}/")]:
            raise InvalidValueError(
                f"weight updates to {bypassing[0]} would go around the gateway: set external_proxy_url to "
                "the gateway's URL, and external_server_urls to its addresses for the servers, /workers/ID"
            )
        if trainer is not self._trainer:
            self._attach(trainer)
        self._calls_by_uid.clear()
        self._syncs_at_step_end = None
        self._step, name = _restored_checkpoint(trainer)
        self._reporter.restored(
            self._step,
            name,
            identity=identity_of(trainer) | {"identity": self._identity},
            max_staleness=config.fully_async.max_staleness_steps if self._loader else 0,
            # An asynchronous save is reported before it is written, so a restart may find only the one
            # before.
            catch_up=config.strategy == "megatron" and config.policy.megatron_config.async_dist_ckpt_save,
        )

    def _attach(self, trainer: Any) -> None:
        """Wraps three of SkyRL's methods, for which it has no callback.

        The wrappers read the call ids in each reply, note which prompt a request is for, and remove a
        folder's old name before a checkpoint is written into it.
        """
        self._trainer = trainer
        self._loader = getattr(trainer, "async_train_dataloader", None)
        http = trainer.inference_engine_client._get_generate_client()  # noqa: SLF001
        post = http._post  # noqa: SLF001
        save = trainer.save_checkpoints

        @wraps(post)
        async def post_and_note(url: str, json: dict[str, Any], headers: Any = None, **kwargs: Any) -> Any:
            # SkyRL evaluates on a resume too. A scope keeps that evaluation from matching the stored calls of
            # a later step's evaluation, and then waiting for that step.
            if self._is_evaluating and _current_uid.get() is None:
                headers = {**(headers or {}), SCOPE_HEADER: f"the evaluation of step {self._step}"}
            reply = await post(url, json, headers, **kwargs)
            self._note_calls(call_ids_in(reply))
            return reply

        @wraps(save)
        def remove_name_and_save(*args: Any, **kwargs: Any) -> Any:
            if io.exists(path := os.path.join(_folder_of_step(trainer), _NAME_FILE)):
                io.remove(path)
            return save(*args, **kwargs)

        http._post = post_and_note  # noqa: SLF001
        trainer.save_checkpoints = remove_name_and_save
        if self._loader:
            next_prompt = self._loader.get_next_non_consumed_data

            @wraps(next_prompt)
            async def next_prompt_and_note() -> Any:
                prompts = await next_prompt()
                _current_uid.set(prompts[0]["uid"] if prompts else None)
                return prompts

            self._loader.get_next_non_consumed_data = next_prompt_and_note

    def _note_calls(self, call_ids: list[str]) -> None:
        self._has_seen_call_ids |= bool(call_ids)
        if (uid := _current_uid.get()) is not None:
            self._calls_by_uid[uid] += call_ids
        # An evaluation's calls need no report, since their scope keeps them from any other step.
        elif not self._is_evaluating:
            self._reporter.used(call_ids)

    def _note_groups(self, uids: Iterable[str], *, are_trained: bool = True) -> None:
        for uid in self._calls_by_uid.keys() & uids:
            self._reporter.used(self._calls_by_uid.pop(uid), is_trained=are_trained)

    def _note_consumed(self) -> None:
        """Notes the calls of the prompts that were trained or filtered out, which a resume will skip."""
        if self._loader:
            self._note_groups(self._loader.get_consumed_uids_list())

    def on_step_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._step += 1
        self._syncs_at_step_end = trainer.inference_engine_client.weight_version
        self._note_consumed()

    def _report_if_synced(self) -> None:
        """Reports the last step, if its weights have reached the servers by now.

        SkyRL has no event for a weight sync, so every event that can follow one calls this. The asynchronous
        trainer saves after the sync, and the synchronous one before it.
        """
        if self._syncs_at_step_end in (None, self._trainer.inference_engine_client.weight_version):
            return
        self._syncs_at_step_end = None
        if self._has_seen_call_ids:
            self._reporter.serving(self._step)
        # Without ids, the gateway takes the calls that it has delivered as trained. That holds only for the
        # synchronous trainer.
        elif not self._loader:
            with warn_if_unreported(STEP_NOT_REPORTED):
                self._reporter.client.serving(self._step)

    def on_eval_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._report_if_synced()
        self._is_evaluating = True

    def on_eval_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._is_evaluating = False

    def on_log(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._report_if_synced()

    def on_epoch_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        """Gives up the epoch's leftover calls.

        They are never trained, and the next epoch reuses their uids.
        """
        self._note_groups(list(self._calls_by_uid), are_trained=False)

    def on_save(self, trainer: Any, callback_input: Any, control: Any) -> None:
        """Names the checkpoint that SkyRL has just written, and reports it."""
        self._report_if_synced()
        self._note_consumed()
        name = uuid.uuid4().hex
        with io.open_file(os.path.join(callback_input.ckpt_path, _NAME_FILE), "w") as file:
            json.dump({"step": self._step, "checkpoint": name}, file)
        if self._has_seen_call_ids:
            self._reporter.saved(self._step, name)
        else:  # The generator has an HTTP client of its own, so the gateway must infer what was trained.
            with warn_if_unreported(SAVE_NOT_REPORTED):
                self._reporter.client.saved(self._step, checkpoint=name)


def _folder_of_step(trainer: Any) -> str:
    return os.path.join(trainer.cfg.trainer.ckpt_path, f"global_step_{trainer.global_step}")


def _restored_checkpoint(trainer: Any) -> tuple[int, str]:
    """Returns the step and the name of the checkpoint that the trainer starts from.

    A checkpoint without a name gets a new one, which the gateway does not know, so nothing is replayed.
    """
    config = trainer.cfg.trainer
    if not trainer.global_step:
        return 0, f"the start from {config.policy.model.path}"
    folder = config.resume_path if config.resume_mode == "from_path" else _folder_of_step(trainer)
    if io.exists(path := os.path.join(folder, _NAME_FILE)):
        # A kill may have cut the file short, and then the checkpoint has no name.
        with io.open_file(path, "r") as file, suppress(ValueError):
            stored = json.load(file)
            return stored["step"], stored["checkpoint"]
    return trainer.global_step, uuid.uuid4().hex


def identity_of(trainer: Any) -> dict[str, Any]:
    """Returns the settings of a SkyRL trainer that can change its weights, and its reward code."""
    settings = dict(_flattened(asdict(trainer.cfg)))
    schedules = (value for name, value in settings.items() if name.endswith(".optimizer_config.scheduler"))
    ignored = _RUN_LENGTH_SETTINGS if set(schedules) <= {"constant", "constant_with_warmup"} else ()
    kept = {
        name: value
        for name, value in settings.items()
        if not _IGNORED_SETTINGS.fullmatch(name) and name not in ignored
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
    """Returns the user's registered environments, since a data set's rows may name any of them.

    SkyRL's own are left out, because many of them need other packages.
    """
    found = {}
    for name, spec in registry.items():
        if not (isinstance(creator := spec.entry_point, str) and creator.startswith("skyrl_gym.")):
            # An environment that cannot be imported cannot be in use by this job.
            with suppress(ImportError, AttributeError):
                found[name] = load_env_creator(creator) if isinstance(creator, str) else creator
    return found
