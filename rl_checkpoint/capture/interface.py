"""The internal side of a capture: what a `Checkpointer` can ask of it, and the answers that it gives.

A capture holds one engine's *calls* (generations), and a *cut* writes what is new in them to the sink.
`Capture` is the user's view of the same object. A `Checkpointer` calls a `CaptureInterface` directly, or
through `cluster/remote.py` if the capture is in a Ray actor.
"""

import os
import weakref
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.capture.call_table import BAD_ARGUMENTS, CallTable, with_call_id
from rl_checkpoint.capture.loop import SaveLoop
from rl_checkpoint.capture.protocol import Round, RoundKind
from rl_checkpoint.capture.streamer import Streamer
from rl_checkpoint.config import SaveConfig
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.format import codec
from rl_checkpoint.format.batch import SavePass
from rl_checkpoint.format.calls import VerifiedCalls
from rl_checkpoint.format.manifest import CapturePosition
from rl_checkpoint.format.prefix import Prefix, PrefixOrigin, internals_of, merge_maps
from rl_checkpoint.format.receipt import REASONS, ReceiptTable
from rl_checkpoint.read.calls import read_calls
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.sinks.base import Sink, place_of


class CaptureReport(NamedTuple):
    """A capture's answer to a cut or to a request for its status."""

    table: ReceiptTable
    """The receipt: how much of each call is durable, and in which batches."""
    carried: list[str]
    """The calls that have nothing durable here, for which a save keeps what an earlier checkpoint held."""
    recoveries_before: int
    """The run's count of recoveries when this capture opened, which tells it from a dead one of its name."""
    position: CapturePosition
    """How far the capture had written, for rolling forward from a checkpoint that uses this report."""
    out_of_space: bool = False
    """Whether a full disk kept the cut from saving everything."""
    released: Sequence[str] = ()
    """Of the ids that `CaptureHandle.cut` was given as `watched`, those that the capture has released."""


class CaptureProgress(NamedTuple):
    """A capture's metrics, and the data needed to work out how many of its tokens a kill would cost."""

    metrics: dict[str, float]
    source: str
    generated: int
    """How many generated tokens the capture has been given since it was opened."""
    complete_passes: list[SavePass]
    """The recent *passes* (cuts and background saves) that saved every call."""


class Adoption(NamedTuple):
    """The result of handing stored calls to a capture, which reads and resumes (*adopts*) them."""

    report: CaptureReport
    """Covers all of the capture's calls, the adopted ones included."""
    problems: dict[str, str]
    prefixes: Mapping[str, Prefix]
    """The adopted calls, if they were read in this process."""


