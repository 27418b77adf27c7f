"""Gathers the evidence for a `Tracker`: it polls the servers, and takes their fingerprints."""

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
from rl_checkpoint.weights.view import OTHER_FINGERPRINT, Server, View
from rl_checkpoint.wire import probes
from rl_checkpoint.wire.client import Client, RefusedError, open_session
from rl_checkpoint.wire.monitor import Monitor
from rl_checkpoint.wire.streams import SGLANG, VLLM

T = TypeVar("T")

log = logging.getLogger("rl_checkpoint")

_TRY_AGAIN = "its probe was cut off"


class Watcher:
    """Use it from one event loop, and `close` it. `show` hands each new view to whoever sends requests."""

    def __init__(
        self, tracker: Tracker, show: Callable[[View], Awaitable[None]], credential: str = ""
    ) -> None:
        self.tracker = tracker
        self.session = open_session()
        self._show = show
        self._credential = credential
        """The last Authorization header that the servers took. Some of their pages need one."""
        self._monitors: dict[str, Monitor] = {}
        self._asking: dict[str, asyncio.Lock] = {}
        self._next_check: dict[tuple[str, bool], asyncio.Task[bool]] = {}
        self._comparing = asyncio.Lock()
        self._comparison: asyncio.Task[None] | None = None
        self._tasks: dict[str, set[asyncio.Task[Any]]] = {}
        """What is under way for each server."""
        self._probes: dict[asyncio.Task[Any], Server] = {}
        self.overdue: Counter[str] = Counter()
        """The servers whose report somebody has been waiting for too long."""
        self.being_compared: Collection[str] = ()
        """The servers for which the comparison that is under way may be waiting."""
        self._failed: set[str] = set()
        """The servers whose last probe was cut off."""
        self.why_down: dict[str, str] = {}

    @property
    def kinds(self) -> set[str | None]:
        return {monitor.listing.kind for monitor in self._monitors.values()}

    async def start(self) -> None:
        for root in self.tracker.servers:
            self._watch(root)
        await self.publish()
        await self.check_all()

    def add(self, root: str) -> None:
        self.tracker.add(root)
        self._watch(root)

    def _watch(self, root: str) -> None:
        self._monitors[root] = Monitor(self.session, root)
        self._asking[root] = asyncio.Lock()
        self._tasks[root] = set()
        self._start(root, self._poll(root))

    def _start(self, root: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks[root].add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks[root].discard)
        return task

    async def remove(self, root: str) -> None:
        del self.tracker.servers[root]
        self.why_down.pop(root, None)
        if self._comparison:
            self._comparison.cancel()
        await asyncio.gather(self._stop_watching(root), self.publish())

    def _stop_watching(self, root: str) -> Awaitable[object]:
        for task in (tasks := self._tasks.pop(root)):
            task.cancel()
        del self._asking[root]
        self._next_check = {name: task for name, task in self._next_check.items() if name[0] != root}
        ending = [asyncio.wait(tasks, timeout=config.GRACE)] if tasks else []
        return asyncio.gather(*ending, self._monitors.pop(root).close())

    async def close(self) -> None:
        await self.stop_probing()
        await asyncio.gather(*map(self._stop_watching, list(self._monitors)))
        await self.session.close()

    async def publish(self) -> None:
        await self._show(self.tracker.view())

    async def _poll(self, root: str) -> None:
        while True:
            is_up = self.tracker.servers[root].is_up
            pause = asyncio.sleep(config.UPSTREAM_POLL_UP if is_up else config.UPSTREAM_POLL_DOWN)
            await asyncio.gather(self.check(root), pause)

    async def check_all(self, roots: Iterable[str] | None = None) -> None:
        """A server that is down or stalled may not answer for long, so it is waited for only briefly."""

        async def check(root: str) -> None:
            checking, waits = asyncio.create_task(self.check(root)), 0
            try:
                while not (await asyncio.wait([checking], timeout=config.GRACE))[0]:
                    if root in self.why_down or (root in servers and servers[root].is_stalled):
                        return
                    waits += 1
                    self.overdue[root] += 1
                checking.result()
            finally:
                checking.cancel()
                if waits:
                    self.overdue -= Counter({root: waits})

        servers = self.tracker.servers
        await asyncio.gather(*map(check, self._monitors if roots is None else roots))

    async def check(self, root: str, after_a_fault: bool = False) -> bool:
        """Gets a report that is asked for after this call, and publishes what it has changed.

        Returns whether the server has answered in full. Callers that wait together share one report.
        """
        if root not in self._monitors:
            return False
        if (task := self._next_check.get((root, after_a_fault))) is None:
            task = self._next_check[root, after_a_fault] = self._start(root, self._check(root, after_a_fault))
        await asyncio.wait([task])
        return not task.cancelled() and task.result()

    async def _check(self, root: str, after_a_fault: bool) -> bool:
        async with self._asking[root]:
            del self._next_check[root, after_a_fault]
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

    async def work_done(self, root: str) -> object:
        """A value that changes while the server computes, or None if it gives none."""
        return await self._monitors[root].work_done(self._credential) if root in self._monitors else None

    async def ask_if_paused(self, root: str) -> None:
        """Finds a pause that went around us, or its end. A trainer pauses all servers, so all are asked."""

        async def has_changed(root: str) -> bool:
            if (server := self.tracker.servers.get(root)) is None:
                return False
            is_paused = await self._monitors[root].is_paused(self._credential)
            if is_paused is None or (is_paused and not server.opened) == server.says_paused:
                return False
            if is_paused and root == first:
                await asyncio.gather(*map(has_changed, self._monitors.keys() - {first}))
            server.says_paused = is_paused
            return True

        if await has_changed(first := root):
            await self.publish()

    async def probe(self, root: str) -> bool | None:
        """Has the server generate a few tokens. Returns whether it has, or None if it refuses such probes.

        A request would crash a server that sleeps. So call this only while requests are being sent.
        """
        if root not in self._monitors or self.tracker.is_updating or self.tracker.servers[root].is_paused:
            return False
        listing, client = self._monitors[root].listing, Client(self.session, root, self._credential)
        model = None if listing.kind == SGLANG else listing.base
        probe = self._start(root, probes.draw(client, str(listing.kind), model, config.TRIAL_TOKENS, 0))
        self._probes[probe] = self.tracker.servers[root]
        try:
            await asyncio.wait([probe])
        finally:
            del self._probes[probe]
            probe.cancel()
        if probe.cancelled() or isinstance(probe.exception(), TransientError):
            return False
        return None if probe.exception() else True

    async def compare(self, model: str | None, credential: str, again: bool = False) -> None:
        """Compares the fingerprints of the servers that have not been compared, or with `again` of all.

        A request would crash a server that sleeps. So call this only for a request that is about to be sent.
        It raises `RefusedError` if the servers do not take the credential.
        """
        async with self._comparing:
            if self.tracker.view().is_comparison_due(model, again=again):
                comparison = self._comparison = asyncio.create_task(self._compare(model, credential, again))
                comparison.add_done_callback(lambda _: setattr(self, "being_compared", ()))
                await asyncio.wait([comparison])
                if not comparison.cancelled():
                    comparison.result()

    async def stop_probing(self) -> None:
        """A server cannot flush its cache or sleep while it holds a probe. Only a stalled one keeps it."""
        probes = [probe for probe, server in self._probes.items() if not server.is_stalled]
        await _stop([self._comparison, *probes])

    async def stop_comparing(self) -> None:
        """A comparison that waits for a stalled server would keep a new one from serving."""
        await _stop([self._comparison])

    async def _compare(self, model: str | None, credential: str, again: bool) -> None:
        tracker = self.tracker
        if tracker.view().locked():
            await self._unlock(credential)
        credential = self._credential or credential
        timeout = config.FINGERPRINT_TIMEOUT * (4 if again else 1)
        before = tracker.view()
        adapter = before.adapter_of(model)
        newest = [
            root
            for root, server in before.servers.items()
            if server.is_up and not (server.is_locked or server.is_stalled or server.is_paused)
            if server.problem in (None, OTHER_FINGERPRINT)
            if server.version == before.versions.version
        ]
        self.being_compared = set(newest)
        roots = [root for root in newest if again or adapter not in before.servers[root].compared]
        found = await self._fingerprints(roots, adapter, credential, timeout, with_noise=False)
        if not tracker.all_agree(adapter, [each for each in found.values() if not isinstance(each, str)]):
            found = await self._fingerprints(newest, adapter, credential, timeout, with_noise=True)
        found |= dict.fromkeys(
            set(before.uncompared(model)) - set(newest), "it has an older version, or another key"
        )
        await self.check_all()  # A result counts only if nothing has changed meanwhile.
        if tracker.versions.version == before.versions.version:
            for root, was in before.servers.items():
                now = tracker.servers[root]
                has_changed = (now.restarts, now.surprises) != (was.restarts, was.surprises)
                if has_changed or not now.is_up or found.get(root) == _TRY_AGAIN:
                    found.pop(root, None)
            tracker.compared(adapter, found)
            await self.publish()

    async def _unlock(self, credential: str) -> None:
        locked, before = self.tracker.view().locked(), self._credential
        self._credential = credential
        await asyncio.gather(*map(self.check, locked))
        if self.tracker.view().locked() == locked:
            self._credential = before
            raise RefusedError("the server does not take this key", 401)

    async def _fingerprints(
        self, roots: list[str], adapter: str, credential: str, timeout: float, *, with_noise: bool
    ) -> dict[str, Fingerprint | str]:
        """All take the same probe. If there is none yet, the first server that can score draws it."""
        like = self.tracker.fingerprints.get(adapter, self.tracker.template)

        async def take(root: str, like: Fingerprint | None) -> Fingerprint | str:
            """A server's fingerprint, or the reason why it has none."""
            has_failed = root in self._failed
            self._failed.discard(root)
            try:
                async with asyncio.timeout(timeout):
                    return await self._fingerprint(root, like, adapter, credential, with_noise=with_noise)
            except TimeoutError:
                return f"it has not scored the probe within {timeout:.0f} s"
            except (EngineError, ValueError) as error:
                # A trainer may have aborted all requests to put the server to sleep, so no probe follows.
                if isinstance(error, TransientError) and not has_failed:
                    self._failed.add(root)
                    return _TRY_AGAIN
                return f"it cannot score: {error}"

        found: dict[str, Fingerprint | str] = {}
        if like is None and roots:
            found[roots[0]] = first = await take(roots[0], None)
            like = None if isinstance(first, str) else first
        rest = [root for root in roots if root not in found]
        found |= zip(rest, await asyncio.gather(*(take(root, like) for root in rest)), strict=True)
        drawn = next((each for each in found.values() if not isinstance(each, str)), None)
        self.tracker.template = self.tracker.template or drawn
        return found

    async def _fingerprint(
        self, root: str, like: Fingerprint | None, adapter: str, credential: str, *, with_noise: bool
    ) -> Fingerprint:
        if why := self._monitors[root].why_not_scored():
            raise EngineError(why)
        listing = self._monitors[root].listing
        kind, model = str(listing.kind), adapter or (listing.base if listing.kind == VLLM else None)
        client = Client(self.session, root, credential)
        draw, score = partial(probes.draw, client, kind, model), partial(probes.score, client, kind, model)
        # A model with a smaller vocabulary refuses the probe, and scores its own.
        with suppress(RefusedError):
            if like is not None:
                noise = (await Fingerprint.drawn(draw, score)).noise if with_noise else like.noise
                return (await like.retaken(score))._replace(noise=noise)
        return await Fingerprint.drawn(draw, score)


async def _stop(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    if stopping := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(stopping, timeout=config.GRACE)
