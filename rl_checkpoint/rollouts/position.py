"""Where a pool stands in its tasks: which groups it has drawn, and how far each of their episodes is.

Invariant: each group below the cursor is in `drawn`, or was taken or skipped. A save commits the position
and the trainer's state as one. So over any number of restarts, each task is trained exactly once.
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
from rl_checkpoint.rollouts.worker_set import Member


class Tasks(NamedTuple):
    """What there is to play."""

    dataset: Sequence[Any]
    sampling: Mapping[str, Any]
    end: float = math.inf
    """How many groups there are in all epochs."""
    shuffle: int | None = None
    play: Play | None = None
    """If it is not the pool's own."""

    def of_group(self, number: int) -> Any:
        epoch, index = divmod(number, len(self.dataset))
        if self.shuffle is not None:
            index = int(_permutation(self.shuffle, epoch, len(self.dataset))[index])
        return self.dataset[index]


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, length: int) -> Any:
    """NumPy keeps the stream of `RandomState` the same in all its releases, unlike that of `Generator`."""
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(length)


@dataclass(eq=False)
class Sample:
    """One episode of a drawn group."""

    attempt: int = 0
    """How often it has been drawn again."""
    is_held: bool = False
    """Whether the group's holder has been given its call."""
    is_playing: bool = False
    finished: Prefix | None = field(default=None, repr=False)
    earlier: Prefix | None = field(default=None, repr=False)
    """Its call, if no worker holds that, for the group's next holder to resume."""
    failure: EpisodeError | None = None
    """One that the trainer has yet to be told of."""
    retries: int = 0

    @property
    def is_idle(self) -> bool:
        return not (self.is_playing or self.finished or self.failure)


@dataclass(eq=False)
class Drawn:
    """A group that has been drawn and not yet taken."""

    number: int
    name: str
    samples: list[Sample]
    holder: Member | None = None
    deaths: int = 0

    @property
    def attempts(self) -> list[int]:
        return [sample.attempt for sample in self.samples]

    @property
    def call_ids(self) -> list[str]:
        return list(map(self.call_id, range(len(self.samples))))

    @property
    def held_call_ids(self) -> list[str]:
        """The calls that a save must commit. The run itself carries any others, as later calls."""
        return [
            self.call_id(at) for at, sample in enumerate(self.samples) if sample.is_held or sample.earlier
        ]

    @property
    def prefixes(self) -> list[Prefix]:
        return [sample.finished for sample in self.samples if sample.finished]

    @property
    def is_finished(self) -> bool:
        return all(sample.finished for sample in self.samples)

    def call_id(self, sample: int) -> str:
        attempt = self.samples[sample].attempt
        return f"{self.name}.{attempt}/{sample}" if attempt else f"{self.name}/{sample}"


def group_name(call_id: str) -> str:
    return call_id.partition("/")[0].partition(".")[0]


def call_ids_of(groups: Iterable[Drawn]) -> list[str]:
    return [call_id for group in groups for call_id in group.call_ids]


