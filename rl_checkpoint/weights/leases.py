"""Finds a server for a request, and verifies that the tokens which come back are of the expected weights.

The gateway's replicas and the engines that talk to a server hold a `Lease` for each request that they send.

A trainer may update a server without telling us, and a server may restart between two polls. So a token is
*verified* only once the server has reported the same weights after it. If a report shows other weights, the
unverified tokens are generated again. An answer is handed over only when all of it is verified.

Invariant: which tokens are discarded depends on when they came, and never on how their answer turned out. So
the end of an answer waits for the periodic check, as any token does. If it brought on a check of its own,
short answers would survive an update more often than long ones.
"""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError, TransientError, WeightsChangedError, WeightsError
from rl_checkpoint.weights.view import OTHER_FINGERPRINT, View
from rl_checkpoint.wire.probes import ProbeCache


class WatcherMethods(NamedTuple):
    """`Watcher.check` and `Watcher.compare`, or proxies of them if the watcher is in another process."""

    check: Callable[[str, bool], Awaitable[bool]]
    compare: Callable[[str | None, str, bool], Awaitable[None]]


class Leases:
    """What the requests of one process share: the newest view, and the checks of the servers.

    Pass each new view to `show`, beginning before the first request, and `close` it at the end.
    """

    def __init__(self, watcher: WatcherMethods) -> None:
        self._watcher = watcher
        self.view: View
        self.checked_at: defaultdict[str, float] = defaultdict(float)
        """For each server, the start of the last check that it answered in full."""
        self.open: set[Lease] = set()
        """The leases that have not been released."""
        self.findings = ProbeCache()
        """A cache of probe results, which is cleared when a server restarts or joins."""
        self._processes: set[tuple[str, int]] = set()
        """Each server's root and count of restarts, which together name one process."""
        self._view_changed = asyncio.Event()
        self._compared_at: dict[str, float] = {}
        """When the fingerprints of each adapter were last asked for."""
        self._tasks: dict[object, asyncio.Task[None]] = {}

    def show(self, view: View) -> bool:
        """Takes a view from the watcher. Returns False, and ignores it, if a newer one has come already."""
        if hasattr(self, "view") and view.serial <= self.view.serial:
            return False
        self.view = view
        processes = {(root, server.restarts) for root, server in view.servers.items()}
        if processes - self._processes:
            self.findings.clear()
        self._processes = processes
        for lease in self.open:
            lease.review()
        self._view_changed.set()
        self._view_changed = asyncio.Event()
        return True

    async def close(self) -> None:
        """Cancels the checks and comparisons that run in the background."""
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def serving(
        self, model: str | None, credential: str, since: int = 0, *, waits_while_down: bool = True
    ) -> list[str]:
        """Waits for servers that may take a call for `model`, and has their fingerprints compared if due.

        Args:
            model: The model or adapter that the request names.
            credential: The request's Authorization header, which the fingerprint's probes need too.
            since: The version of the call's newest token. A server with older weights must not continue it.
            waits_while_down: Whether to wait, rather than raise, while no server is up.

        Returns:
            The roots of those servers.

        Raises:
            WeightsError: All servers that are up have unknown weights, so waiting would not help.
            TransientError: No server is up, and `waits_while_down` is false.
        """
        while True:
            view = self.view
            comparison = self._compare_if_due(model, credential)
            if roots := view.serving(model, since):
                return roots
            # This request's key may unlock a server that turns out to have the right weights.
            if (cause := view.refusal()) and not (comparison and view.locked()):
                raise WeightsError(cause)
            if not (waits_while_down or view.known() or view.locked()):
                raise TransientError("the server is down")
            next_view = asyncio.create_task(self._view_changed.wait())
            try:
                await asyncio.wait(filter(None, [next_view, comparison]), return_when=asyncio.FIRST_COMPLETED)
            finally:
                next_view.cancel()
            if comparison and comparison.done():
                if isinstance(comparison.exception(), EngineError) and self.view.responsive():
                    # The servers refuse this key. The request is sent, so that its client gets their refusal.
                    return self.view.responsive()
                if comparison.exception() and (cause := self.view.refusal()):
                    raise WeightsError(cause)
                comparison.result()

    def _compare_if_due(self, model: str | None, credential: str) -> asyncio.Task[None] | None:
        """Starts a comparison of fingerprints if a server has had none, or if the periodic one is due."""
        now = time.monotonic()
        adapter = self.view.adapter_of(model)
        again = now > self._compared_at.get(adapter, math.inf) + config.FINGERPRINT_EVERY
        if not self.view.is_comparison_due(model, again=again):
            self._compared_at.setdefault(adapter, now)
            return None
        self._compared_at[adapter] = now
        return self._start_once(
            (adapter, credential), lambda: self._watcher.compare(model, credential, again)
        )

    async def check(self, root: str, *, after_a_fault: bool = False) -> bool:
        """Asks the server for a report now, and returns whether it is up. `view` then shows that report."""
        began = time.monotonic()
        if await self._watcher.check(root, after_a_fault):
            self.checked_at[root] = max(self.checked_at[root], began)
        return root in self.view.servers and self.view.servers[root].is_up

    def next_check(self, root: str) -> asyncio.Task[None]:
        """The server's next periodic check, which has not begun yet. All who ask for it share it."""

        async def check() -> None:
            await asyncio.sleep(self.checked_at[root] + config.LABEL_CHECK_EVERY - time.monotonic())
            del self._tasks[root]  # Tokens that come during this check need another.
            await self.check(root)

        return self._tasks.get(root) or self._start_once(root, check)

    def _start_once(self, name: object, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Starts the work in the background, unless work of that name is under way. Returns its task."""

        async def run() -> None:
            await work()

        def forget(task: asyncio.Task[None]) -> None:
            if self._tasks.get(name) is task:
                del self._tasks[name]
            if not task.cancelled():
                task.exception()  # Keeps asyncio from logging an error that only waiting requests need.

        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(run())
            self._tasks[name].add_done_callback(forget)
        return self._tasks[name]


class Lease:
    """Follows the weights under one request on one server.

    Make it just before the request is sent. Call `admit` before recording each piece of the stream, `confirm`
    after the last, and `release` however the request ends.

    Args:
        leases: What this process's requests share.
        root: The server that gets the request.
        model: The model or adapter that the request names.
        is_labelled: Whether each event of the stream has the server's label for its weights. Such a stream
            ends by itself where the label changes, so its tokens need no checks.
    """

    def __init__(self, leases: Leases, root: str, model: str | None, *, is_labelled: bool) -> None:
        self._leases = leases
        self._model = model or ""
        self.root = root
        self.version = leases.view.version_on(root, model)
        """The version to store with the request's tokens."""
        self._server_at_start = leases.view.servers[root]
        self.label = self._server_at_start.label
        self._is_labelled = is_labelled and self.label is not None
        # A vLLM that gives no label is not in development mode, and so has no route to update its base model.
        self._can_be_updated = self.label is not None or self._model in self._server_at_start.adapters
        self.expects_silence = False
        """Whether the tokens come in chunks, so that a silence between two is no sign of an update."""
        self.count = 0
        """How many tokens were admitted."""
        self.verified = 0
        """How many of the admitted tokens, from the first on, are known to be of `version`."""
        self.weights_changed = False
        """Whether the weights have changed under the request. Unverified tokens may then be of either."""
        self._unverified: deque[tuple[float, int]] = deque()
        """For each piece that is not verified yet, when it came and the `count` that it brought us to."""
        self._last_arrival = -math.inf
        self._has_callback = False
        leases.open.add(self)

    @property
    def needs_checks(self) -> bool:
        """Whether only the server's reports can show that its weights have changed in mid-stream."""
        return self._can_be_updated and not self._is_labelled

    @property
    def ends_before_updates(self) -> bool:
        """Whether we can expect to hear of any update first, and so to end the request before it."""
        return not self._can_be_updated or bool(self._server_at_start.updates_pass_us)

    def review(self) -> None:
        """Brings `verified` up to the last check, and then looks in the newest view for changed weights."""
        if self.weights_changed or self.root not in self._leases.view.servers:
            return
        self._count_verified()
        before = self._server_at_start
        now = self._leases.view.servers[self.root]
        has_new_adapter = now.adapters.get(self._model) not in (None, before.adapters.get(self._model))
        was_updated = now.unexpected_updates > before.unexpected_updates or has_new_adapter
        # After a restart, the news is of the new process. The dead one kept its weights to the end.
        self.weights_changed = was_updated and now.restarts == before.restarts
        if self.weights_changed and now.problem == OTHER_FINGERPRINT:
            self.verified = 0  # The checks saw no update, so the server had the wrong weights all along.

    def _count_verified(self) -> None:
        checked_at = self._leases.checked_at[self.root]
        while self._unverified and self._unverified[0][0] <= checked_at:
            _, self.verified = self._unverified.popleft()

    async def admit(self, tokens: int) -> None:
        """Counts that many tokens, which have just come. Call it before recording them.

        An update stops the decoding for a moment, so tokens that follow a silence first wait for a check.

        Raises:
            TransientError: These are the first tokens, and the server may have restarted since the lease
                was made, so `version` may be wrong.
            WeightsChangedError: The weights have changed under the request.
        """
        now = time.monotonic()
        is_between_chunks = self.expects_silence and self.count
        if now - self._last_arrival > config.LABEL_CHECK_SILENCE and not is_between_chunks:
            await self._leases.check(self.root)
            server = self._leases.view.servers.get(self.root)
            is_same_process = server and server.is_up and server.restarts == self._server_at_start.restarts
            if not (self.count or is_same_process):
                raise TransientError(f"{self.root} may have restarted")
        self._raise_if_weights_changed()
        self.count += tokens
        self._unverified.append((now, self.count))
        self._last_arrival = time.monotonic()
        self._count_verified()
        if self._is_labelled:
            self._unverified.clear()
            self.verified = self.count
        elif self._unverified and self._can_be_updated:
            self._leases.next_check(self.root)

    def after_next_check(self, callback: Callable[[], None]) -> None:
        """Calls `callback` after the check that verifies the tokens so far, unless the lease is released.

        Only one callback waits at a time. Another that is given meanwhile is ignored.
        """

        def after_check(_: object) -> None:
            self._has_callback = False
            if self in self._leases.open:
                self.review()
                callback()

        if not self._has_callback:
            self._has_callback = True
            self._leases.next_check(self.root).add_done_callback(after_check)

    async def confirm(self) -> None:
        """Waits for the check of the last tokens. Raises `WeightsChangedError` if it shows other weights."""
        if not self.weights_changed:
            self._count_verified()
        if self.verified < self.count:
            if self._can_be_updated:
                await asyncio.shield(self._leases.next_check(self.root))
            else:
                await self._leases.check(self.root)
            self._raise_if_weights_changed()

    def _raise_if_weights_changed(self) -> None:
        if self.weights_changed:
            raise WeightsChangedError(f"the weights of {self.root} have changed", self.verified)

    def release(self) -> None:
        """Stops following the request, which has ended."""
        self._leases.open.discard(self)
