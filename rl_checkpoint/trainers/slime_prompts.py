"""Gives a restarted slime job the groups of prompts that it trained before. It does not import slime.

Two things would otherwise change its batches. The asynchronous loop saves its data source after the next
rollout has taken its prompts, so a restart skips those. And a rollout that asks for more groups than it
needs trains the first to be scored, which is a race.

Invariant: the data source is asked for as many groups as in the lost run, so it ends in the same state.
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


class _Choice(NamedTuple):
    """How many groups a rollout asked for each time, and the places among them of those that it trained."""

    counts: list[int]
    places: list[int]


class Prompts:
    """`choices_file` keeps which groups each rollout has trained. With None, that is left to the race."""

    def __init__(self, choices_file: Path | None) -> None:
        self._file = choices_file
        self._choices: dict[str, _Choice] = {}
        self._untrained: Groups = []
        """Groups from the restored checkpoint, which the data source's own state is already past."""
        self.begin("", may_run_ahead=False)

    def load(self, untrained: list[bytes]) -> None:
        self._untrained = [pickle.loads(group) for group in untrained]

    def catch_up(self) -> None:
        """The gateway has lost steps to give back, so each rollout gets only the groups that it trained."""
        if self._file:
            with suppress(OSError, ValueError, TypeError):
                stored = dict(json.loads(self._file.read_bytes()))
                self._choices = {name: _Choice(*choice) for name, choice in stored.items()}

    def begin(self, name: str, *, may_run_ahead: bool) -> None:
        """`name` tells the rollout from any that follows other batches."""
        self._name, self._lost_choice = name, self._choices.get(name)
        self._counts: list[int] = []
        self._indices: list[int | None] = []
        """That of the first sample of each group that was taken."""
        self._taken: list[bytes] | None = [] if may_run_ahead else None
        self._has_returns = False

    def get(self, count: int, draw: Callable[[int], Groups]) -> Groups:
        """`draw` is the data source's own `get_samples`."""
        choice, self._lost_choice = self._lost_choice, None
        if choice is None:
            return self._take(count, draw)
        groups = [group for asked in choice.counts for group in self._take(asked, draw)]
        return [groups[place] for place in choice.places if place < len(groups)]

    def _take(self, count: int, draw: Callable[[int], Groups]) -> Groups:
        groups, self._untrained = self._untrained[:count], self._untrained[count:]
        if len(groups) < count:
            groups += draw(count - len(groups))
        self._counts.append(count)
        self._indices += map(_first_index, groups)
        if self._taken is not None:
            try:
                self._taken += [pickle.dumps(group) for group in groups]
            except (pickle.PickleError, TypeError, AttributeError) as error:
                log.warning("a restart will skip this rollout's prompts, which cannot be pickled: %s", error)
                self._taken = None
        return groups

    def returned(self) -> None:
        """The data source has got groups back. It may save them, and a restart must not have them twice."""
        self._has_returns = True

    def end(self, batch: Groups) -> None:
        if self._file is None or self._has_returns or len(batch) >= len(self._indices):
            return
        place_of = {index: place for place, index in enumerate(self._indices)}
        trained = set(map(_first_index, batch))
        if len(place_of) < len(self._indices) or len(trained & place_of.keys()) < len(batch):
            return  # The samples' indices do not say which groups they are.
        self._choices.pop(self._name, None)
        self._choices[self._name] = _Choice(list(self._counts), sorted(map(place_of.__getitem__, trained)))
        self._choices = dict(list(self._choices.items())[-_KEPT_CHOICES:])
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(self._file) as file:
                file.write(json.dumps(self._choices).encode())
        except (OSError, StorageError) as error:
            log.warning("a resume may not catch up with this step: %s", error)

    def untrained(self, *, is_ahead: bool) -> list[bytes]:
        """What a checkpoint needs for `load`. `is_ahead` says that it has not trained the last rollout."""
        taken = self._taken if is_ahead and not self._has_returns else None
        return [*(taken or ()), *map(pickle.dumps, self._untrained)]


def _first_index(group: object) -> int | None:
    return getattr(next(flattened(group), None), "index", None)
