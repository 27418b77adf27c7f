"""A pool's position in its dataset: which groups it has drawn, and how far each of their episodes is.

Groups are numbered in the order they are drawn, across epochs. An episode's call id is
"NUMBER-GENERATION.ATTEMPT/SAMPLE". The attempt rises when that episode is redrawn, and the generation when
all groups start over. Either is left out while it is 0. So an episode that starts over never finds the stored
call of its earlier try.

Invariant: each group below the cursor is in `drawn`, or was taken or skipped. A save commits the position
together with the trainer's state. So over any number of restarts, each task is trained on exactly once.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint import Prefix
from rl_checkpoint.errors import EpisodeError
from rl_checkpoint.rollouts.episode import Play
from rl_checkpoint.rollouts.worker_set import PoolWorker


class TaskSource(NamedTuple):
    """A dataset, with the order and the settings in which its tasks are played."""

    dataset: Sequence[Any]
    sampling: Mapping[str, Any]
    end: float = math.inf
    """How many groups there are in all epochs."""
    shuffle: int | None = None
    """The seed of each epoch's order, or None for the dataset's own order."""
    play: Play | None = None
    """The function to play, if it is not the pool's own."""

    def of_group(self, number: int) -> Any:
        """Returns the task of the group with this number."""
        epoch, index = divmod(number, len(self.dataset))
        if self.shuffle is not None:
            index = int(_permutation(self.shuffle, epoch, len(self.dataset))[index])
        return self.dataset[index]


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, length: int) -> Any:
    """Uses `RandomState`, because NumPy keeps its stream the same in all releases, unlike `Generator`'s."""
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(length)


@dataclass(eq=False)
class DrawnEpisode:
    """The state of one episode of a drawn group."""

    attempt: int = 0
    """How often the episode has been redrawn."""
    is_held: bool = False
    """Whether the group's worker has been given the episode's call."""
    is_playing: bool = False
    finished: Prefix | None = field(default=None, repr=False)
    """The episode's call, once it has ended."""
    earlier: Prefix | None = field(default=None, repr=False)
    """The call of an episode that ended on a worker which has since died, for the next worker to resume."""
    failure: EpisodeError | None = None
    """An error that `take` has yet to raise."""
    retries: int = 0

    @property
    def is_idle(self) -> bool:
        """Whether the episode is waiting to be given to a worker."""
        return not (self.is_playing or self.finished or self.failure)


@dataclass(eq=False)
class DrawnGroup:
    """A group that has been drawn and not yet taken."""

    number: int
    name: str
    """The part of its call ids that all its episodes share."""
    samples: list[DrawnEpisode]
    worker: PoolWorker | None = None
    """The worker that holds all its calls, once it has one."""
    deaths: int = 0
    """How many workers have died or stalled while they played it."""

    @property
    def attempts(self) -> list[int]:
        return [sample.attempt for sample in self.samples]

    @property
    def call_ids(self) -> list[str]:
        return list(map(self.call_id, range(len(self.samples))))

    @property
    def held_call_ids(self) -> list[str]:
        """The calls that a save must commit. The run keeps any others as `Checkpoint.later`."""
        return [
            self.call_id(index)
            for index, sample in enumerate(self.samples)
            if sample.is_held or sample.earlier
        ]

    @property
    def prefixes(self) -> list[Prefix]:
        return [sample.finished for sample in self.samples if sample.finished]

    @property
    def is_finished(self) -> bool:
        return all(sample.finished for sample in self.samples)

    def call_id(self, sample: int) -> str:
        """Returns the call id of the present attempt at this sample."""
        attempt = self.samples[sample].attempt
        return f"{self.name}.{attempt}/{sample}" if attempt else f"{self.name}/{sample}"


def group_name(call_id: str) -> str:
    """Returns the `name` of the group that a call belongs to."""
    return call_id.partition("/")[0].partition(".")[0]


def call_ids_of(groups: Iterable[DrawnGroup]) -> list[str]:
    """Returns the call ids of all episodes of these groups."""
    return [call_id for group in groups for call_id in group.call_ids]


