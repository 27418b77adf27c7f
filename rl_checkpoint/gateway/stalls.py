"""Finds the inference servers that hold requests and make no progress, whatever their `/health` says.

`Fleet` runs the `StallDetector`. A token for any request is progress. But a request that is not streamed
shows no token until it ends, and a long prefill has none yet. So once a server has been silent for a while,
the detector *examines* it: a change in the server's own work counters is progress too, and so is the answer
to a small probe generation. That probe stays on a stalled server, and shows when it generates again.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass

from rl_checkpoint import config
from rl_checkpoint.gateway.replica_set import Activity
from rl_checkpoint.weights.watcher import Watcher

log = logging.getLogger("rl_checkpoint")

_EXAMINE_AFTER = 0.25
"""The fraction of the allowed silence after which a server is examined."""


@dataclass
class _Silence:
    """The time since one server last made progress."""

    progress: tuple[int, int]
    """The server's count of restarts and its count of tokens when the silence began."""
    seconds: float = 0.0
    """For how long the server has held requests since then, outside a pause."""
    examination: asyncio.Task[None] | None = None


class StallDetector:
    """Marks servers as stalled, and as recovered, in the watcher's tracker.

    Call `tick` every `interval` seconds, and `close` at the end.

    Attributes:
        stalls: How many stalls it has found.
    """

    def __init__(self, watcher: Watcher, stall_seconds: float) -> None:
        self._watcher = watcher
        self._tracker = watcher.tracker
        self._stall_seconds = stall_seconds
        self.interval = min(config.STALL_CHECK_EVERY, stall_seconds / 10)
        self._silences: dict[str, _Silence] = {}
        self._ticked_at = time.monotonic()
        self._has_requests = False
        """Whether any request was running or waiting at the last tick."""
        self.stalls = 0

    def close(self) -> None:
        """Cancels the running examinations."""
        for root in list(self._silences):
            self._end_silence(root)

    async def tick(self, activity: Activity, overdue: Collection[str]) -> None:
        """Adds the time since the last tick to each busy server's silence, and publishes any change.

        Args:
            activity: The requests and tokens of all replicas on each server.
            overdue: The servers that owe the answer to a poll or an admin request, which no pause excuses.
        """
        tracker = self._tracker
        now = time.monotonic()
        # If this process itself has stood still, the servers' tokens may lie unread, so that time is capped.
        elapsed = min(now - self._ticked_at, 2 * self.interval)
        self._ticked_at = now
        busy = {*activity.requests, *self._watcher.being_compared}
        self._has_requests = bool(activity.waiting or busy)
        for root in self._silences.keys() - tracker.servers.keys():
            self._end_silence(root)
        has_stalled = False
        has_recovered = False
        for root, server in tracker.servers.items():
            progress = (server.restarts, activity.tokens.get(root, 0))
            silence = self._silences.setdefault(root, _Silence(progress))
            if progress != silence.progress or (silence.examination and silence.examination.done()):
                self._end_silence(root)
                if server.is_stalled:
                    log.warning("%s generates again", root)
                has_recovered |= server.is_stalled or server.says_paused
                server.is_stalled = False
                server.says_paused = False
                self._silences[root] = _Silence(progress)
                continue
            is_excused = server.is_paused or tracker.is_updating or not server.is_up
            if root in overdue or (root in busy and not is_excused):
                silence.seconds += elapsed
            needs_examination = silence.seconds >= _EXAMINE_AFTER * self._stall_seconds or server.says_paused
            if needs_examination and not silence.examination:
                silence.examination = asyncio.create_task(self._examine(root))
            if silence.seconds >= self._stall_seconds and not server.is_stalled:
                log.warning(
                    "%s is stalled: it holds requests, and has been silent for %g s",
                    root,
                    self._stall_seconds,
                )
                server.is_stalled = True
                has_stalled = True
                self.stalls += 1
        if has_stalled or has_recovered:
            await self._watcher.publish()
        if has_stalled:
            await self._watcher.stop_comparing()

    def _end_silence(self, root: str) -> None:
        if examination := self._silences.pop(root).examination:
            examination.cancel()

    async def _examine(self, root: str) -> None:
        """Returns once the server has shown progress, or its pause has ended."""
        server = self._tracker.servers[root]
        watcher = self._watcher
        probe: asyncio.Task[bool | None] | None = None
        first_counters = None
        has_probed_since_stall = False
        try:
            while True:
                was_paused = server.says_paused
                counters, _ = await asyncio.gather(watcher.work_done(root), watcher.ask_if_paused(root))
                if first_counters is None:
                    first_counters = counters
                has_worked = counters is not None and counters != first_counters
                if has_worked or (was_paused and not server.says_paused):
                    return
                # A probe would crash a server that was put to sleep. So probes are sent only while clients
                # send requests too, except for one after the stall, which will show the recovery.
                is_due = self._has_requests or (server.is_stalled and not has_probed_since_stall)
                if probe is None and is_due and not (server.is_paused or self._tracker.is_updating):
                    probe = asyncio.create_task(watcher.probe(root))
                if probe and server.is_stalled:
                    has_probed_since_stall = True
                if probe is None or probe.done():
                    await asyncio.sleep(self.interval)
                else:
                    await asyncio.wait([probe], timeout=self.interval)
                if probe and probe.done():
                    if probe.result():
                        return
                    if probe.result() is False:  # The probe has failed, so another is sent.
                        probe = None
                        await asyncio.sleep(self.interval)
                    elif server.is_stalled:
                        # The server refuses probes, so only a client's request can show that it is back.
                        await asyncio.sleep(self._stall_seconds)
                        return
        finally:
            if probe:
                probe.cancel()
