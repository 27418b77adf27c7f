"""A capture as the rest of the library sees it. `Capture` is the user's view of the same object."""

import os
import weakref
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.capture.call_table import BAD_ARGUMENTS, CallTable, about
from rl_checkpoint.capture.loop import SaveLoop
from rl_checkpoint.capture.protocol import Kind, Round
from rl_checkpoint.capture.streamer import Streamer
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import Pass
from rl_checkpoint.format.calls import Calls
from rl_checkpoint.format.manifest import Position
from rl_checkpoint.format.prefix import Origin, Prefix, lineage_of, merged
from rl_checkpoint.format.receipt import REASONS, Table
from rl_checkpoint.read.calls import read_calls
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, place_of


class Report(NamedTuple):
    """A capture's answer to a `Checkpointer`."""

    table: Table
    carried: list[str]
    """The calls that have nothing durable here, though an earlier checkpoint may hold them."""
    recoveries_before: int
    """How many recoveries the run is known to have made before this capture was opened."""
    position: Position
    out_of_space: bool = False
    """Whether a full disk kept the cut from saving everything."""
    released: Sequence[str] = ()
    """Those of the watched calls that it has released."""


class Progress(NamedTuple):
    """A capture's metrics, and what it takes to tell how many of its tokens would survive a restart."""

    metrics: dict[str, float]
    source: str
    generated: int
    complete_passes: list[Pass]


class Adoption(NamedTuple):
    """What came of handing calls to a capture."""

    report: Report
    """On all the capture's calls, the new ones included."""
    problems: dict[str, str]
    prefixes: Mapping[str, Prefix]
    """Those that were read in this process."""


