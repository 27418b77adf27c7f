"""A data source that ties slime's checkpoints to the gateway which it has as its router.

slime builds its data source before it loads its rollout functions, from the same settings. So the data
source can put `rollout` in their place, which then calls the user's own.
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
from rl_checkpoint.trainers.slime_prompts import Groups, Prompts
from rl_checkpoint.trainers.slime_requests import Requests
from rl_checkpoint.trainers.slime_steps import Checkpoint, Steps

__all__ = ["DataSource", "checkpointed"]

Source = TypeVar("Source", bound=type)
_STOCK_ROLLOUT = "slime.rollout.sglang_rollout.generate_rollout"
_FOLDER = "rollout"
"""Where slime's own data source keeps its state, within the folder of the checkpoints."""


def checkpointed(source: Source) -> Source:
    """Returns a subclass of a data source that reports to the gateway. It works as a decorator too."""
    if not isinstance(source, type):
        raise InvalidTypeError(f"checkpointed takes the class of a data source, not {type(source).__name__}")
    if hasattr(source, "_rl_checkpoint"):
        return source

    class Checkpointed(source):  # type: ignore[misc, valid-type]
        _rl_checkpoint: "_Job | None" = None
        """It is None in a job that has no servers."""

        def __init__(self, args: Namespace) -> None:
            super().__init__(args)
            if not args.debug_train_only:
                self._rl_checkpoint = _Job(args)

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
"""slime's default data source, for `--data-source-path`."""


def rollout(args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    """Stands in for both the user's rollout function and their evaluation function."""
    return data_source._rl_checkpoint.run(rollout_id, data_source, evaluation)  # noqa: SLF001


class _Job:
    """What happens in slime's rollout manager, which runs one rollout, evaluation or save at a time."""

    def __init__(self, args: Namespace) -> None:
        if not (args.sglang_router_ip and args.sglang_router_port):
            raise InvalidValueError(
                "give the gateway's address in --sglang-router-ip and --sglang-router-port"
            )
        self._args = args
        reporter = Reporter(f"http://{args.sglang_router_ip}:{args.sglang_router_port}")
        self._client = reporter.client
        self._client.status()  # Without a gateway, the job ends before it has loaded its model.
        self._steps = Steps(reporter)
        self._requests = Requests(self._client, http_utils, self._steps.give_up)
        self._paths = args.rollout_function_path, args.eval_function_path
        self._rollout, self._evaluate = map(load_function, self._paths)
        args.rollout_function_path = args.eval_function_path = f"{__name__}.{rollout.__name__}"
        self._loaded: Checkpoint | None = None
        self._has_begun = False
        self._last_rollout = -1
        # Other code may count on getting as many groups as it asks for, or on seeing the dropped ones.
        is_stock = self._paths[0] == _STOCK_ROLLOUT and not args.rollout_all_samples_process_path
        has_choices = is_stock and args.save and not args.partial_rollout
        self.prompts = Prompts(
            Path(args.save, _FOLDER, "rl_checkpoint_choices.json") if has_choices else None
        )

    def load(self, rollout_id: int) -> None:
        """slime pushes these weights only later, so the gateway hears of them at the first rollout."""
        args = self._args
        has_its_weights = args.load and getattr(args, "ckpt_step", None) in (None, rollout_id)
        if has_its_weights and (path := _state_file(args.load, rollout_id)).exists():
            state = pickle.loads(path.read_bytes())
            self._loaded = Checkpoint(rollout_id + 1, state["name"], state["batches"])
            self.prompts.load(state["untrained"])
        else:
            self._loaded = self._unnamed(rollout_id + 1)

    def _unnamed(self, step: int) -> Checkpoint:
        """The first weights, or a checkpoint that was saved without us."""
        folder = Path(self._args.load or self._args.hf_checkpoint)
        chosen = getattr(self._args, "ckpt_step", None)
        own = folder / f"iter_{step - 1 if chosen is None else chosen:07d}"
        return Checkpoint(step, weights_name(own if own.is_dir() else folder))

    def _begin(self, rollout_id: int, label: str | None) -> None:
        args = self._args
        args.rollout_function_path, args.eval_function_path = self._paths
        checkpoint = self._loaded or self._unnamed(rollout_id)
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
            self.prompts.end(batch := getattr(output, "samples", output))
            self._steps.end(rollout_id, call_ids, batch_digest(batch))
        return output

    def save(self, rollout_id: int) -> None:
        if not self._has_begun:
            return
        args, checkpoint = self._args, self._steps.checkpoint(rollout_id)
        untrained = self.prompts.untrained(is_ahead=self._last_rollout > rollout_id)
        path = _state_file(args.save, rollout_id)
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {"name": checkpoint.name, "batches": checkpoint.batches, "untrained": untrained}
        with whole_file(path) as file:
            pickle.dump(state, file)
        is_forced = args.release_train or rollout_id + 1 == args.num_rollout
        self._steps.saved(checkpoint, is_finished=is_forced or not args.async_save)


def _state_file(folder: str, rollout_id: int) -> Path:
    return Path(folder, _FOLDER, f"rl_checkpoint_{rollout_id}.pkl")