class AdoptedPrefixes(Mapping[str, Prefix]):
    """The calls that a capture has just adopted, as they were then. Each prefix is made on demand.

    This object keeps the calls' tokens in memory for as long as it lives.
    """

    def __init__(self, sink_id: object) -> None:
        self._sink_id = sink_id
        self.groups: list[VerifiedCalls] = []
        """Nothing may be added to this list after the first lookup, which builds an index of it."""

    @cached_property
    def _locations(self) -> dict[str, tuple[VerifiedCalls, int]]:
        return {call_id: (calls, at) for calls in self.groups for at, call_id in enumerate(calls.call_ids)}

    def __len__(self) -> int:
        return sum(len(calls.call_ids) for calls in self.groups)

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(calls.call_ids for calls in self.groups)

    def __contains__(self, call_id: object) -> bool:
        return call_id in self._locations

    def __getitem__(self, call_id: str) -> Prefix:
        calls, at = self._locations[call_id]
        return calls.prefixes(self._sink_id, slice(at, at + 1), copies=True)[call_id]

    def items(self) -> ItemsView[str, Prefix]:
        """Makes all the prefixes together, which is faster than looking them up one by one."""
        prefixes: dict[str, Prefix] = {}
        for calls in self.groups:
            prefixes |= calls.prefixes(self._sink_id, copies=True)
        return prefixes.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class CaptureInterface:
    """One opening of a capture: its call table, its save loop, and what a `Checkpointer` asks of them.

    `cut`, `status` and `adopt` run the save loop, so they must not be called from the main thread, where
    Ctrl-C could interrupt it.

    Args:
        sink: Where the batches are written.
        config: How they are written.
        clock: The clock to wait by.
        source: The start of each batch key, which is unique to this opening.
        name: The capture's name in a run, or an empty string if it has no `Checkpointer`.
        recoveries_before: How many recoveries the run is known to have made so far.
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
        self.sink = sink
        self.clock = clock
        self.source = source
        self.name = name
        self.calls = CallTable(notes_releases=bool(name))
        self.on_close: list[Callable[[], None]] = []
        self._recoveries_before = recoveries_before
        self._pid = os.getpid()
        self._sink_id = place_of(sink)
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
        """Refuses a forked child, and a signal handler that would deadlock on the method it interrupted."""
        checks.same_process("the capture", self._pid)
        if any(lock._is_owned() for lock in (self.calls.lock, self._loop.lock)):  # type: ignore[attr-defined]  # noqa: SLF001
            raise InvalidValueError(
                "a signal handler cannot cut a capture whose method it has interrupted: "
                "set a flag there, and save from the training loop"
            )

    def cut(
        self, deadline: Deadline, lost: Collection[str] = (), call_ids: Sequence[str] | None = None
    ) -> CaptureReport:
        """Saves these calls, or all. `lost` names batches that the sink lacks, whose calls are sent again."""
        started = self.clock.now()
        round_ = self._loop.run(RoundKind.CUT, deadline, call_ids, lost)
        self._last_cut_seconds = self.clock.now() - started
        counts = zip(REASONS, np.bincount(round_.receipt.reasons).tolist(), strict=False)
        failures = {f"failures/{reason}": count for reason, count in counts if reason}
        self._loop.count({"cuts": 1, "cut_seconds": self._last_cut_seconds, **failures})
        return self._report(round_)

    def status(self, deadline: Deadline) -> CaptureReport:
        """Reports what is durable now, and writes nothing.

        Puts that are still running are abandoned, so the report is final. The exception is a request that
        times out while a cut is still running.
        """
        return self._report(self._loop.run(RoundKind.STATUS, deadline))

    def _report(self, round_: Round) -> CaptureReport:
        return CaptureReport(
            round_.receipt, round_.carried, self._recoveries_before, round_.position, round_.out_of_space
        )

    def adopt(
        self, table: ReceiptTable, uses: Mapping[str, int], freshness: Freshness, deadline: Deadline
    ) -> Adoption:
        """Reads these calls from the sink and resumes all that can be read. If it raises, it resumes none.

        `uses` and `freshness` are passed on to `read_calls`.
        """
        problems: dict[str, str] = {}
        adopted = AdoptedPrefixes(self._sink_id)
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
        """Makes a prefix live. With `inherit`, an unchanged prefix from this sink is not written again."""
        try:
            call = inputs.calls_from_prefix(prefix)
            origin = internals_of(prefix).origin
        except BAD_ARGUMENTS as error:
            raise with_call_id(prefix.call_id, error) from None
        is_from_this_sink = inherit and origin is not None and origin.sink_id == self._sink_id
        if origin and is_from_this_sink and _is_unchanged(prefix, call.heads.sampling[0], origin):
            call = call._replace(chains=origin.chains.of(origin.row))
        self._admit(call)

    def _admit(self, calls: VerifiedCalls) -> None:
        try:
            self._loop.admit(calls, may_be_swept=not self.name)
        except BAD_ARGUMENTS as error:
            at_fault = [call_id for call_id in calls.call_ids if call_id in self.calls.live] or calls.call_ids
            raise (with_call_id(at_fault[0], error) if at_fault else error) from None

    def release(self, call_ids: Collection[str]) -> None:
        """Releases those of these calls that are live."""
        for call_id in set(self.calls.ids()).intersection(call_ids):
            self.calls.release(call_id)

    def progress(self) -> CaptureProgress:
        """Returns the capture's metrics, without waiting for I/O."""
        with self._loop.lock:
            calls, unsaved, generated = self.calls.totals()
            metrics, passes = self._loop.progress()
            metrics |= {"calls": calls, "unsaved_tokens": unsaved, "last_cut_seconds": self._last_cut_seconds}
            return CaptureProgress(metrics, self.source, generated, passes)

    def stop_streaming(self) -> None:
        """Ends background saving, without waiting for its thread."""
        if self._streamer:
            self._streamer.stop()

    def close(self) -> None:
        """Closes the call table, ends background saving, and runs `on_close`. It saves nothing."""
        if os.getpid() != self._pid:
            return  # A forked child has none of the threads, and their locks may be held for ever.
        self.calls.close()
        if self._streamer:
            self._streamer.stop()
            self._streamer.join()
        self._loop.close()
        while self.on_close:
            self.on_close.pop()()


def _is_unchanged(prefix: Prefix, sampling: bytes, origin: PrefixOrigin) -> bool:
    """Returns whether the prefix's dicts, which a user can change, still match what is stored."""
    return (
        sampling == origin.sampling
        and inputs.packed_map("metadata", prefix.metadata) == codec.pack(merge_maps(origin.metadata))
        and prefix.columns.keys() == origin.columns.keys()
        and all(rows is origin.columns[name] for name, rows in prefix.columns.items())
    )