class Adopted(Mapping[str, Prefix]):
    """The calls that a capture has just adopted, as they were then. Each prefix is made on demand.

    It keeps their tokens in memory for as long as it lives.
    """

    def __init__(self, place: object) -> None:
        self._place = place
        self.groups: list[Calls] = []
        """Add nothing after the first lookup."""

    @cached_property
    def _places(self) -> dict[str, tuple[Calls, int]]:
        return {call_id: (calls, at) for calls in self.groups for at, call_id in enumerate(calls.call_ids)}

    def __len__(self) -> int:
        return sum(len(calls.call_ids) for calls in self.groups)

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(calls.call_ids for calls in self.groups)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._places

    def __getitem__(self, call_id: str) -> Prefix:
        calls, at = self._places[call_id]
        return calls.prefixes(self._place, slice(at, at + 1), copies=True)[call_id]

    def items(self) -> ItemsView[str, Prefix]:
        """It makes all the prefixes together, which is faster than one by one."""
        prefixes: dict[str, Prefix] = {}
        for calls in self.groups:
            prefixes |= calls.prefixes(self._place, copies=True)
        return prefixes.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class CaptureInterface:
    """One opening of a capture: its calls, its save loop, and what a `Checkpointer` asks of them.

    `cut`, `status` and `adopt` run the save loop, so they must not be called from the main thread.
    """

    def __init__(
        self,
        sink: Sink,
        config: SaveConfig,
        clock: Clock,
        source: str,
        name: str = "",
        recoveries_before: int = 0,
    ) -> None:
        self.sink, self.clock, self.source, self.name = sink, clock, source, name
        self.calls = CallTable(notes_releases=bool(name))
        self.on_close: list[Callable[[], None]] = []
        self._recoveries_before, self._pid, self._place = recoveries_before, os.getpid(), place_of(sink)
        self._loop = SaveLoop(self.calls, sink, config, clock, name, source, recoveries_before)
        self.watchers = self._loop.watchers
        self._last_cut_seconds = 0.0
        self._streamer = None
        if config.stream_every is not None:
            self._streamer = Streamer(self._loop, clock, config.stream_every, name)
            weakref.finalize(self, self._streamer.stop)

    @property
    def closed(self) -> bool:
        return self.calls.closed

    def check_caller(self) -> None:
        """Refuse a forked child, and a signal handler that would wait for the method that it interrupted."""
        checks.same_process("the capture", self._pid)
        if any(lock._is_owned() for lock in (self.calls.lock, self._loop.lock)):  # type: ignore[attr-defined]  # noqa: SLF001
            raise InvalidValueError(
                "a signal handler cannot cut a capture whose method it has interrupted: "
                "set a flag there, and save from the training loop"
            )

    def cut(
        self, deadline: Deadline, lost: Collection[str] = (), call_ids: Sequence[str] | None = None
    ) -> Report:
        """Save these calls, or all, and answer for each. `lost` names batches that the sink has dropped."""
        started = self.clock.now()
        round_ = self._loop.run(Kind.CUT, deadline, call_ids, lost)
        self._last_cut_seconds = self.clock.now() - started
        counts = zip(REASONS, np.bincount(round_.receipt.reasons).tolist(), strict=False)
        failures = {f"failures/{reason}": count for reason, count in counts if reason}
        self._loop.count({"cuts": 1, "cut_seconds": self._last_cut_seconds, **failures})
        return self._report(round_)

    def status(self, deadline: Deadline) -> Report:
        """What is durable now. Unless it times out behind a cut, no earlier put can count afterwards."""
        return self._report(self._loop.run(Kind.STATUS, deadline))

    def _report(self, round_: Round) -> Report:
        return Report(
            round_.receipt, round_.carried, self._recoveries_before, round_.position, round_.out_of_space
        )

    def adopt(
        self, table: Table, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        """Read these calls from the sink and resume them: all that can be read, or none."""
        problems: dict[str, str] = {}
        adopted = Adopted(self._place)
        self.calls.reserve(len(table.call_ids))
        try:
            for group in read_calls(Fetcher(self.sink, deadline), table, freshness, uses):
                self._admit(group.calls)
                adopted.groups.append(group.calls)
                problems |= group.problems
            deadline.renew()
            return Adoption(self.status(deadline), problems, adopted)
        except BaseException:
            self.release(list(adopted))
            raise

    def resume(self, prefix: Prefix, *, inherit: bool) -> None:
        """With `inherit`, the records that the prefix was read from are not written again."""
        try:
            call, origin = inputs.call_of(prefix), lineage_of(prefix).origin
        except BAD_ARGUMENTS as error:
            raise about(prefix.call_id, error) from None
        is_ours = inherit and origin and origin.place == self._place
        if origin and is_ours and _untouched(prefix, call.heads.sampling[0], origin):
            call = call._replace(chains=origin.chains.of(origin.row))
        self._admit(call)

    def _admit(self, calls: Calls) -> None:
        try:
            self._loop.admit(calls, may_be_swept=not self.name)
        except BAD_ARGUMENTS as error:
            at_fault = [call_id for call_id in calls.call_ids if call_id in self.calls.live] or calls.call_ids
            raise (about(at_fault[0], error) if at_fault else error) from None

    def release(self, call_ids: Collection[str]) -> None:
        """Release those of these calls that are live."""
        for call_id in set(self.calls.ids()).intersection(call_ids):
            self.calls.release(call_id)

    def progress(self) -> Progress:
        with self._loop.lock:
            calls, unsaved, generated = self.calls.totals()
            metrics, passes = self._loop.progress()
            metrics |= {"calls": calls, "unsaved_tokens": unsaved, "last_cut_seconds": self._last_cut_seconds}
            return Progress(metrics, self.source, generated, passes)

    def stop_streaming(self) -> None:
        if self._streamer:
            self._streamer.stop()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has none of the threads, and their locks may be held for ever.
        self.calls.close()
        if self._streamer:
            self._streamer.stop()
            self._streamer.join()
        self._loop.close()
        while self.on_close:
            self.on_close.pop()()


def _untouched(prefix: Prefix, sampling: bytes, origin: Origin) -> bool:
    """Whether the prefix's dicts, which anyone can change, still say what is stored."""
    return (
        sampling == origin.sampling
        and inputs.packed_map("metadata", prefix.metadata) == codec.pack(merged(origin.metadata))
        and prefix.columns.keys() == origin.columns.keys()
        and all(rows is origin.columns[name] for name, rows in prefix.columns.items())
    )
