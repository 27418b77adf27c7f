"""The adapter for slime: a data source that tells the gateway of slime's rollouts, saves and restores.

slime uses the gateway as its router. The gateway stores the rollouts, and replays them after a restart.

slime has no callbacks, but it calls its data source at each save and load. It also builds the data source
before it loads its rollout functions, from the same settings object. So the data source can name `rollout`,
below, in their place, which wraps the user's own functions.

`_SlimeJob` ties together the other parts: `slime_steps.py` decides what to report, `slime_requests.py` marks
the HTTP requests, `slime_prompts.py` repeats the choice of prompts, and `slime_identity.py` hashes the job.
"""

import pickle
import uuid
from argparse import Namespace
from pathlib import Path
from typing import Any, TypeVar

from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.utils import http_utils
from slime.utils.misc import load_function

from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime.output import whole_file
from rl_checkpoint.trainers.reporter import Reporter
from rl_checkpoint.trainers.slime_identity import batch_digest, identity_of, weights_name
from rl_checkpoint.trainers.slime_prompts import Groups, PromptReplay
from rl_checkpoint.trainers.slime_requests import SlimeRequestHooks
from rl_checkpoint.trainers.slime_steps import SlimeCheckpoint, SlimeStepReporter

__all__ = ["DataSource", "checkpointed"]

Source = TypeVar("Source", bound=type)
_STOCK_ROLLOUT = "slime.rollout.sglang_rollout.generate_rollout"
_FOLDER = "rollout"
"""Where slime's own data source keeps its state, within the folder of the checkpoints."""


def checkpointed(source: Source) -> Source:
    """Makes a slime data source report to the gateway. It can be used as a class decorator.

    Name the result in `--data-source-path`, and give the gateway's address in `--sglang-router-ip` and
    `--sglang-router-port`. Without those flags, building the data source raises `ValueError`, and if no
    gateway answers there, `GatewayError`.

    Args:
        source: The class of your data source.

    Returns:
        A subclass with the same name, or `source` itself if it reports already.

    Raises:
        TypeError: `source` is not a class.
    """
    if not isinstance(source, type):
        raise InvalidTypeError(f"checkpointed takes the class of a data source, not {type(source).__name__}")
    if hasattr(source, "_rl_checkpoint"):
        return source

    class Checkpointed(source):  # type: ignore[misc, valid-type]
        _rl_checkpoint: "_SlimeJob | None" = None
        """The adapter's state. It is None in a job that only trains, and has no servers."""

        def __init__(self, args: Namespace) -> None:
            super().__init__(args)
            if not args.debug_train_only:
                self._rl_checkpoint = _SlimeJob(args)

        def get_samples(self, num_samples: int) -> Any:
            draw = super().get_samples
            return job.prompts.get(num_samples, draw) if (job := self._rl_checkpoint) else draw(num_samples)

        def add_samples(self, samples: Groups) -> Any:
            if self._rl_checkpoint and samples:
                self._rl_checkpoint.prompts.returned()
            return super().add_samples(samples)

        def save(self, rollout_id: int) -> None:
            super().save(rollout_id)
            if self._rl_checkpoint:
                self._rl_checkpoint.save(rollout_id)

        def load(self, rollout_id: int | None = None) -> None:
            super().load(rollout_id)
            if self._rl_checkpoint and rollout_id is not None:
                self._rl_checkpoint.load(rollout_id)

    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Checkpointed, name, getattr(source, name))
    return Checkpointed  # type: ignore[return-value]


DataSource = checkpointed(RolloutDataSourceWithBuffer)
"""slime's default data source, made to report to the gateway. Name it in `--data-source-path`."""


