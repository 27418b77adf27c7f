"""The live calls of one capture.

Invariant: every change happens under `lock`, after all its checks have passed, and no I/O ever
does. So a snapshot sees all that one method call brought, or none of it.
"""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.capture import inputs
from rl_checkpoint.capture.call import Call, State, standing
from rl_checkpoint.capture.step_log import StepLog
from rl_checkpoint.errors import InvalidTypeError, InvalidValueError
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.runtime import checks

BAD_ARGUMENTS = (InvalidValueError, InvalidTypeError)


def about(call_id: object, error: Exception) -> Exception:
    """The same refusal, naming its call."""
    return type(error)(f"call {checks.shown(call_id)}: {error}")


class Snapshot(NamedTuple):
    """Some calls, in the order they began, as of one instant."""

    calls: list[Call]
    lengths: list[int]
    states: list[State]
    releases: int
    """`CallTable.releases` at that instant."""
    generated: int
    """How many generated tokens the capture had been given, those of other and released calls included."""


class CallTable:
    """The live calls by id, in the order they began."""

    def __init__(self, *, notes_releases: bool = False) -> None:
        # An RLock knows which thread holds it, so a signal handler that has interrupted the holder can be
        # detected.
        self.lock = threading.RLock()
        self.live: dict[str, Call] = {}
        self.releases = 0
        """How many calls were released or rewound, and so may have left dead records."""
        self.closed = False
        self._generated_elsewhere = 0
        """The generated tokens that have left the live calls, less those that came in resumed ones."""
        self._released: set[str] = set()
        self._watched: set[str] | None = None if notes_releases else set()
        """The ids whose release is noted. None stands for all."""
        self._steps = StepLog()

    def check_open(self) -> None:
        if self.closed:
            raise InvalidValueError("the capture is closed")

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for call in self.live.values():
                self._steps.leave(call)
                call.plain_until = -1

    def admit(self, call: Call) -> None:
        with self.lock:
            self.check_open()
            if call.call_id in self.live:
                raise InvalidValueError("it is already live: release it first, or use another id")
            self.live[call.call_id] = call
            self._generated_elsewhere -= call.generated

    def find(self, call_id: str) -> Call:
        """A live call, with all its tokens in its buffers. Hold `lock`."""
        call = self.live.get(call_id) if isinstance(call_id, str) else None
        if call is None:
            raise InvalidValueError("unknown call: it was never begun, or has been released")
        self._steps.leave(call)
        return call

    def add(self, call_id: str, addition: inputs.Addition) -> None:
        with self.lock:
            self.check_open()
            call = self.find(call_id)
            call.check(addition)
            call.add(addition)

    def add_step(
        self,
        call_ids: Sequence[str],
        ids: NDArray[np.uint32],
        logprobs: NDArray[np.float32],
        version: int | None,
        columns: inputs.Columns | None,
    ) -> None:
        """One token for each call. Those that it would change in no other way go through the step log."""
        with self.lock:
            self.check_open()
            try:
                lanes = self._steps.lanes(call_ids)
            except TypeError:
                raise InvalidTypeError(f"call ids must be strings, not {checks.some(call_ids)}") from None
            ready = np.zeros(len(lanes), np.bool_) if columns else self._steps.ready(lanes, version)
            singly = []
            for at in np.flatnonzero(~ready).tolist():
                one = slice(at, at + 1)
                rows = {name: values[one] for name, values in (columns or {}).items()}
                addition = inputs.Addition(ids[one].tobytes(), logprobs[one].tobytes(), True, version, rows)
                try:
                    call = self.find(call_ids[at])
                    call.check(addition)
                except BAD_ARGUMENTS as error:
                    raise about(call_ids[at], error) from None
                singly.append((call, addition))
            if singly:
                lanes, ids, logprobs = lanes[ready], ids[ready], logprobs[ready]
            if np.bincount(lanes).max(initial=0) > 1 or len({call for call, _ in singly}) < len(singly):
                raise about(_repeated(call_ids), InvalidValueError("it stands twice in one step"))
            lengths = self._steps.lengths(lanes)
            before = [(call, len(call.ids), call.state) for call, _ in singly]
            try:
                self._steps.add(lanes, ids, logprobs)
                for call, addition in singly:
                    call.add(addition)
            except BaseException:  # Ctrl-C must not leave the step in only some of its calls.
                self._steps.undo(lanes, lengths)
                for call, length, state in before:
                    call.undo(length, state)
                raise
            for call, _ in () if columns else singly:
                self._steps.join(call)

    def prefix(self, call_id: str) -> Prefix:
        with self.lock:
            call = self.find(call_id)
            length, state = len(call.ids), call.state
        return call.prefix(length, state)

    def ids(self) -> list[str]:
        with self.lock:
            return list(self.live)

    def calls(self) -> list[Call]:
        with self.lock:
            return list(self.live.values())

    def release(self, call_id: str) -> None:
        with self.lock:
            call = self.find(call_id)
            del self.live[call_id]
            self.releases += 1
            self._generated_elsewhere += call.generated
            if self._watched is None or call_id in self._watched:
                self._released.add(call_id)

    def watch(self, call_ids: Collection[str] | None) -> list[str]:
        """Note only these calls' releases from now on, and return those of them that have been released.

        With None, forget the releases so far, and note every one.
        """
        with self.lock:
            self._watched = None if call_ids is None else set(call_ids)
            self._released &= self._watched or set()
            return list(self._released)

    def rewind(self, call_id: str, tokens: int, rows: Mapping[str, int], addition: inputs.Addition) -> None:
        """Replace a call by a shorter copy, since its buffers may only grow."""
        with self.lock:
            self.check_open()
            call = self.find(call_id)
            if call.state.finish_reason is not None:
                raise InvalidValueError(f"it is finished ({call.state.finish_reason}), and cannot be rewound")
            if tokens > len(call.ids):
                raise InvalidValueError(f"it has {len(call.ids)} tokens, so it cannot keep {tokens}")
            if unknown := [name for name in rows if name not in call.state.columns]:
                known = checks.some(call.state.columns) or "none"
                raise InvalidValueError(f"it has no column {checks.some(unknown)}; its columns are: {known}")
            spans = 3 * sum(start < tokens for start in call.spans[0::3])
            kept = call.prefix(tokens, call.state._replace(spans=spans))
            columns = {name: values[: rows.get(name)] for name, values in kept.columns.items()}
            shorter = Call.resumed(replace(kept, columns=columns))
            shorter.add(addition)
            counts = [(name, min(count, len(columns.get(name, ())))) for name, count in call.head.first_rows]
            shorter.head = shorter.head._replace(first_rows=tuple(counts))
            (shorter.fallback,), shorter.carried = standing([call]), call.carried
            self.releases += 1
            self._generated_elsewhere += call.generated - shorter.generated
            self.live[call_id] = call.successor = shorter

    def snapshot(self, call_ids: Sequence[str] | None) -> Snapshot:
        """Those of these calls that are live, or all."""
        with self.lock:
            self._steps.drain()
            calls = list(self.live.values())
            lengths, states = [len(call.ids) for call in calls], [call.state for call in calls]
            releases, generated = self.releases, self._generated_elsewhere
        generated += sum(lengths) - sum([state.context for state in states])
        if call_ids is not None:
            wanted = set(call_ids)
            keep = [call.call_id in wanted for call in calls]
            calls, lengths = list(compress(calls, keep)), list(compress(lengths, keep))
            states = list(compress(states, keep))
        return Snapshot(calls, lengths, states, releases, generated)


def _repeated(call_ids: Sequence[str]) -> str:
    last = {call_id: at for at, call_id in enumerate(call_ids)}
    return next(call_id for at, call_id in enumerate(call_ids) if last[call_id] != at)
