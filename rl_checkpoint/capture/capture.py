"""`Capture`: what an engine feeds, and a trainer cuts."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from rl_checkpoint.capture import inputs
from rl_checkpoint.capture.call_table import BAD_ARGUMENTS, about
from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.config import DEFAULT_TIMEOUT, SaveConfig, config_or_default
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import keys
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Receipt, summary
from rl_checkpoint.format.records import Head
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import spawn, spawn_future
from rl_checkpoint.sinks.base import Sink, checked_sink

log = logging.getLogger("rl_checkpoint")

Values = Any
"""A list, tuple, NumPy array or torch tensor on any device."""
Columns = Mapping[str, Values] | None
Entries = Mapping[Any, Any] | None


class Capture:
    """Holds the calls of one engine, and saves them to a sink while they keep growing.

    Every method is safe from any thread, and only `cut` and `close` wait for I/O. Arguments are
    copied. A method that refuses its arguments leaves every call as it was.
    """

    def __init__(self, sink: Sink, config: SaveConfig | None = None, *, clock: Clock | None = None) -> None:
        config, clock = config_or_default(config), clock or Clock()
        self._bind(CaptureInterface(checked_sink(sink), config, clock, keys.new_source(clock.unix_time())))

    def _bind(self, interface: CaptureInterface) -> None:
        self._interface, self._calls = interface, interface.calls
        self._lock, self._cursors, self._tokens = self._calls.lock, self._calls.cursors, self._calls.tokens

    @property
    def name(self) -> str:
        """Its name in a `Checkpointer`'s run. Empty outside one."""
        return self._interface.name

    def begin(
        self,
        call_id: str,
        prompt_ids: Values,
        *,
        max_new_tokens: int | None = None,
        sampling: Entries = None,
        metadata: Entries = None,
        columns: Columns = None,
    ) -> None:
        """Start a call. It is in every cut from now until it is released."""
        try:
            rows = inputs.columns(columns) or {}
            head = Head(
                inputs.token_ids(prompt_ids, "prompt ids").tobytes(),
                inputs.token_limit(max_new_tokens),
                inputs.packed_map("sampling", sampling),
                inputs.packed_map("metadata", metadata),
                tuple((name, len(values)) for name, values in rows.items()),
            )
            self._calls.begin(checks.name("a call id", call_id), head, rows)
        except BAD_ARGUMENTS as error:
            raise about(call_id, error) from None

    def append(
        self,
        call_id: str,
        token_ids: Values,
        logprobs: Values,
        policy_version: int | None = None,
        columns: Columns = None,
        finish_reason: str | None = None,
        metadata: Entries = None,
    ) -> None:
        """Add generated tokens. `policy_version` defaults to that of the call's last token, at first 0."""
        if (
            columns is None
            and finish_reason is None
            and metadata is None
            and type(token_ids) is type(logprobs) is list
        ):
            # This runs for every token, so one that changes nothing but a call's length goes straight into
            # its page. The typed views refuse the same values as `_add`, which then gives the message.
            try:
                self._lock.acquire()  # `with` would add a fifth to the time.
                try:
                    row, version, offset, limit = self._cursors[call_id]
                except KeyError:
                    pass
                else:
                    pool = self._tokens
                    lengths = pool.lengths.one
                    length = lengths[row]
                    if (
                        length < limit
                        and len(token_ids) == 1
                        and (
                            policy_version is None
                            or (type(policy_version) is int and policy_version == version)
                        )
                    ):
                        at = offset + length
                        (pool.logprobs[at],) = logprobs
                        (pool.ids[at],) = token_ids
                        lengths[row] = length + 1
                        return
                if self._calls.add_listed(call_id, token_ids, logprobs, policy_version):
                    return
            except Exception:
                pass
            finally:
                try:  # noqa: SIM105
                    self._lock.release()
                except RuntimeError:  # The interrupt came while it waited for the lock.
                    pass
        self._add(call_id, token_ids, logprobs, True, policy_version, columns, metadata, finish_reason)

    def append_step(
        self,
        call_ids: Sequence[str],
        token_ids: Values,
        logprobs: Values,
        policy_version: int | None = None,
        columns: Columns = None,
    ) -> None:
        """Add one generated token, and one row of each column, to each of these calls: to all, or to none."""
        if isinstance(call_ids, str | bytes) or not isinstance(call_ids, Iterable):
            raise InvalidTypeError(f"call_ids must be a list of call ids, not {checks.shown(call_ids)}")
        call_ids = list(call_ids)
        try:
            ids, values = inputs.tokens(token_ids, logprobs)
            version, rows = inputs.version(policy_version), inputs.columns(columns)
            inputs.one_each(len(call_ids), ids, columns or (), rows or {})
        except BAD_ARGUMENTS as error:
            at = getattr(error, "entry", len(call_ids))
            if at < len(call_ids):
                raise about(call_ids[at], error) from None
            raise type(error)(f"the step of calls {checks.some(call_ids)}: {error}") from None
        self._calls.add_step(call_ids, ids, values, version, rows)

    def append_context(
        self,
        call_id: str,
        token_ids: Values,
        *,
        policy_version: int | None = None,
        columns: Columns = None,
        metadata: Entries = None,
    ) -> None:
        """Add tokens that the policy did not generate, such as a tool's output. They use up no budget."""
        self._add(call_id, token_ids, None, False, policy_version, columns, metadata, None)

    def finish(self, call_id: str, finish_reason: str) -> None:
        """End a call. It takes no more tokens, and stays in cuts until it is released."""
        if finish_reason is None:
            raise about(call_id, InvalidTypeError("the finish reason must be a string, not None"))
        self._add(call_id, (), (), True, None, None, None, finish_reason)

    def update(self, call_id: str, *, metadata: Entries = None, columns: Columns = None) -> None:
        """Merge metadata and add column rows, also after `finish`."""
        self._add(call_id, (), (), True, None, columns, metadata, None)

    def _add(
        self,
        call_id: str,
        token_ids: Values,
        logprobs: Values,
        generated: bool,
        version: int | None,
        columns: Columns,
        metadata: Entries,
        finish_reason: str | None,
    ) -> None:
        try:
            if generated:
                ids, values = (given.tobytes() for given in inputs.tokens(token_ids, logprobs))
            else:
                ids = inputs.token_ids(token_ids).tobytes()
                values = bytes(len(ids))
            addition = inputs.Addition(
                ids,
                values,
                generated,
                inputs.version(version),
                inputs.columns(columns),
                None if metadata is None else inputs.packed_map("metadata", metadata),
                inputs.finish_reason(finish_reason),
            )
            self._calls.add(call_id, addition)
        except BAD_ARGUMENTS as error:
            raise about(call_id, error) from None

    def release(self, call_id: str) -> None:
        """Forget a call that was trained on or abandoned. No later cut holds it."""
        try:
            self._calls.release(call_id)
        except BAD_ARGUMENTS as error:
            raise about(call_id, error) from None

    def rewind(
        self, call_id: str, tokens: int, *, rows: Mapping[str, int] | None = None, metadata: Entries = None
    ) -> None:
        """Keep only the first `tokens` of an open call's response, and at most `rows` of the columns named.

        What it keeps is written again. Until that is durable, every cut holds the call as it was last saved.
        """
        try:
            self._calls.rewind(
                call_id,
                checks.whole_number("tokens", tokens),
                inputs.row_counts(rows),
                inputs.packed_map("metadata", metadata),
            )
        except BAD_ARGUMENTS as error:
            raise about(call_id, error) from None

    def resume(self, prefix: Prefix) -> None:
        """Make a prefix a live call again. Outside a run, one from this sink is not written again."""
        if not isinstance(prefix, Prefix):
            raise InvalidTypeError(f"resume takes a Prefix, not {checks.shown(prefix)}")
        # In a run, a sweep may have taken a prefix's records, unless the `Checkpointer` handed it over.
        self._interface.resume(prefix, inherit=not self.name)

    def prefix(self, call_id: str) -> Prefix:
        """A copy of the call as of now, saved or not."""
        return partial_prefix(self, call_id, None)

    def calls(self) -> list[str]:
        """The ids of the live calls, in the order they began."""
        return self._calls.ids()

    def cut(self, timeout: float | None = DEFAULT_TIMEOUT, calls: Iterable[str] | None = None) -> Receipt:
        """Save all that was captured until now, and answer for each call within `timeout` seconds.

        A slow or failing sink raises nothing: it shows in the acks, and the next cut tries again.
        With `calls`, the receipt answers exactly those ids, and no other call is written.
        """
        deadline, call_ids = self._cut_arguments(timeout, calls)
        try:
            return spawn(self._cut, deadline, call_ids).result()  # Ctrl-C then never strikes the save loop.
        finally:
            deadline.cancel()

    async def acut(
        self, timeout: float | None = DEFAULT_TIMEOUT, calls: Iterable[str] | None = None
    ) -> Receipt:
        """`cut`, without blocking the event loop. Cancelling it acts as the deadline."""
        import asyncio

        deadline, call_ids = self._cut_arguments(timeout, calls)
        try:
            return await asyncio.wrap_future(spawn_future(self._cut, deadline, call_ids))
        finally:
            deadline.cancel()

    async def until_saved(self, call_id: str) -> None:
        """Wait until a cut or a background save leaves the call with nothing unsaved. It starts neither.

        It raises if the call is released meanwhile, or the capture closed.
        """
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The event loop has been closed.
                loop.call_soon_threadsafe(done.set)

        try:
            self._interface.watchers.add(call_id, wake)
            await done.wait()
            with self._calls.lock:
                self._calls.check_open()
                self._calls.find(call_id)
        except BAD_ARGUMENTS as error:
            raise about(call_id, error) from None
        finally:
            self._interface.watchers.remove(wake)

    def _cut_arguments(
        self, timeout: float | None, calls: Iterable[str] | None
    ) -> tuple[Deadline, list[str] | None]:
        deadline = Deadline(self._interface.clock, checks.seconds("timeout", timeout))
        self._interface.check_caller()
        self._calls.check_open()
        return deadline, None if calls is None else checks.inventory(calls)

    def _cut(self, deadline: Deadline, call_ids: list[str] | None) -> Receipt:
        table = self._interface.cut(deadline, call_ids=call_ids).table
        if table.reasons.any() and not deadline.cancelled:
            log.warning(
                "the cut is not whole: %s%s", summary(table), f": {table.error}" if table.error else ""
            )
        return Receipt(table)

    def metrics(self) -> dict[str, float]:
        """Counters since opening, and gauges, as a flat dict."""
        return self._interface.progress().metrics

    def close(self) -> None:
        """Stop streaming and take no more tokens. It saves nothing: cut first."""
        self._interface.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise InvalidTypeError(
            "a Capture stays in its process: send run.capture_spec(name), and open it there"
        )


def capture_over(interface: CaptureInterface) -> Capture:
    """The public face of a capture that a run has opened."""
    capture = Capture.__new__(Capture)
    capture._bind(interface)  # noqa: SLF001
    return capture


def partial_prefix(capture: Capture, call_id: str, keys: Collection[Any] | None = ()) -> Prefix:
    """A copy of a call with only these entries of its metadata, or with None all, which may be megabytes."""
    try:
        return capture._calls.prefix(call_id, keys)  # noqa: SLF001
    except BAD_ARGUMENTS as error:
        raise about(call_id, error) from None


def interface_of(capture: Capture) -> CaptureInterface:
    return capture._interface  # noqa: SLF001
