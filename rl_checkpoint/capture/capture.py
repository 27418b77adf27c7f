"""`Capture`, the public class to which an engine gives its tokens, and which saves them to a sink.

The methods here check their arguments, and pass them to the call table or to the save loop.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from rl_checkpoint.capture import inputs
from rl_checkpoint.capture.call_table import BAD_ARGUMENTS, with_call_id
from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.config import DEFAULT_TIMEOUT, SaveConfig, config_or_default
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import keys
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Receipt, summary
from rl_checkpoint.format.records import CallHead
from rl_checkpoint.runtime import checks
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import spawn, spawn_future
from rl_checkpoint.sinks.base import Sink, checked_sink

log = logging.getLogger("rl_checkpoint")

Values = Any
"""A list, tuple, NumPy array or torch tensor on any device."""
Columns = Mapping[str, Values] | None
Entries = Mapping[Any, Any] | None


class Capture:
    """Holds the generations of one engine, and saves them to a sink while they keep growing.

    Each generation is a *call*, with an id of your choice. `begin` it, `append` its tokens as they are
    sampled, and `release` it once it has been trained on. A *cut* saves all calls as they are at one instant,
    and writes only what is new. In a training run, get a capture from `Checkpointer.capture`, and
    `Checkpointer.save` will cut it.

    Every method is safe from any thread, and only `cut` and `close` block on I/O. Token ids, log-probs and
    column rows may be lists, tuples, NumPy arrays or torch tensors on any device, and are copied. Copying
    from a GPU waits for the work queued on its stream, so prefer the host copies that your engine already
    makes. A method that refuses its arguments leaves every call as it was, and raises a `CheckpointError`
    that is also a `ValueError` or a `TypeError`. Used as a context manager, the capture is closed on exit.

    Args:
        sink: Where the tokens are saved, such as the result of `open_sink`.
        config: The sizes of batches, retries and background saving. None gives the defaults.
        clock: The clock to wait by, for tests.

    Raises:
        TypeError: `sink` is not a sink, or `config` is not a `SaveConfig`.
    """

    def __init__(self, sink: Sink, config: SaveConfig | None = None, *, clock: Clock | None = None) -> None:
        config = config_or_default(config)
        clock = clock or Clock()
        self._bind(CaptureInterface(checked_sink(sink), config, clock, keys.new_source(clock.unix_time())))

    def _bind(self, interface: CaptureInterface) -> None:
        self._interface = interface
        self._calls = interface.calls
        # `append` reads these for every token, so they are kept one attribute lookup away.
        self._lock = self._calls.lock
        self._cursors = self._calls.cursors
        self._tokens = self._calls.tokens

    @property
    def name(self) -> str:
        """The name that the capture was given by a `Checkpointer`, or an empty string if it has none."""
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
        """Starts a call. It is in every cut from now until it is released.

        Args:
            call_id: A non-empty string that no live call of this capture has.
            prompt_ids: The prompt's token ids.
            max_new_tokens: The most tokens that the call may generate, or None for no limit.
            sampling: The sampling settings, kept so that a restart can continue with the same ones. The dict
                may hold whatever msgpack can.
            metadata: Any other data about the call that msgpack can hold. Later methods can update it.
            columns: The first rows of arrays to attach to the call, by name, such as the prompt's expert
                routes. A column only grows, and its first row fixes its dtype and row shape.

        Raises:
            ValueError: The id is already live, the capture is closed, or a value is out of range or too
                large.
            TypeError: An argument has the wrong type, or holds a value that cannot be stored.
        """
        try:
            rows = inputs.columns(columns) or {}
            head = CallHead(
                inputs.token_ids(prompt_ids, "prompt ids").tobytes(),
                inputs.token_limit(max_new_tokens),
                inputs.packed_map("sampling", sampling),
                inputs.packed_map("metadata", metadata),
                tuple((name, len(values)) for name, values in rows.items()),
            )
            self._calls.begin(checks.name("a call id", call_id), head, rows)
        except BAD_ARGUMENTS as error:
            raise with_call_id(call_id, error) from None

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
        """Adds tokens that the policy generated to a call. A cut sees all that is given here, or none of it.

        Args:
            call_id: A live call.
            token_ids: The new tokens.
            logprobs: The log-prob of each new token. They are stored as float32.
            policy_version: The version of the weights that generated the tokens. It may not be lower than
                that of the call's last token, which is also the default. For a call's first token the default
                is 0.
            columns: Rows to add to the call's columns, by name. Their number need not match the tokens'.
            finish_reason: If given, the call is finished with this reason, after the tokens are added.
            metadata: Entries to merge into the call's metadata.

        Raises:
            ValueError: The call is unknown or finished, the capture is closed, the tokens would exceed
                `max_new_tokens`, the version is too low, ids and log-probs differ in length, a value is out
                of range, or rows do not match their column's dtype and shape.
            TypeError: An argument has the wrong type, or holds a value that cannot be stored.
        """
        if (
            columns is None
            and finish_reason is None
            and metadata is None
            and type(token_ids) is type(logprobs) is list
        ):
            # This runs for every token, so a token that changes nothing but the call's length is written
            # straight into its page. The typed memoryviews reject the same values as `_add`. Any error here
            # therefore falls through to `_add`, which raises it with a proper message.
            try:
                self._lock.acquire()  # `with` would add a fifth to the time.
                try:
                    row, version, offset, limit = self._cursors[call_id]
                except KeyError:
                    pass
                else:
                    pool = self._tokens
                    lengths = pool.lengths.view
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
                except RuntimeError:  # Ctrl-C came while waiting for the lock, so the lock is not held.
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
        """Adds one generated token to each of several calls. This is the fastest way to record a decode step.

        Either every call gets its token or none does, even if Ctrl-C interrupts the method.

        Args:
            call_ids: Live calls, each named once.
            token_ids: One token for each call, in the same order.
            logprobs: The log-prob of each of those tokens.
            policy_version: The version of the weights that generated the tokens. By default each call keeps
                the version of its last token.
            columns: For each column's name, an array with one row for each call.

        Raises:
            ValueError: A call is named twice, the arguments differ in length, or `append` would refuse the
                token of one of the calls.
            TypeError: An argument has the wrong type.
        """
        if isinstance(call_ids, str | bytes) or not isinstance(call_ids, Iterable):
            raise InvalidTypeError(f"call_ids must be a list of call ids, not {checks.shown(call_ids)}")
        call_ids = list(call_ids)
        try:
            ids, values = inputs.tokens(token_ids, logprobs)
            version = inputs.version(policy_version)
            rows = inputs.columns(columns)
            inputs.check_step_lengths(len(call_ids), ids, columns or (), rows or {})
        except BAD_ARGUMENTS as error:
            # If the error is about one entry of the arrays, name that entry's call.
            at = getattr(error, "entry", len(call_ids))
            if at < len(call_ids):
                raise with_call_id(call_ids[at], error) from None
            raise type(error)(f"the step of calls {checks.first_few(call_ids)}: {error}") from None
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
        """Adds tokens that the policy did not generate, such as a tool's output, to a call's response.

        They get a loss mask of False and a log-prob of 0, and do not count towards `max_new_tokens`.

        Args:
            call_id: A live call.
            token_ids: The new tokens.
            policy_version: The version to record for the tokens, as in `append`.
            columns: Rows to add to the call's columns, by name.
            metadata: Entries to merge into the call's metadata.

        Raises:
            ValueError: The call is unknown or finished, the capture is closed, the version is too low, a
                value is out of range, or rows do not match their column's dtype and shape.
            TypeError: An argument has the wrong type, or holds a value that cannot be stored.
        """
        self._add(call_id, token_ids, None, False, policy_version, columns, metadata, None)

    def finish(self, call_id: str, finish_reason: str) -> None:
        """Ends a call. It takes no more tokens, but stays in every cut until it is released.

        Args:
            call_id: A live call. Finishing it again with the same reason does nothing.
            finish_reason: Why it ended, such as `"stop"` or `"length"`.

        Raises:
            ValueError: The call is unknown or already finished with another reason, the reason is empty, or
                the capture is closed.
            TypeError: The reason is not a string.
        """
        if finish_reason is None:
            raise with_call_id(call_id, InvalidTypeError("the finish reason must be a string, not None"))
        self._add(call_id, (), (), True, None, None, None, finish_reason)

    def update(self, call_id: str, *, metadata: Entries = None, columns: Columns = None) -> None:
        """Changes a call's metadata or adds column rows, without adding tokens. It works after `finish` too.

        Args:
            call_id: A live call.
            metadata: Entries to merge into the call's metadata. They replace any that have the same keys.
            columns: Rows to add to the call's columns, by name.

        Raises:
            ValueError: The call is unknown, the capture is closed, the metadata would be too large, or rows
                do not match their column's dtype and shape.
            TypeError: An argument has the wrong type, or holds a value that cannot be stored.
        """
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
            raise with_call_id(call_id, error) from None

    def release(self, call_id: str) -> None:
        """Forgets a call that was trained on or abandoned. No later cut holds it, and its id can be reused.

        Args:
            call_id: A live call.

        Raises:
            ValueError: The call is unknown.
        """
        try:
            self._calls.release(call_id)
        except BAD_ARGUMENTS as error:
            raise with_call_id(call_id, error) from None

    def rewind(
        self, call_id: str, tokens: int, *, rows: Mapping[str, int] | None = None, metadata: Entries = None
    ) -> None:
        """Truncates an open call's response to its first tokens, so that the rest can be generated again.

        What the call keeps is written again. Until that write is durable, a cut reports the call as
        `"behind"`, and a restore gives it as it was last saved.

        Args:
            call_id: A live call that is not finished.
            tokens: How many response tokens to keep, context included.
            rows: For each column's name, the most rows to keep. A column that is not named keeps all its
                rows.
            metadata: Entries to merge into the call's metadata in the same change.

        Raises:
            ValueError: The call is unknown, is finished or has fewer tokens, `rows` names a column that the
                call lacks, a number is negative, or the capture is closed.
            TypeError: An argument has the wrong type, or holds a value that cannot be stored.
        """
        try:
            self._calls.rewind(
                call_id,
                checks.whole_number("tokens", tokens),
                inputs.row_counts(rows),
                inputs.packed_map("metadata", metadata),
            )
        except BAD_ARGUMENTS as error:
            raise with_call_id(call_id, error) from None

    def resume(self, prefix: Prefix) -> None:
        """Makes a prefix a live call again, with its tokens, settings, metadata and columns.

        If the capture has no `Checkpointer` and the prefix was restored from the same sink, its tokens are
        not written again, provided that the next cut finds their batches in the sink's listing.

        Args:
            prefix: A call from a restore, or from `prefix`.

        Raises:
            ValueError: A live call already has its id, the capture is closed, or the prefix's fields were
                changed to values that do not fit together.
            TypeError: The argument is not a `Prefix`, or a changed field holds a value that cannot be stored.
        """
        if not isinstance(prefix, Prefix):
            raise InvalidTypeError(f"resume takes a Prefix, not {checks.shown(prefix)}")
        # A `Checkpointer` may have deleted the records of any prefix that it did not hand over itself, so a
        # capture that belongs to one (and so has a name) writes the prefix again.
        self._interface.resume(prefix, inherit=not self.name)

    def prefix(self, call_id: str) -> Prefix:
        """Copies a call as it is now, whether or not it has been saved.

        Args:
            call_id: A live call.

        Returns:
            A copy that later changes to the call do not affect.

        Raises:
            ValueError: The call is unknown.
        """
        return partial_prefix(self, call_id, None)

    def calls(self) -> list[str]:
        """Lists the live calls: those that were begun or resumed, and not yet released.

        Returns:
            Their ids, in the order they began.
        """
        return self._calls.ids()

    def cut(self, timeout: float | None = DEFAULT_TIMEOUT, calls: Iterable[str] | None = None) -> Receipt:
        """Saves the calls as they are now, while the engine goes on adding tokens.

        A slow or failing sink raises nothing. The cut returns by its timeout and logs a warning, and the next
        cut tries again. Ctrl-C ends the cut at once, and is then raised.

        Args:
            timeout: The most seconds to wait, for an earlier cut and for the sink, or None for no limit.
            calls: The ids to save, or None for all. The receipt has an ack for exactly these ids, and no
                other call is written.

        Returns:
            A receipt that says how much of each call is saved. Check its `complete`, and keep it for
            `restore`.

        Raises:
            ValueError: The capture is closed, `timeout` is negative, or the caller is a forked child or a
                signal handler that has interrupted one of this capture's methods.
            TypeError: `timeout` is not a number, or `calls` is not a collection of ids.
        """
        deadline, call_ids = self._cut_arguments(timeout, calls)
        try:
            # The cut runs in another thread, so that Ctrl-C can never interrupt the save loop itself.
            return spawn(self._cut, deadline, call_ids).result()
        finally:
            deadline.cancel()

    async def acut(
        self, timeout: float | None = DEFAULT_TIMEOUT, calls: Iterable[str] | None = None
    ) -> Receipt:
        """Does what `cut` does without blocking the event loop. Cancelling it ends the cut at once.

        Args:
            timeout: The most seconds to wait, or None for no limit.
            calls: The ids to save, or None for all.

        Returns:
            A receipt that says how much of each call is saved.

        Raises:
            ValueError: The capture is closed, `timeout` is negative, or the caller is a forked child.
            TypeError: `timeout` is not a number, or `calls` is not a collection of ids.
        """
        import asyncio

        deadline, call_ids = self._cut_arguments(timeout, calls)
        try:
            return await asyncio.wrap_future(spawn_future(self._cut, deadline, call_ids))
        finally:
            deadline.cancel()

    async def until_saved(self, call_id: str) -> None:
        """Waits until a cut or a background save leaves a call with nothing unsaved.

        This starts no save itself, so it waits for ever if nothing cuts and `stream_every` is not set.

        Args:
            call_id: A live call.

        Raises:
            ValueError: The call is unknown or is released meanwhile, or the capture is closed.
        """
        import asyncio

        loop = asyncio.get_running_loop()
        done = asyncio.Event()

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
            raise with_call_id(call_id, error) from None
        finally:
            self._interface.watchers.remove(wake)

    def _cut_arguments(
        self, timeout: float | None, calls: Iterable[str] | None
    ) -> tuple[Deadline, list[str] | None]:
        deadline = Deadline(self._interface.clock, checks.seconds("timeout", timeout))
        self._interface.check_caller()
        self._calls.check_open()
        return deadline, None if calls is None else checks.call_ids(calls)

    def _cut(self, deadline: Deadline, call_ids: list[str] | None) -> Receipt:
        table = self._interface.cut(deadline, call_ids=call_ids).table
        if table.reasons.any() and not deadline.cancelled:
            log.warning(
                "the cut is not whole: %s%s", summary(table), f": {table.error}" if table.error else ""
            )
        return Receipt(table)

    def metrics(self) -> dict[str, float]:
        """Reports the capture's counters since it was opened, and its current gauges.

        Returns:
            A flat dict for a logger, with keys such as `tokens_saved`, `unsaved_tokens` and `put_errors`.
        """
        return self._interface.progress().metrics

    def close(self) -> None:
        """Stops background saves, and refuses further tokens and cuts. This saves nothing, so cut first."""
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
    """Returns a `Capture` for a `CaptureInterface` that a `Checkpointer` or a `CaptureSpec` has opened."""
    capture = Capture.__new__(Capture)
    capture._bind(interface)  # noqa: SLF001
    return capture


def partial_prefix(capture: Capture, call_id: str, keys: Collection[Any] | None = ()) -> Prefix:
    """Like `Capture.prefix`, but copies only these keys of the metadata, which may take megabytes in all.

    With `keys=None` it copies all of the metadata.
    """
    try:
        return capture._calls.prefix(call_id, keys)  # noqa: SLF001
    except BAD_ARGUMENTS as error:
        raise with_call_id(call_id, error) from None


def interface_of(capture: Capture) -> CaptureInterface:
    """Returns the internal side of a capture, which is not part of the public API."""
    return capture._interface  # noqa: SLF001