class Position:
    """The position in the training tasks, or in those of an evaluation, whose ids begin with `label`.

    `release(holder, call_ids)` is called for the calls that are no longer wanted.
    """

    def __init__(
        self, tasks: Tasks, samples: int, release: Callable[[Member, list[str]], None], label: str = ""
    ) -> None:
        self.tasks, self.samples, self._release, self.label = tasks, samples, release, label
        self.cursor = 0
        self.drawn: dict[int, Drawn] = {}
        self.generation = 0
        """It is in all calls' ids. It rises when all groups start over, those lost in a kill included."""
        self.changed: dict[int, list[int] | None] = {}
        """The groups that were drawn again, with their attempts, or skipped, since the last take or save."""

    def next_groups(self, count: int) -> list[Drawn]:
        """The first groups that are waiting to be taken. It draws until there are that many."""
        self._draw_up_to(int(min(self.cursor + count - len(self.drawn), self.tasks.end)))
        return [group for group in islice(self.drawn.values(), count) if group.number < self.tasks.end]

    def find(self, call_id: str) -> tuple[Drawn, int] | None:
        """The group and sample of a call, unless that is no longer wanted."""
        group = self.drawn.get(self._number_of(call_id))
        return (group, int(call_id.partition("/")[2])) if group and call_id in group.call_ids else None

    def may_want(self, call_id: str) -> bool:
        """Whether a call is of a group that is drawn, or will be."""
        number = self._number_of(call_id)
        is_ahead = number >= self.cursor and self.new_group(number).name == group_name(call_id)
        return is_ahead or self.find(call_id) is not None

    def _number_of(self, call_id: str) -> int:
        number = group_name(call_id).removeprefix(self.label).partition("-")[0]
        return int(number) if number.isdecimal() else -1

    def new_group(self, number: int, attempts: Sequence[int] = (), generation: int | None = None) -> Drawn:
        generation = self.generation if generation is None else generation
        name = f"{self.label}{number}-{generation}" if generation else f"{self.label}{number}"
        return Drawn(number, name, list(map(Sample, attempts or [0] * self.samples)))

    def redraw(self, group: Drawn, samples: Iterable[int]) -> None:
        """Drops what these episodes have done."""
        chosen = set(samples)
        self._change(group, [attempt + (at in chosen) for at, attempt in enumerate(group.attempts)])

    def skip(self, group: Drawn) -> None:
        self._change(group, None)

    def start_over(self, generation: int) -> None:
        """Drops what all groups have done. They, and all later ones, get ids that no call has had."""
        numbers = list(self.drawn)
        self.remove(list(self.drawn.values()))
        self.generation = generation
        self.drawn = {number: self.new_group(number) for number in numbers}
        self.changed = {number: None for number, attempts in self.changed.items() if attempts is None}

    def remove(self, groups: Sequence[Drawn]) -> None:
        for holder in {group.holder for group in groups if group.holder}:
            self._release(holder, call_ids_of(group for group in groups if group.holder is holder))
        for group in groups:
            del self.drawn[group.number]

    def note(self, taken: Iterable[Drawn]) -> dict[str, Any]:
        """What the log of steps needs in order to give a batch again."""
        return {
            "cursor": self.cursor,
            "generation": self.generation,
            "changed": list(self.changed.items()),
            "taken": [(group.number, group.attempts) for group in taken],
        }

    def follow(self, note: Mapping[str, Any]) -> None:
        """Goes to where the pool stood just before it gave that batch."""
        if note["generation"] != self.generation:
            self.start_over(note["generation"])
        self._draw_up_to(note["cursor"])
        for number, attempts in note["changed"]:
            if number in self.drawn:
                self._change(self.drawn[number], attempts)

    def to_stored(self) -> dict[str, Any]:
        drawn = {number: group.attempts for number, group in self.drawn.items()}
        return {"samples": self.samples, "cursor": self.cursor, "generation": self.generation, "drawn": drawn}

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.cursor, self.generation = stored["cursor"], stored.get("generation", 0)
        for number, attempts in stored["drawn"].items():  # Format 1 has one attempt for a whole group.
            each = [attempts] * self.samples if isinstance(attempts, int) else attempts
            self.drawn[number] = self.new_group(number, each)

    def _draw_up_to(self, cursor: int) -> None:
        self.drawn |= {number: self.new_group(number) for number in range(self.cursor, cursor)}
        self.cursor = max(self.cursor, cursor)

    def _change(self, group: Drawn, attempts: list[int] | None) -> None:
        self.changed[group.number] = attempts
        if attempts is None:
            return self.remove([group])
        others = [at for at, attempt in enumerate(attempts) if attempt != group.samples[at].attempt]
        if group.holder:
            self._release(group.holder, list(map(group.call_id, others)))
        for at in others:
            group.samples[at] = Sample(attempts[at], retries=group.samples[at].retries)
