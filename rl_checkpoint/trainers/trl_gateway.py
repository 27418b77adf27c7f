"""Ties the checkpoints of a TRL trainer to the gateway through which it generates.

Invariant: the gateway hears of a restore after the servers hold the restored weights and before the first
request, and of each later step once they hold its weights. Each checkpoint has a name of its own, so a report
that a kill has prevented costs the stored calls, and never brings a wrong one back.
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

_NAME = "rl_checkpoint"
"""The entry of TRL's saved state that holds the checkpoint's name."""
_ADAPTER_SUFFIX = r"-v\d+"
_SAMPLED_VALUES = 1_024
_NOT_RESTORED = -1
_FIRST_GROUP_WAIT = 2.0
"""In a catch-up, another group starts after this many seconds for which none has been scored."""

_group: ContextVar[int] = ContextVar("group")


class GatewayCallback(TrainerCallback):
    """Tells the gateway what `trainer` serves, saves and restores, and saves before a pre-emption.

    `trainer` is an `AsyncGRPOTrainer`, or a `GRPOTrainer` in vLLM's server mode, whose URL is the gateway's.
    """

    def __init__(self, trainer: Any) -> None:
        is_async = hasattr(trainer, "rollout_worker")
        if not is_async and not (getattr(trainer, "use_vllm", False) and trainer.vllm_mode == "server"):
            raise InvalidValueError(
                "GatewayCallback is for an AsyncGRPOTrainer, or a GRPOTrainer with vllm_mode='server': "
                "for other rollouts, use CheckpointedRollouts"
            )
        self._trainer = trainer
        self._reports: _Reports | None = None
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
            self._reports.begun()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_NAME] = {"checkpoint": uuid.uuid4().hex}
        if self._reports:
            self._reports.stepped()
        if self._preemption.agree():
            control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._reports:
            self._reports.checkpointed()


class _Reports:
    """What the main process tells the gateway at `root`."""

    def __init__(self, trainer: Any, root: str) -> None:
        self._trainer = trainer
        self._reporter = Reporter(root)

    def begun(self) -> None:
        """Training has begun, from a checkpoint or from the start."""

    def stepped(self) -> None:
        """A step has ended."""

    def checkpointed(self) -> None:
        self._reporter.saved(*self._checkpoint())

    def _checkpoint(self) -> tuple[int, str]:
        state = self._trainer.state
        name = state.stateful_callbacks.get(_NAME, {}).get("checkpoint")
        return state.global_step, name or _first_weights_name(self._trainer.model)

    def _restored(self, max_staleness: int) -> bool:
        """Returns whether there may be steps to catch up with."""
        return self._reporter.restored(
            *self._checkpoint(),
            identity=identity_of(self._trainer),
            max_staleness=max_staleness,
            adapter_suffix=_ADAPTER_SUFFIX,
        )

    def _serving(self) -> None:
        self._reporter.serving(self._trainer.state.global_step)


class _AsyncReports(_Reports):
    """TRL's rollouts run in a process of their own, which writes each group's call ids to a file."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, trainer.args.vllm_server_base_url)
        worker = trainer.rollout_worker
        if not hasattr(worker, "_loop_cls"):
            raise InvalidValueError("GatewayCallback needs TRL's own rollout worker, or a subclass of it")
        self._path = Path(trainer.args.output_dir, "_rl_checkpoint_calls.jsonl").absolute()
        self._calls: defaultdict[int, list[str]] = defaultdict(list)
        self._read = 0
        self._served_version = 0
        self._loop_class = worker._loop_cls  # noqa: SLF001
        self._start_worker, worker.start = worker.start, self._start

    def _start(self) -> None:
        """TRL has just published the weights that it starts from."""
        is_catching_up = self._restored(self._trainer.args.max_staleness)
        loop = partial(_reporting_loop, self._loop_class, self._path, is_catching_up)
        self._trainer.rollout_worker._loop_cls = loop  # noqa: SLF001
        self._served_version = self._trainer.model_version
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(b"")
        self._calls.clear()
        self._read = 0
        self._start_worker()

    def stepped(self) -> None:
        """TRL's own callbacks come first, so it has published this step's weights if it is going to."""
        if self._served_version != self._trainer.model_version:
            self._served_version = self._trainer.model_version
            self._note_used()
            self._serving()

    def checkpointed(self) -> None:
        self._note_used()
        super().checkpointed()

    def _note_used(self) -> None:
        """A resume skips the groups that TRL has trained, even in part, or dropped."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            group, call_ids = json.loads(line)
            self._calls[group] += call_ids
            self._read += len(line) + 1
        trainer = self._trainer
        groups = self._calls.keys() & (trainer._trained_groups | trainer._dropped_groups)  # noqa: SLF001
        self._reporter.used(call_id for group in groups for call_id in self._calls.pop(group))


def _reporting_loop(loop_class: Any, path: Path, is_catching_up: bool, **arguments: Any) -> Any:
    """Builds TRL's rollout loop, or the user's subclass of it, in the rollout process."""

    class ReportingLoop(loop_class):  # type: ignore[misc]
        _last_start = 0.0

        def _fits_token_allowance(self) -> bool:
            """TRL's first group runs alone. If it waits for a lost step, others must lead there."""
            is_stuck = (
                not self._tokens_per_rollout and time.monotonic() > self._last_start + _FIRST_GROUP_WAIT
            )
            if fits := bool(super()._fits_token_allowance() or (is_catching_up and is_stuck)):
                self._last_start = time.monotonic()
            return fits

        async def generate_one(self, *args: Any, group_id: int = 0, **kwargs: Any) -> Any:
            _group.set(group_id)
            return await super().generate_one(*args, group_id=group_id, **kwargs)

        async def _post(self, *args: Any, **kwargs: Any) -> Any:
            reply = await super()._post(*args, **kwargs)
            if (group := _group.get(None)) is not None:
                calls[group] += [
                    (call["call_id"], self.model_version - call["age"] if call["reused_tokens"] else None)
                    for call in reply.get(REPLY_FIELD, ())
                ]
            return reply

        async def _score_group(self, group: Any) -> Any:
            """TRL dates a group by when it asked for it, but stored tokens may be older or newer."""
            own, asked = calls.pop(group.group_id, []), group.model_version
            group.model_version = min((asked if drawn is None else drawn for _, drawn in own), default=asked)
            with path.open("a") as file:
                file.write(json.dumps([group.group_id, [call_id for call_id, _ in own]]) + "\n")
            return await super()._score_group(group)

    calls: defaultdict[int, list[tuple[str, int | None]]] = defaultdict(list)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # The trainer needs rollouts for its last step.
        signal.signal(number, signal.SIG_IGN)
    return ReportingLoop(**arguments)


class _SyncReports(_Reports):
    """`GRPOTrainer` publishes its weights only when it next generates, so their reports wait until then."""

    def __init__(self, trainer: Any) -> None:
        generation = trainer.vllm_generation
        client = generation.vllm_client
        super().__init__(trainer, client.base_url)
        self._served_step: int | None = None
        self._generate, generation.generate = generation.generate, self._report_and_generate
        self._post, client._post = client._post, self._post_and_note  # noqa: SLF001

    def begun(self) -> None:
        self._served_step = _NOT_RESTORED

    def _report_and_generate(self, *args: Any, **kwargs: Any) -> Any:
        step = self._trainer.state.global_step
        if self._served_step is not None:  # It is None in an evaluation before any training.
            if self._served_step == _NOT_RESTORED:
                self._restored(max_staleness=0)
            elif self._served_step != step:
                self._serving()
            self._served_step = step
        return self._generate(*args, **kwargs)

    def _post_and_note(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self._trainer.model.training
        if not is_training:  # On a resume, `eval_on_start` must not wait for the calls of a later step.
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