def rollout(args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    """The function that slime calls in place of the user's rollout function and evaluation function."""
    return data_source._rl_checkpoint.run(rollout_id, data_source, evaluation)  # noqa: SLF001


class _SlimeJob:
    """The adapter's state. slime's rollout manager runs one rollout, evaluation or save on it at a time."""

    def __init__(self, args: Namespace) -> None:
        if not (args.sglang_router_ip and args.sglang_router_port):
            raise InvalidValueError(
                "give the gateway's address in --sglang-router-ip and --sglang-router-port"
            )
        self._args = args
        reporter = Reporter(f"http://{args.sglang_router_ip}:{args.sglang_router_port}")
        self._client = reporter.client
        # Without a gateway this raises, so the job ends before it has loaded its model.
        self._client.status()
        self._steps = SlimeStepReporter(reporter)
        self._requests = SlimeRequestHooks(self._client, http_utils, self._steps.give_up)
        self._function_paths = args.rollout_function_path, args.eval_function_path
        self._rollout, self._evaluate = map(load_function, self._function_paths)
        args.rollout_function_path = args.eval_function_path = f"{__name__}.{rollout.__name__}"
        self._loaded: SlimeCheckpoint | None = None
        self._has_begun = False
        self._last_rollout = -1
        # A catch-up gives a rollout only the groups that it trained before. That is safe only with slime's
        # own rollout function: other code may count on getting as many groups as it asks for, or on seeing
        # the dropped ones.
        is_stock = self._function_paths[0] == _STOCK_ROLLOUT and not args.rollout_all_samples_process_path
        records_choices = is_stock and args.save and not args.partial_rollout
        self.prompts = PromptReplay(
            Path(args.save, _FOLDER, "rl_checkpoint_choices.json") if records_choices else None
        )

    def load(self, rollout_id: int) -> None:
        """Reads the name and the untrained prompts that were stored with slime's checkpoint.

        slime sends these weights to the servers only later, so the restore is reported at the first rollout.
        """
        args = self._args
        loads_this_checkpoint = args.load and getattr(args, "ckpt_step", None) in (None, rollout_id)
        if loads_this_checkpoint and (path := _state_file(args.load, rollout_id)).exists():
            state = pickle.loads(path.read_bytes())
            self._loaded = SlimeCheckpoint(rollout_id + 1, state["name"], state["batches"])
            self.prompts.load(state["untrained"])
        else:
            self._loaded = self._checkpoint_named_by_files(rollout_id + 1)

    def _checkpoint_named_by_files(self, step: int) -> SlimeCheckpoint:
        """Names the first weights, or a checkpoint that was saved without this adapter, by their files."""
        folder = Path(self._args.load or self._args.hf_checkpoint)
        chosen = getattr(self._args, "ckpt_step", None)
        step_folder = folder / f"iter_{step - 1 if chosen is None else chosen:07d}"
        return SlimeCheckpoint(step, weights_name(step_folder if step_folder.is_dir() else folder))

    def _begin(self, rollout_id: int, label: str | None) -> None:
        """Reports the restore, just before the first rollout or evaluation."""
        args = self._args
        # slime has loaded `rollout` by now. The user's own paths go back, since they are part of the
        # identity.
        args.rollout_function_path, args.eval_function_path = self._function_paths
        checkpoint = self._loaded or self._checkpoint_named_by_files(rollout_id)
        if not args.rollout_global_dataset:
            self._steps.give_up("with --disable-rollout-global-dataset, slime tells no hook of its saves")
        if args.debug_rollout_only or args.update_weight_mode == "delta":
            self._steps.give_up("slime does not send the restored weights to its servers in this mode")
            checkpoint = checkpoint._replace(name=uuid.uuid4().hex)
            self._client.confirm()
        if self._steps.restore(checkpoint, label, identity_of(args, load_function)):
            self.prompts.catch_up()
        self._has_begun = True

    def run(self, rollout_id: int, data_source: Any, evaluation: bool) -> Any:
        """Runs the user's rollout or evaluation function, with the reports before and after it."""
        label = self._requests.label()
        if not self._has_begun:
            self._begin(rollout_id, label)
        name = self._steps.begin(rollout_id, label, evaluation=evaluation)
        if not evaluation:
            self._last_rollout = rollout_id
            self.prompts.begin(self._steps.batches_of(rollout_id), may_run_ahead=bool(self._steps.runs_ahead))
        function = self._evaluate if evaluation else self._rollout
        with self._requests.named(name) as call_ids:
            output = function(self._args, rollout_id, data_source, evaluation=evaluation)
        if evaluation:
            self._steps.end(rollout_id, call_ids, None)
        else:
            batch = getattr(output, "samples", output)
            self.prompts.end(batch)
            self._steps.end(rollout_id, call_ids, batch_digest(batch))
        return output

    def save(self, rollout_id: int) -> None:
        """Stores a new name and the untrained prompts beside slime's checkpoint, and reports the save."""
        if not self._has_begun:
            return
        args = self._args
        checkpoint = self._steps.checkpoint(rollout_id)
        untrained = self.prompts.untrained(is_ahead=self._last_rollout > rollout_id)
        path = _state_file(args.save, rollout_id)
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {"name": checkpoint.name, "batches": checkpoint.batches, "untrained": untrained}
        with whole_file(path) as file:
            pickle.dump(state, file)
        # slime waits for these two kinds of save even with --async-save.
        is_forced = args.release_train or rollout_id + 1 == args.num_rollout
        self._steps.saved(checkpoint, is_finished=is_forced or not args.async_save)


def _state_file(folder: str, rollout_id: int) -> Path:
    return Path(folder, _FOLDER, f"rl_checkpoint_{rollout_id}.pkl")
