"""The adapter for TRL trainers that use a vLLM server: it tells the gateway of steps, saves and restores.

TRL generates through the gateway, which stores the rollouts and replays them after a restart. Each of TRL's
checkpoints gets a random name, which is stored in TRL's trainer state and reported to the gateway.

Invariants:

1. The gateway hears of a restore after the servers hold the restored weights and before the first request,
   and of each later step once they hold its weights. So every token is labelled with the weights that drew
   it.
2. Each checkpoint has a unique name. So if a kill prevents its report, the stored calls are lost, but a wrong
   one never comes back.
"""

import json
import signal
import time
import uuid
from collections import defaultdict
from contextvars import ContextVar
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway.settings import REPLY_FIELD, SCOPE_HEADER
from rl_checkpoint.site import Preemption
from rl_checkpoint.trainers.reporter import Reporter, call_ids_in
from rl_checkpoint.trainers.trl_identity import identity_of
from rl_checkpoint.weights.digest import tensors_digest

_STATE_KEY = "rl_checkpoint"
"""The entry of TRL's saved state that holds the checkpoint's name."""
_ADAPTER_SUFFIX = r"-v\d+"
"""Matches the version at the end of the names under which TRL loads its LoRA adapters."""
_SAMPLED_VALUES = 1_024
_NOT_RESTORED = -1
_FIRST_GROUP_WAIT = 2.0
"""In a catch-up, another group starts after this many seconds in which none has been scored."""

_current_group: ContextVar[int] = ContextVar("group")
"""In TRL's rollout process, the id of the group that the current task generates for."""


class GatewayCallback(TrainerCallback):
    """Tells the gateway what a TRL trainer serves, saves and restores, and saves before a pre-emption.

    Pass it to `trainer.add_callback`. A restarted job then gets back the rollouts of its unsaved steps, and
    those that were in flight.

    Args:
        trainer: An `AsyncGRPOTrainer`, or a `GRPOTrainer` with `vllm_mode="server"`. Its
            `vllm_server_base_url` must be the gateway's URL.

    Raises:
        ValueError: The trainer is of another kind, or its rollout worker does not derive from TRL's.
            `trainer.train` raises it if the callback was never added.
        GatewayError: From `trainer.train`, if the gateway cannot be told which checkpoint training starts
            from.
    """

    def __init__(self, trainer: Any) -> None:
        is_async = hasattr(trainer, "rollout_worker")
        if not is_async and not (getattr(trainer, "use_vllm", False) and trainer.vllm_mode == "server"):
            raise InvalidValueError(
                "GatewayCallback is for an AsyncGRPOTrainer, or a GRPOTrainer with vllm_mode='server': "
                "for other rollouts, use CheckpointedRollouts"
            )
        self._trainer = trainer
        self._reports: _TrainerReports | None = None
        if trainer.accelerator.is_main_process:
            self._reports = _AsyncReports(trainer) if is_async else _SyncReports(trainer)
        train = trainer.train

        @wraps(train)
        def train_until_preempted(*args: Any, **kwargs: Any) -> Any:
            if self not in trainer.callback_handler.callbacks:
                raise InvalidValueError("pass the GatewayCallback to trainer.add_callback")
            with Preemption() as self._preemption:
                return train(*args, **kwargs)

        trainer.train = train_until_preempted

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._reports:
            self._reports.on_train_begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The state gets a new name after every step, so whichever step TRL saves has a unique one.
        state.stateful_callbacks[_STATE_KEY] = {"checkpoint": uuid.uuid4().hex}
        if self._reports:
            self._reports.on_step_end()
        if self._preemption.agree():
            control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._reports:
            self._reports.on_save()


class _TrainerReports:
    """The base of the reports that the main process sends to the gateway at `root`."""

    def __init__(self, trainer: Any, root: str) -> None:
        self._trainer = trainer
        self._reporter = Reporter(root)

    def on_train_begin(self) -> None:
        """Called when training begins, from a checkpoint or from the start."""

    def on_step_end(self) -> None:
        """Called when a training step has ended."""

    def on_save(self) -> None:
        """Called when TRL has written a checkpoint."""
        self._reporter.saved(*self._checkpoint())

    def _checkpoint(self) -> tuple[int, str]:
        """Returns the trainer's present step, and the name of its weights."""
        state = self._trainer.state
        name = state.stateful_callbacks.get(_STATE_KEY, {}).get("checkpoint")
        return state.global_step, name or _first_weights_name(self._trainer.model)

    def _report_restore(self, max_staleness: int) -> bool:
        """Reports the checkpoint that training starts from.

        Returns whether there may be steps to catch up.
        """
        return self._reporter.restored(
            *self._checkpoint(),
            identity=identity_of(self._trainer),
            max_staleness=max_staleness,
            adapter_suffix=_ADAPTER_SUFFIX,
        )

    def _report_step(self) -> None:
        self._reporter.serving(self._trainer.state.global_step)


