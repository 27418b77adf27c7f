"""Does the I/O for a `Tracker`: it polls the servers for reports, and takes their fingerprints.

The gateway has one watcher for all its servers, and an engine that talks to a server has its own.

A *report* is what a server says of itself, such as its start time and its label for its weights. A *probe* is
a request of our own that makes the server generate or score tokens, as a fingerprint needs.

Invariant: the watcher polls only for reports, and sends no probe unless it is asked to. A trainer may have
put a server to sleep without telling us, and a probe would then crash it. So callers ask for probes when a
request of the user's is about to be sent anyway.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError, TransientError
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.view import OTHER_FINGERPRINT, ServerState, View
from rl_checkpoint.wire import probes
from rl_checkpoint.wire.client import RefusedError, ServerClient, open_session
from rl_checkpoint.wire.monitor import Monitor
from rl_checkpoint.wire.streams import SGLANG, VLLM

T = TypeVar("T")

log = logging.getLogger("rl_checkpoint")

_TRY_AGAIN = "its probe was cut off"
"""Stands for a fingerprint that is not judged, and is taken again beside the next request."""


class Watcher:
    """Watches the tracker's servers from `start` until `close`. Use it from one event loop.

    Args:
        tracker: The state machine that gets the evidence.
        show: Hands each new view to the code that sends requests.
        credential: The Authorization header for the servers, if it is known before the first request.
    """

    def __init__(
        self, tracker: Tracker, show: Callable[[View], Awaitable[None]], credential: str = ""
    ) -> None:
        self.tracker = tracker
        self.session = open_session()
        self._show = show
        self._credential = credential
        """The last Authorization header that the servers took. Some of their status pages need one."""
        self._monitors: dict[str, Monitor] = {}
        self._report_locks: dict[str, asyncio.Lock] = {}
        """Each server is asked for one report at a time."""
        self._queued_checks: dict[tuple[str, bool], asyncio.Task[bool]] = {}
        """The checks that have not sent their request yet, by root and `after_a_fault`."""
        self._comparison_lock = asyncio.Lock()
        self._comparison: asyncio.Task[None] | None = None
        self._tasks: dict[str, set[asyncio.Task[Any]]] = {}
        """The tasks that are under way for each server. They are cancelled when it is removed."""
        self._running_probes: dict[asyncio.Task[Any], ServerState] = {}
        self.overdue: Counter[str] = Counter()
        """The servers whose report `check_all` has been awaiting for long, which may mean a stall."""
        self.being_compared: Collection[str] = ()
        """The servers for which the comparison that is under way may be waiting."""
        self._cut_off: set[str] = set()
        """The servers whose last fingerprint was cut off."""
        self.why_down: dict[str, str] = {}
        """The last error of each server that is down."""

    @property
    def kinds(self) -> set[str | None]:
        """Which engines the servers run. None stands for one that is not known."""
        return {monitor.listing.kind for monitor in self._monitors.values()}

    async def start(self) -> None:
        """Begins to poll the servers, and waits for their first reports."""
        for root in self.tracker.servers:
            self._start_watching(root)
        await self.publish()
        await self.check_all()

    def add(self, root: str) -> None:
        """Adds a server to the tracker, and begins to poll it."""
        self.tracker.add(root)
        self._start_watching(root)

    async def remove(self, root: str) -> None:
        """Removes a server from the tracker, and cancels all that waits for it."""
        del self.tracker.servers[root]
        self.why_down.pop(root, None)
        if self._comparison:
            self._comparison.cancel()
        await asyncio.gather(self._stop_watching(root), self.publish())

    async def close(self) -> None:
        """Stops all polls and probes, and closes the connections."""
        await self.stop_probing()
        await asyncio.gather(*map(self._stop_watching, list(self._monitors)))
        await self.session.close()

    async def publish(self) -> None:
        """Shows a new view. Call it after changing the tracker."""
        await self._show(self.tracker.view())

    def _start_watching(self, root: str) -> None:
        self._monitors[root] = Monitor(self.session, root)
        self._report_locks[root] = asyncio.Lock()
        self._tasks[root] = set()
        self._start_task(root, self._poll(root))

    def _start_task(self, root: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[root].add(task)
        task.add_done_callback(self._tasks[root].discard)
        return task

    def _stop_watching(self, root: str) -> Awaitable[object]:
        """Forgets the server at once. The result can be awaited for its tasks and connection to end."""
        tasks = self._tasks.pop(root)
        for task in tasks:
            task.cancel()
        del self._report_locks[root]
        for after_a_fault in (False, True):
            self._queued_checks.pop((root, after_a_fault), None)
        ending = [asyncio.wait(tasks, timeout=config.GRACE)] if tasks else []
        return asyncio.gather(*ending, self._monitors.pop(root).close())

    # Reports

    async def _poll(self, root: str) -> None:
        while True:
            is_up = self.tracker.servers[root].is_up
            pause = asyncio.sleep(config.UPSTREAM_POLL_UP if is_up else config.UPSTREAM_POLL_DOWN)
            await asyncio.gather(self.check(root), pause)

    async def check_all(self, roots: Iterable[str] | None = None) -> None:
        """Checks these servers, or all. One that is down or stalled is awaited only briefly."""
        servers = self.tracker.servers

        async def check(root: str) -> None:
            checking = asyncio.create_task(self.check(root))
            timeouts = 0
            try:
                while True:
                    done, _ = await asyncio.wait([checking], timeout=config.GRACE)
                    if done:
                        checking.result()
                        return
                    if root in self.why_down or (root in servers and servers[root].is_stalled):
                        return
                    timeouts += 1
                    self.overdue[root] += 1
            finally:
                checking.cancel()
                if timeouts:
                    self.overdue -= Counter({root: timeouts})

        await asyncio.gather(*map(check, self._monitors if roots is None else roots))

    async def check(self, root: str, after_a_fault: bool = False) -> bool:
        """Gets a report that is asked for after this call, and publishes what it has changed.

        Returns whether the server has answered in full. Callers that wait together share one report.
        `after_a_fault` says that a request to this server has just failed.
        """
        if root not in self._monitors:
            return False
        task = self._queued_checks.get((root, after_a_fault))
        if task is None:
            task = self._start_task(root, self._check(root, after_a_fault))
            self._queued_checks[root, after_a_fault] = task
        await asyncio.wait([task])
        return not task.cancelled() and task.result()

    async def _check(self, root: str, after_a_fault: bool) -> bool:
        async with self._report_locks[root]:
            del self._queued_checks[root, after_a_fault]  # Later callers need a later report.
            try:
                report = await self._monitors[root].report(self._credential, after_a_fault=after_a_fault)
                if self.why_down.pop(root, None):
                    log.warning("%s is up", root)
            except TransientError as error:
                report = None
                if root not in self.why_down:
                    log.warning("%s is down: %s", root, error)
                self.why_down[root] = str(error)
            if self.tracker.observed(root, report):
                await self.publish()
            return report is not None and report.is_complete

    # Telling a stalled server from a busy or paused one

    async def work_done(self, root: str) -> object:
        """A value that changes while the server computes, or None if the server gives none."""
        return await self._monitors[root].work_done(self._credential) if root in self._monitors else None

    async def ask_if_paused(self, root: str) -> None:
        """Asks the server whether it is in a pause that bypassed us, and publishes any change.

        A trainer pauses all its servers, so if this one has newly paused, the others are asked too.
        """

        async def refresh(asked: str) -> bool:
            """Updates one server's `says_paused`, and returns whether there was news."""
            if (server := self.tracker.servers.get(asked)) is None:
                return False
            is_paused = await self._monitors[asked].is_paused(self._credential)
            if is_paused is None:
                return False
            has_bypassed_us = is_paused and not server.opened
            if has_bypassed_us == server.says_paused:
                return False
            if is_paused and asked == root:
                await asyncio.gather(*map(refresh, self._monitors.keys() - {root}))
            server.says_paused = is_paused
            return True

        if await refresh(root):
            await self.publish()

    async def probe(self, root: str) -> bool | None:
        """Has the server generate a few tokens. Returns whether it did, or None if it refuses such probes.

        A probe would crash a server that sleeps, so call this only while the user's requests are being sent.
        """
        if root not in self._monitors or self.tracker.is_updating or self.tracker.servers[root].is_paused:
            return False
        listing = self._monitors[root].listing
        client = ServerClient(self.session, root, self._credential)
        model = None if listing.kind == SGLANG else listing.base
        probe = self._start_task(root, probes.draw(client, str(listing.kind), model, config.TRIAL_TOKENS, 0))
        self._running_probes[probe] = self.tracker.servers[root]
        try:
            await asyncio.wait([probe])
        finally:
            del self._running_probes[probe]
            probe.cancel()
        if probe.cancelled() or isinstance(probe.exception(), TransientError):
            return False
        return None if probe.exception() else True

    async def stop_probing(self) -> None:
        """Cancels the comparison and the probes, since a busy server cannot flush its cache or sleep.

        A stalled server keeps its probe, whose answer would show that it has recovered.
        """
        probes = [probe for probe, server in self._running_probes.items() if not server.is_stalled]
        await _cancel([self._comparison, *probes])

    # Fingerprints

    async def compare(self, model: str | None, credential: str, again: bool = False) -> None:
        """Takes and judges the fingerprints of the servers that have had no check, or with `again` of all.

        A probe would crash a server that sleeps, so call this only for a request that is about to be sent.
        Raises `RefusedError` if the servers want an API key, and do not take that request's `credential`.
        """
        async with self._comparison_lock:
            if self.tracker.view().is_comparison_due(model, again=again):
                comparison = asyncio.create_task(self._compare(model, credential, again))
                comparison.add_done_callback(lambda _: setattr(self, "being_compared", ()))
                self._comparison = comparison
                await asyncio.wait([comparison])
                if not comparison.cancelled():
                    comparison.result()

    async def stop_comparing(self) -> None:
        """Cancels the comparison. If it waits for a stalled server, it keeps a new one from serving."""
        await _cancel([self._comparison])

    async def _compare(self, model: str | None, credential: str, again: bool) -> None:
        tracker = self.tracker
        if tracker.view().locked():
            await self._unlock(credential)
        credential = self._credential or credential
        # No request waits for a periodic comparison, so a busy server can be given more time for it.
        timeout = config.FINGERPRINT_TIMEOUT * (4 if again else 1)
        before = tracker.view()
        adapter = before.adapter_of(model)
        comparable = [
            root
            for root, server in before.servers.items()
            if server.is_up and not (server.is_locked or server.is_stalled or server.is_paused)
            if server.problem in (None, OTHER_FINGERPRINT)
            if server.version == before.versions.version
        ]
        self.being_compared = set(comparable)
        due = [root for root in comparable if again or adapter not in before.servers[root].compared]
        found = await self._take_fingerprints(due, adapter, credential, timeout, with_noise=False)
        if not tracker.all_agree(adapter, _successes(found.values())):
            # Before a server is taken out of service, all are asked, and each one's own noise is measured.
            found = await self._take_fingerprints(comparable, adapter, credential, timeout, with_noise=True)
        skipped = set(before.uncompared(model)) - set(comparable)
        found |= dict.fromkeys(skipped, "it has an older version, or another key")

        await self.check_all()  # A fingerprint counts only if its server has not changed meanwhile.
        if tracker.versions.version == before.versions.version:
            for root, earlier in before.servers.items():
                server = tracker.servers[root]
                has_changed = (
                    server.restarts != earlier.restarts
                    or server.unexpected_updates != earlier.unexpected_updates
                )
                if has_changed or not server.is_up or found.get(root) == _TRY_AGAIN:
                    found.pop(root, None)
            tracker.compared(adapter, found)
            await self.publish()

    async def _unlock(self, credential: str) -> None:
        """Tries a request's key on the locked servers, and keeps it for later reports if any takes it."""
        locked = self.tracker.view().locked()
        previous = self._credential
        self._credential = credential
        await asyncio.gather(*map(self.check, locked))
        if self.tracker.view().locked() == locked:
            self._credential = previous
            raise RefusedError("the server does not take this key", 401)

    async def _take_fingerprints(
        self, roots: list[str], adapter: str, credential: str, timeout: float, *, with_noise: bool
    ) -> dict[str, Fingerprint | str]:
        """Each server's fingerprint, or the reason why it has none.

        All score the same probe. If there is none yet, the first server generates it.
        """

        async def take(root: str, like: Fingerprint | None) -> Fingerprint | str:
            was_cut_off = root in self._cut_off
            self._cut_off.discard(root)
            try:
                async with asyncio.timeout(timeout):
                    return await self._fingerprint(root, like, adapter, credential, with_noise=with_noise)
            except TimeoutError:
                return f"it has not scored the probe within {timeout:.0f} s"
            except (EngineError, ValueError) as error:
                # A trainer may have aborted all requests to put the server to sleep, so we do not retry now.
                if isinstance(error, TransientError) and not was_cut_off:
                    self._cut_off.add(root)
                    return _TRY_AGAIN
                return f"it cannot score: {error}"

        like = self.tracker.fingerprints.get(adapter, self.tracker.template)
        found: dict[str, Fingerprint | str] = {}
        if like is None and roots:
            first = await take(roots[0], None)
            found[roots[0]] = first
            like = None if isinstance(first, str) else first
        rest = [root for root in roots if root not in found]
        found |= zip(rest, await asyncio.gather(*(take(root, like) for root in rest)), strict=True)
        self.tracker.template = self.tracker.template or next(iter(_successes(found.values())), None)
        return found

    async def _fingerprint(
        self, root: str, like: Fingerprint | None, adapter: str, credential: str, *, with_noise: bool
    ) -> Fingerprint:
        """One server's fingerprint, on the probe of `like` if there is one, and else on a new probe."""
        if why := self._monitors[root].why_not_scored():
            raise EngineError(why)
        listing = self._monitors[root].listing
        model = adapter or (listing.base if listing.kind == VLLM else None)
        client = ServerClient(self.session, root, credential)
        draw = partial(probes.draw, client, str(listing.kind), model)
        score = partial(probes.score, client, str(listing.kind), model)
        if like is not None:
            # A model with a smaller vocabulary refuses the probe's token ids, and then scores its own.
            with suppress(RefusedError):
                noise = (await Fingerprint.drawn(draw, score)).noise if with_noise else like.noise
                return (await like.retaken(score))._replace(noise=noise)
        return await Fingerprint.drawn(draw, score)


def _successes(results: Iterable[Fingerprint | str]) -> list[Fingerprint]:
    return [result for result in results if not isinstance(result, str)]


async def _cancel(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    """Cancels the tasks, and waits briefly for them to end."""
    if cancelled := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(cancelled, timeout=config.GRACE)