class DatasetPosition:
    """The position in the training tasks, or in the tasks of an evaluation.

    `samples` is the size of a group. `release(worker, call_ids)` is called for calls that are no longer
    wanted. All call ids begin with `label`, which is empty for training.
    """

    def __init__(
        self,
        tasks: TaskSource,
        samples: int,
        release: Callable[[PoolWorker, list[str]], None],
        label: str = "",
    ) -> None:
        self.tasks = tasks
        self.samples = samples
        self._release = release
        self.label = label
        self.cursor = 0
        """The number of the next group to draw."""
        self.drawn: dict[int, DrawnGroup] = {}
        self.generation = 0
        """Part of every call id. It rises when all groups start over, even those drawn since the last save.
        """
        self.changed: dict[int, list[int] | None] = {}
        """The changes since the last take or save: a redrawn group's attempts, or None for a skipped group.
        """

    def next_groups(self, count: int) -> list[DrawnGroup]:
        """Returns the first `count` groups that are not yet taken, drawing more if the dataset has any."""
        self._draw_up_to(int(min(self.cursor + count - len(self.drawn), self.tasks.end)))
        return [group for group in islice(self.drawn.values(), count) if group.number < self.tasks.end]

    def find(self, call_id: str) -> tuple[DrawnGroup, int] | None:
        """Returns the group and the sample index of a call, or None if the call is no longer wanted."""
        group = self.drawn.get(self._number_of(call_id))
        return (group, int(call_id.partition("/")[2])) if group and call_id in group.call_ids else None

    def may_want(self, call_id: str) -> bool:
        """Whether a call belongs to a group that is drawn, or that will be."""
        number = self._number_of(call_id)
        is_ahead = number >= self.cursor and self.new_group(number).name == group_name(call_id)
        return is_ahead or self.find(call_id) is not None

    def _number_of(self, call_id: str) -> int:
        number = group_name(call_id).removeprefix(self.label).partition("-")[0]
        return int(number) if number.isdecimal() else -1

    def new_group(
        self, number: int, attempts: Sequence[int] = (), generation: int | None = None
    ) -> DrawnGroup:
        """Makes a group without adding it to `drawn`. By default it is a first attempt in this generation."""
        generation = self.generation if generation is None else generation
        name = f"{self.label}{number}-{generation}" if generation else f"{self.label}{number}"
        return DrawnGroup(number, name, list(map(DrawnEpisode, attempts or [0] * self.samples)))

    def redraw(self, group: DrawnGroup, samples: Iterable[int]) -> None:
        """Drops what these episodes have done, and gives them new call ids."""
        chosen = set(samples)
        attempts = [
            attempt + 1 if index in chosen else attempt for index, attempt in enumerate(group.attempts)
        ]
        self._change(group, attempts)

    def skip(self, group: DrawnGroup) -> None:
        """Drops a group for good."""
        self._change(group, None)

    def start_over(self, generation: int) -> None:
        """Drops what all drawn groups have done. They and later groups get ids of the new `generation`."""
        numbers = list(self.drawn)
        self.remove(list(self.drawn.values()))
        self.generation = generation
        self.drawn = {number: self.new_group(number) for number in numbers}
        self.changed = {number: None for number, attempts in self.changed.items() if attempts is None}

    def remove(self, groups: Sequence[DrawnGroup]) -> None:
        """Forgets groups that are taken or dropped, and has their workers release their calls."""
        for worker in {group.worker for group in groups if group.worker}:
            self._release(worker, call_ids_of(group for group in groups if group.worker is worker))
        for group in groups:
            del self.drawn[group.number]

    def note(self, taken: Iterable[DrawnGroup]) -> dict[str, Any]:
        """Returns what the step log must keep to give the batch `taken` again after a restart."""
        return {
            "cursor": self.cursor,
            "generation": self.generation,
            "changed": list(self.changed.items()),
            "taken": [(group.number, group.attempts) for group in taken],
        }

    def follow(self, note: Mapping[str, Any]) -> None:
        """Moves to where the pool stood just before it gave the batch that `note` describes."""
        if note["generation"] != self.generation:
            self.start_over(note["generation"])
        self._draw_up_to(note["cursor"])
        for number, attempts in note["changed"]:
            if number in self.drawn:
                self._change(self.drawn[number], attempts)

    def to_stored(self) -> dict[str, Any]:
        """Returns the position as plain data, for a checkpoint."""
        drawn = {number: group.attempts for number, group in self.drawn.items()}
        return {"samples": self.samples, "cursor": self.cursor, "generation": self.generation, "drawn": drawn}

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Takes up the position that `to_stored` has returned."""
        self.cursor = stored["cursor"]
        self.generation = stored.get("generation", 0)
        for number, attempts in stored["drawn"].items():
            # Format 1 of the pool's state has one attempt for a whole group.
            by_sample = [attempts] * self.samples if isinstance(attempts, int) else attempts
            self.drawn[number] = self.new_group(number, by_sample)

    def _draw_up_to(self, cursor: int) -> None:
        self.drawn |= {number: self.new_group(number) for number in range(self.cursor, cursor)}
        self.cursor = max(self.cursor, cursor)

    def _change(self, group: DrawnGroup, attempts: list[int] | None) -> None:
        """Redraws each episode whose attempt differs from that in `attempts`. None skips the group."""
        self.changed[group.number] = attempts
        if attempts is None:
            return self.remove([group])
        redrawn = [index for index, attempt in enumerate(attempts) if attempt != group.samples[index].attempt]
        if group.worker:
            self._release(group.worker, list(map(group.call_id, redrawn)))
        for index in redrawn:
            group.samples[index] = DrawnEpisode(attempts[index], retries=group.samples[index].retries)