class _AsyncReports(_TrainerReports):
    """The reports of an `AsyncGRPOTrainer`.

    Its rollouts run in a process of their own, which passes each group's call ids back through a file.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, trainer.args.vllm_server_base_url)
        worker = trainer.rollout_worker
        if not hasattr(worker, "_loop_cls"):
            raise InvalidValueError("GatewayCallback needs TRL's own rollout worker, or a subclass of it")
        self._path = Path(trainer.args.output_dir, "_rl_checkpoint_calls.jsonl").absolute()
        self._calls: defaultdict[int, list[str]] = defaultdict(list)
        self._bytes_read = 0
        self._served_version = 0
        self._loop_class = worker._loop_cls  # noqa: SLF001
        self._start_worker = worker.start
        worker.start = self._start

    def _start(self) -> None:
        """Replaces the rollout worker's `start`, which TRL calls just after it has sent its first weights."""
        is_catching_up = self._report_restore(self._trainer.args.max_staleness)
        loop = partial(_reporting_loop, self._loop_class, self._path, is_catching_up)
        self._trainer.rollout_worker._loop_cls = loop  # noqa: SLF001
        self._served_version = self._trainer.model_version
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(b"")
        self._calls.clear()
        self._bytes_read = 0
        self._start_worker()

    def on_step_end(self) -> None:
        """Reports the step if its weights were sent.

        TRL's own callbacks, which send them, have run already.
        """
        if self._served_version != self._trainer.model_version:
            self._served_version = self._trainer.model_version
            self._note_used()
            self._report_step()

    def on_save(self) -> None:
        self._note_used()
        super().on_save()

    def _note_used(self) -> None:
        """Notes the calls of the groups that TRL has trained, even in part, or dropped.

        A resume skips them.
        """
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            group, call_ids = json.loads(line)
            self._calls[group] += call_ids
            self._bytes_read += len(line) + 1
        trainer = self._trainer
        groups = self._calls.keys() & (trainer._trained_groups | trainer._dropped_groups)  # noqa: SLF001
        self._reporter.used(call_id for group in groups for call_id in self._calls.pop(group))


def _reporting_loop(loop_class: Any, path: Path, is_catching_up: bool, **arguments: Any) -> Any:
    """Builds TRL's rollout loop, or the user's subclass of it, with hooks. It runs in the rollout process.

    The hooks append each scored group's call ids to the file at `path`.
    """

    class ReportingLoop(loop_class):  # type: ignore[misc]
        _last_start = 0.0

        def _fits_token_allowance(self) -> bool:
            """Lets further groups start while the first one waits in a catch-up.

            TRL runs its first group alone, to measure its length. The gateway holds that group back if it has
            tokens of a lost step, and the trainer can reach that step only by training on other groups.
            """
            is_stuck = (
                not self._tokens_per_rollout and time.monotonic() > self._last_start + _FIRST_GROUP_WAIT
            )
            if fits := bool(super()._fits_token_allowance() or (is_catching_up and is_stuck)):
                self._last_start = time.monotonic()
            return fits

        async def generate_one(self, *args: Any, group_id: int = 0, **kwargs: Any) -> Any:
            _current_group.set(group_id)
            return await super().generate_one(*args, group_id=group_id, **kwargs)

        async def _post(self, *args: Any, **kwargs: Any) -> Any:
            reply = await super()._post(*args, **kwargs)
            if (group := _current_group.get(None)) is not None:
                for call in reply.get(REPLY_FIELD, ()):
                    drawn_at = self.model_version - call["age"] if call["reused_tokens"] else None
                    calls[group].append((call["call_id"], drawn_at))
            return reply

        async def _score_group(self, group: Any) -> Any:
            """Gives the group its oldest token's version, so TRL's staleness limit holds for stored tokens.

            TRL uses the version at which it asked for the group, but stored tokens may be older or newer than
            that.
            """
            group_calls = calls.pop(group.group_id, [])
            asked_at = group.model_version
            versions = [asked_at if drawn_at is None else drawn_at for _, drawn_at in group_calls]
            group.model_version = min(versions, default=asked_at)
            with path.open("a") as file:
                file.write(json.dumps([group.group_id, [call_id for call_id, _ in group_calls]]) + "\n")
            return await super()._score_group(group)

    # For each group, its call ids, each with the version of its oldest stored token if it reused any.
    calls: defaultdict[int, list[tuple[str, int | None]]] = defaultdict(list)
    # This process ignores the pre-emption signals, since the trainer needs rollouts to finish its last step.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    return ReportingLoop(**arguments)


class _SyncReports(_TrainerReports):
    """The reports of a `GRPOTrainer`, which sends its weights to the server only when it next generates.

    So a step or a restore is reported just before that generation.
    """

    def __init__(self, trainer: Any) -> None:
        generation = trainer.vllm_generation
        client = generation.vllm_client
        super().__init__(trainer, client.base_url)
        self._served_step: int | None = None
        self._generate = generation.generate
        generation.generate = self._report_and_generate
        self._post = client._post  # noqa: SLF001
        client._post = self._post_and_note  # noqa: SLF001

    def on_train_begin(self) -> None:
        self._served_step = _NOT_RESTORED

    def _report_and_generate(self, *args: Any, **kwargs: Any) -> Any:
        step = self._trainer.state.global_step
        # The step is None in an evaluation that runs before any training.
        if self._served_step is not None:
            if self._served_step == _NOT_RESTORED:
                self._report_restore(max_staleness=0)
            elif self._served_step != step:
                self._report_step()
            self._served_step = step
        return self._generate(*args, **kwargs)

    def _post_and_note(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self._trainer.model.training
        # A scope keeps the evaluation that `eval_on_start` runs on a resume from matching the stored calls of
        # a later step's evaluation, and then waiting for that step.
        if not is_training:
            kwargs["headers"] = {SCOPE_HEADER: f"the evaluation of step {self._trainer.state.global_step}"}
        reply = self._post(*args, **kwargs)
        self._reporter.used(call_ids_in(reply), is_trained=is_training)
        return reply


def _first_weights_name(model: Any) -> str:
    """Names the weights that a run starts from, by the first values of each tensor in this process.

    A new LoRA adapter's random half is left out: its other half is zero, so it changes no token.
    """
    tensors = (tensor for name, tensor in model.named_parameters() if "lora_A" not in name)
    shards = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    samples = (shard.detach().reshape(-1)[:_SAMPLED_VALUES] for shard in shards)
    return tensors_digest(samples, str(model.name_or_path).encode())
