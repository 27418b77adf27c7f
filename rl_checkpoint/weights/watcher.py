"""Gathers the evidence for a `Tracker`: it polls the servers, and takes their fingerprints."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from rl_checkpoint import config
from rl_checkpoint.errors import EngineError, TransientError
from rl_checkpoint.format.fingerprint import Fingerprint
from rl_checkpoint.weights.tracker import Tracker
from rl_checkpoint.weights.view import OTHER_FINGERPRINT, View
from rl_checkpoint.wire import probes
from rl_checkpoint.wire.client import Client, RefusedError, open_session
from rl_checkpoint.wire.monitor import Monitor
from rl_checkpoint.wire.streams import VLLM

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
        self._monitors = {root: Monitor(self.session, root) for root in tracker.servers}
        self._asking = {root: asyncio.Lock() for root in tracker.servers}
        self._next_check: dict[tuple[str, bool], asyncio.Task[bool]] = {}
        self._comparing = asyncio.Lock()
        self._comparison: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[bool] | asyncio.Task[None]] = set()
        self._failed: set[str] = set()
        """The servers whose last probe was cut off."""
        self.why_down: dict[str, str] = {}

    @property
    def kinds(self) -> set[str | None]:
        return {monitor.listing.kind for monitor in self._monitors.values()}

    async def start(self) -> None:
        await self.publish()
        await self.check_all()
        self._tasks |= {asyncio.create_task(self._poll(root)) for root in self._monitors}

    async def close(self) -> None:
        await self.stop_probing()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(self.session.close(), *(monitor.close() for monitor in self._monitors.values()))

    async def publish(self) -> None:
        await self._show(self.tracker.view())

    async def _poll(self, root: str) -> None:
        while True:
            is_up = self.tracker.servers[root].is_up
            pause = asyncio.sleep(config.UPSTREAM_POLL_UP if is_up else config.UPSTREAM_POLL_DOWN)
            await asyncio.gather(self.check(root), pause)

    async def check_all(self) -> None:
        """A server that was down may not answer for long, so it is waited for only briefly."""

        async def check(root: str) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(config.GRACE if root in self.why_down else None):
                    await self.check(root)

        await asyncio.gather(*map(check, self._monitors))

    async def check(self, root: str, after_a_fault: bool = False) -> bool:
        """Gets a report that is asked for after this call, and publishes what it has changed.

        Returns whether the server has answered in full. Callers that wait together share one report.
        """
        if (task := self._next_check.get((root, after_a_fault))) is None:
            task = self._next_check[root, after_a_fault] = asyncio.create_task(
                self._check(root, after_a_fault)
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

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

    async def compare(self, model: str | None, credential: str, again: bool = False) -> None:
        """Compares the fingerprints of the servers that have not been compared, or with `again` of all.

        A request would crash a server that sleeps. So call this only for a request that is about to be sent.
        It raises `RefusedError` if the servers do not take the credential.
        """
        async with self._comparing:
            if self.tracker.view().is_comparison_due(model, again=again):
                comparison = self._comparison = asyncio.create_task(self._compare(model, credential, again))
                await asyncio.wait([comparison])
                if not comparison.cancelled():
                    comparison.result()

    async def stop_probing(self) -> None:
        """A server cannot flush its cache, or go to sleep, while it holds a probe."""
        if self._comparison and self._comparison.cancel():
            await asyncio.wait([self._comparison], timeout=config.GRACE)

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
            if server.is_up and not server.is_locked and server.problem in (None, OTHER_FINGERPRINT)
            if server.version == before.versions.version
        ]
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
