"""Gives a restarted slime job the same groups of prompts that it trained before the kill.

A *group* is the samples of one prompt. Stored rollouts can be reused only if the batches are the same, and
two things would change them:

1. slime's asynchronous loop saves its data source after the next rollout has taken its prompts, so a restart
   would skip those. They are stored with the checkpoint, and given out first.
2. A rollout that asks for more groups than it needs trains the first to be scored, which is a race. The
   winners are recorded in a file, and a restart is given only those.

Invariant: the data source is asked for as many groups as before the kill, so it ends in the same state. This
file does not import slime.
"""

import json
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rl_checkpoint.errors import StorageError
from rl_checkpoint.runtime.output import whole_file
from rl_checkpoint.trainers.slime_identity import flattened

log = logging.getLogger("rl_checkpoint")

Groups = list[list[Any]]
_KEPT_CHOICES = 256


class _GroupChoice(NamedTuple):
    """Which groups a rollout trained."""

    counts: list[int]
    """How many groups it asked for in each call of `get_samples`."""
    positions: list[int]
    """The positions, among all those groups, of the ones that it trained."""


class PromptReplay:
    """Stands between slime's rollouts and its data source. Call `begin` and `end` around each rollout.

    `choices_file` records which groups each rollout has trained. With None, a restart races again.
    """

    def __init__(self, choices_file: Path | None) -> None:
        self._file = choices_file
        self._choices: dict[str, _GroupChoice] = {}
        self._untrained: Groups = []
        """The groups from the restored checkpoint that the data source's own cursor has already passed."""
        self.begin("", may_run_ahead=False)

    def load(self, untrained: list[bytes]) -> None:
        """Takes the groups that `untrained` returned for the restored checkpoint."""
        self._untrained = [pickle.loads(group) for group in untrained]

    def catch_up(self) -> None:
        """Reads the recorded choices, so that each lost rollout gets only the groups that it trained."""
        if self._file:
            with suppress(OSError, ValueError, TypeError):
                stored = dict(json.loads(self._file.read_bytes()))
                self._choices = {name: _GroupChoice(*choice) for name, choice in stored.items()}

    def begin(self, name: str, *, may_run_ahead: bool) -> None:
        """Starts a rollout.

        `name` is the key of its choice, and must differ for a rollout that follows other batches. With
        `may_run_ahead`, its groups are copied, in case a save comes before they are trained.
        """
        self._name = name
        self._lost_choice = self._choices.get(name)
        self._counts: list[int] = []
        self._indices: list[int | None] = []
        """The index of the first sample of each group that this rollout has taken."""
        self._pickled_groups: list[bytes] | None = [] if may_run_ahead else None
        self._has_returned_groups = False

    def get(self, count: int, draw: Callable[[int], Groups]) -> Groups:
        """Returns the groups for one call of `get_samples`. `draw` is the data source's own method."""
        choice = self._lost_choice
        self._lost_choice = None
        if choice is None:
            return self._take(count, draw)
        groups = [group for asked in choice.counts for group in self._take(asked, draw)]
        return [groups[position] for position in choice.positions if position < len(groups)]

    def _take(self, count: int, draw: Callable[[int], Groups]) -> Groups:
        groups = self._untrained[:count]
        self._untrained = self._untrained[count:]
        if len(groups) < count:
            groups += draw(count - len(groups))
        self._counts.append(count)
        self._indices += map(_first_index, groups)
        if self._pickled_groups is not None:
            try:
                self._pickled_groups += [pickle.dumps(group) for group in groups]
            except (pickle.PickleError, TypeError, AttributeError) as error:
                log.warning("a restart will skip this rollout's prompts, which cannot be pickled: %s", error)
                self._pickled_groups = None
        return groups

    def returned(self) -> None:
        """Notes that the rollout has given groups back to the data source.

        The data source may save those itself, so they are not stored here, or a restart would have them
        twice.
        """
        self._has_returned_groups = True

    def end(self, batch: Groups) -> None:
        """Ends a rollout. If it trains fewer groups than it took, this records which ones `batch` has."""
        if self._file is None or self._has_returned_groups or len(batch) >= len(self._indices):
            return
        position_of = {index: position for position, index in enumerate(self._indices)}
        trained = set(map(_first_index, batch))
        if len(position_of) < len(self._indices) or len(trained & position_of.keys()) < len(batch):
            return  # The samples' indices do not say which groups they are.
        self._choices.pop(self._name, None)
        self._choices[self._name] = _GroupChoice(
            list(self._counts), sorted(map(position_of.__getitem__, trained))
        )
        self._choices = dict(list(self._choices.items())[-_KEPT_CHOICES:])
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(self._file) as file:
                file.write(json.dumps(self._choices).encode())
        except (OSError, StorageError) as error:
            log.warning("a resume may not catch up with this step: %s", error)

    def untrained(self, *, is_ahead: bool) -> list[bytes]:
        """Returns the pickled groups to store with a checkpoint, for `load`.

        `is_ahead` says that the last rollout has taken its prompts, and the checkpoint has not been trained
        on them.
        """
        taken = self._pickled_groups if is_ahead and not self._has_returned_groups else None
        return [*(taken or ()), *map(pickle.dumps, self._untrained)]


def _first_index(group: object) -> int | None:
    return getattr(next(flattened(group), None), "index", None)
