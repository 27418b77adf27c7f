"""Says which server may take a request, and vouches for the version of the tokens that then come.

A trainer may update a server without telling us, and a server may restart between two polls. So a token is
*sure* once the server has reported the same weights after it. An answer is handed over only when it is sure.

Invariant: which tokens are taken back depends on when they came, and never on how their answer turned out.
So an answer's last tokens wait for the check that any token would get.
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
from rl_checkpoint.wire.probes import Findings


class Evidence(NamedTuple):
    """The two methods of the `Watcher` that leases need. It may be in another process."""

    check: Callable[[str, bool], Awaitable[bool]]
    compare: Callable[[str | None, str, bool], Awaitable[None]]


class Leases:
    """The requests that one process has on the servers. `show` it each view, and `close` it."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.view: View
        self.checked_at: defaultdict[str, float] = defaultdict(float)
        """For each server, when the last check began that it answered in full."""
        self.open: set[Lease] = set()
        self.findings = Findings()
        """What probes have found out about the servers. It is cleared when one restarts or joins."""
        self._processes: set[tuple[str, int]] = set()
        self._changed = asyncio.Event()
        self._compared_at: dict[str, float] = {}
        self._tasks: dict[object, asyncio.Task[None]] = {}

    def show(self, view: View) -> bool:
        """Returns whether the view is newer than the last."""
        if is_newer := not hasattr(self, "view") or view.serial > self.view.serial:
            self.view = view
            processes = {(root, server.restarts) for root, server in view.servers.items()}
            if processes - self._processes:
                self.findings.clear()
            self._processes = processes
            for lease in self.open:
                lease.review()
            self._changed.set()
            self._changed = asyncio.Event()
        return is_newer

    async def close(self) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def serving(
        self, model: str | None, credential: str, since: int = 0, *, waits_while_down: bool = True
    ) -> list[str]:
        """Waits for servers on which a call of this model may go on from tokens of version `since`.

        It raises `WeightsError` at once if the servers that are up all have unknown weights.
        """
        while True:
            view = self.view
            comparing = self._compare_if_due(model, credential)
            if roots := view.serving(model, since):
                return roots
            if (cause := view.refusal()) and not (comparing and view.locked()):
                raise WeightsError(cause)
            if not (waits_while_down or view.known() or view.locked()):
                raise TransientError("the server is down")
            changed = asyncio.create_task(self._changed.wait())
            try:
                await asyncio.wait(filter(None, [changed, comparing]), return_when=asyncio.FIRST_COMPLETED)
            finally:
                changed.cancel()
            if comparing and comparing.done():
                if isinstance(comparing.exception(), EngineError) and self.view.responsive():
                    return self.view.responsive()  # They do not take this key, and will tell the request so.
                if comparing.exception() and (cause := self.view.refusal()):
                    raise WeightsError(cause)
                comparing.result()

    def _compare_if_due(self, model: str | None, credential: str) -> asyncio.Task[None] | None:
        view, now = self.view, time.monotonic()
        adapter = view.adapter_of(model)
        again = now > self._compared_at.get(adapter, math.inf) + config.FINGERPRINT_EVERY
        if not view.is_comparison_due(model, again=again):
            self._compared_at.setdefault(adapter, now)
            return None
        self._compared_at[adapter] = now
        return self._once((adapter, credential), lambda: self._evidence.compare(model, credential, again))

    async def check(self, root: str, *, after_a_fault: bool = False) -> bool:
        """Whether the server is up, by a report that is asked for now. `view` then shows that report."""
        began = time.monotonic()
        if await self._evidence.check(root, after_a_fault):
            self.checked_at[root] = max(self.checked_at[root], began)
        return root in self.view.servers and self.view.servers[root].is_up

    def next_check(self, root: str) -> asyncio.Task[None]:
        """A check that has not begun yet. Its time does not depend on who asks for it."""

        async def check() -> None:
            await asyncio.sleep(self.checked_at[root] + config.LABEL_CHECK_EVERY - time.monotonic())
            del self._tasks[root]  # Tokens that come during this check need another.
            await self.check(root)

        return self._tasks.get(root) or self._once(root, check)

    def _once(self, name: object, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Starts the work in the background, unless work of that name is under way."""

        async def run() -> None:
            await work()

        def forget(task: asyncio.Task[None]) -> None:
            if self._tasks.get(name) is task:
                del self._tasks[name]
            if not task.cancelled():
                task.exception()  # Only a request that waits for it has a use for its error.

        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(run())
            self._tasks[name].add_done_callback(forget)
        return self._tasks[name]


class Lease:
    """One request on one server, from its sending to `release`. Its tokens are of `version`.

    `is_labelled` says that the stream labels each token, and ends by itself where the label changes.
    """

    def __init__(self, leases: Leases, root: str, model: str | None, *, is_labelled: bool) -> None:
        self._leases = leases
        self._model = model or ""
        self.root = root
        self.version = leases.view.version_on(root, model)
        self._server = leases.view.servers[root]
        self.label = self._server.label
        self._is_labelled = is_labelled and self.label is not None
        self._can_change = self.label is not None or self._model in self._server.adapters
        """A vLLM that gives no label is not in development mode, and so has no route to update its model."""
        self.expects_silence = False
        """Whether its tokens come in chunks, so that a silence between two is no sign of an update."""
        self.count = 0
        """How many tokens were admitted."""
        self.sure = 0
        self.is_void = False
        """Whether the weights have changed under it. Its tokens after the first `sure` may be of either."""
        self._arrivals: deque[tuple[float, int]] = deque()
        self._last_arrival = -math.inf
        self._is_noted = False
        leases.open.add(self)

    @property
    def needs_checks(self) -> bool:
        """Whether only the server's reports can show that its weights have changed in mid-stream."""
        return self._can_change and not self._is_labelled

    @property
    def is_warned_of_updates(self) -> bool:
        """Whether we can expect to end the request ourselves before its weights change."""
        return not self._can_change or bool(self._server.updates_pass_us)

    def review(self) -> None:
        """Counts what the checks so far have made sure, and then looks at the newest view."""
        if not self.is_void and self.root in self._leases.view.servers:
            self._count_sure()
            was, now = self._server, self._leases.view.servers[self.root]
            has_new_adapter = now.adapters.get(self._model) not in (None, was.adapters.get(self._model))
            # A process that has died has drawn its tokens with the weights that it had.
            self.is_void = now.restarts == was.restarts and (now.surprises > was.surprises or has_new_adapter)
            if self.is_void and now.problem == OTHER_FINGERPRINT:  # It had other weights all along.
                self.sure = 0

    def _count_sure(self) -> None:
        checked_at = self._leases.checked_at[self.root]
        while self._arrivals and self._arrivals[0][0] <= checked_at:
            self.sure = self._arrivals.popleft()[1]

    async def admit(self, tokens: int) -> None:
        """Call it before recording tokens that have come. It raises if they may be of other weights."""
        now = time.monotonic()
        if now - self._last_arrival > config.LABEL_CHECK_SILENCE and not (
            self.expects_silence and self.count
        ):
            await self._leases.check(self.root)
            server = self._leases.view.servers.get(self.root)
            if not (self.count or (server and server.is_up and server.restarts == self._server.restarts)):
                raise TransientError(f"{self.root} may have restarted")
        self._raise_if_void()
        self.count += tokens
        self._arrivals.append((now, self.count))
        self._last_arrival = time.monotonic()
        self._count_sure()
        if self._is_labelled:
            self._arrivals.clear()
            self.sure = self.count
        elif self._arrivals and self._can_change:
            self._leases.next_check(self.root)

    def when_checked(self, note: Callable[[], None]) -> None:
        """Calls `note` after the next check, by when `sure` has the tokens that have come so far."""

        def after_check(_: object) -> None:
            self._is_noted = False
            if self in self._leases.open:
                self.review()
                note()

        if not self._is_noted:
            self._is_noted = True
            self._leases.next_check(self.root).add_done_callback(after_check)

    async def confirm(self) -> None:
        """Call it after recording the last tokens."""
        if not self.is_void:
            self._count_sure()
        if self.sure < self.count:
            if self._can_change:
                await asyncio.shield(self._leases.next_check(self.root))
            else:
                await self._leases.check(self.root)
            self._raise_if_void()

    def _raise_if_void(self) -> None:
        if self.is_void:
            raise WeightsChangedError(f"the weights of {self.root} have changed", self.sure)

    def release(self) -> None:
        self._leases.open.discard(self)
