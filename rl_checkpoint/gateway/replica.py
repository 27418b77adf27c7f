"""A replica: it serves recorded requests, and holds their calls in its capture.

Invariant: every call that a request claims is settled with the control, however the request ends.
"""

import asyncio
import dataclasses
import hashlib
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from typing import Any

import numpy as np

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.gateway import storage
from rl_checkpoint.gateway.answers import AnswerError, refusal
from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.entries import CONTINUED, WHOLE, Entry, Extent, narrowed
from rl_checkpoint.gateway.generation import Generation
from rl_checkpoint.gateway.index import Ending, IdempotencyKey, Lookup
from rl_checkpoint.gateway.kept_calls import Claimed
from rl_checkpoint.gateway.members import Activity, Interruption, Inventory
from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.packs import Pack, pack_of
from rl_checkpoint.gateway.routes.exchange import Exchange, Recorded
from rl_checkpoint.gateway.routes.whole import Whole
from rl_checkpoint.gateway.sample import ContinuedSample, Sample
from rl_checkpoint.gateway.settings import MAX_RUNNING, Settings
from rl_checkpoint.gateway.stored_reply import cut_back, pieces_of
from rl_checkpoint.gateway.traits import Traits
from rl_checkpoint.gateway.upstreams import Upstreams
from rl_checkpoint.gateway.whole_sample import WholeSample
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire import vllm_chat
from rl_checkpoint.wire.client import encoded
from rl_checkpoint.wire.streams import Piece, relabelled


class Replica:
    """`control` may be a proxy of the control's actor. It calls the methods from `show` on."""

    def __init__(self, capture: Capture, settings: Settings, control: Control) -> None:
        self._capture, self._settings = capture, settings
        self.control, self.fleet = control, control.fleet
        self._calls = control.calls
        self.counts: Counter[tuple[str, str]] = Counter()
        self.upstreams = Upstreams(capture.name, self.fleet, self.counts)
        self._running: dict[str, Sample] = {}
        self._generations: dict[str, Generation] = {}
        """That of each running call."""
        self._labels: dict[int, str] = {}
        """The label that the servers last had after each number of updates."""
        self._wanted = 0
        self.is_closing = False
        """While it is set, a connection that breaks was not given up by its client."""
        self._settling: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        """It wakes the calls that wait for a lost step."""
        self._progress: object = None
        self._step_deadline = 0.0
        """When calls stop waiting, if the trainer stays at `_progress`. Those that come later share it."""

    def _hash(self, *parts: Any) -> "hashlib.blake2b":
        return hashlib.blake2b(encoded(parts, "sorted"), digest_size=16, key=self._salt)

    def _lookups(self, exchange: Recorded) -> tuple[list[Lookup], IdempotencyKey | None]:
        versions, credential, lookups = self.upstreams.view.versions, exchange.caller.owner, []
        form = WHOLE if isinstance(exchange, Whole) else CONTINUED
        # The `openai` and `anthropic` clients count their tries in this header.
        is_retry = exchange.caller.header("x-stainless-retry-count") not in ("", "0")
        for spec in exchange.specs:
            key = self._hash(exchange.path, credential, versions.without_suffix(spec.model), spec.settings)
            key.update(spec.ids.tobytes())
            lookups.append(
                Lookup(key.hexdigest(), narrowed(spec.seed), versions.version_of(spec.model), form, is_retry)
            )
        if not (name := exchange.caller.header("idempotency-key")):
            return lookups, None
        return lookups, IdempotencyKey(
            self._hash(name, credential).hexdigest(), self._hash(exchange.path, exchange.body).hexdigest()
        )

    @asynccontextmanager
    async def generating(self, exchange: Recorded) -> AsyncGenerator[Generation, None]:
        """Claims a call for each sample, and generates them until the block ends."""
        # No stored token is given out before the upstreams' weights are known to be those that drew it.
        for model in {spec.model for spec in exchange.specs}:
            await self.upstreams.serving(model, exchange.caller.credential)
        if self._wanted + len(exchange.specs) > MAX_RUNNING:
            raise refusal(429, f"the gateway is generating its limit of {MAX_RUNNING:,} calls")
        generation = Generation(self.upstreams, self._calls)
        claiming = asyncio.create_task(self._claim(exchange, generation, *self._lookups(exchange)))
        self._wanted += len(exchange.specs)
        try:
            await asyncio.shield(claiming)
            yield generation
        except (asyncio.CancelledError, ConnectionError):
            if not generation.ending.delivered:
                generation.ending = Ending(given_up=not self.is_closing)
            raise
        finally:
            self._settling.add(
                task := asyncio.create_task(self._settle(claiming, generation, len(exchange.specs)))
            )
            task.add_done_callback(self._settling.discard)

    async def _claim(
        self, exchange: Recorded, generation: Generation, lookups: list[Lookup], ticket: IdempotencyKey | None
    ) -> None:
        generation.claimed = await self._calls.claim(self._capture.name, lookups, ticket)
        for index, (spec, claimed) in enumerate(zip(exchange.specs, generation.claimed, strict=True)):
            entry, moved, _ = claimed
            output = Output(spec, index, entry.call_id)
            if entry.extent is None:
                self._capture.begin(entry.call_id, [], max_new_tokens=spec.limit, metadata=entry.metadata())
            else:
                if moved is not None:
                    self._capture.resume(moved)
                self._capture.update(entry.call_id, metadata=entry.metadata())
            self._start(generation, claimed, exchange, output)

    def _start(self, generation: Generation, claimed: Claimed, exchange: Recorded, output: Output) -> None:
        def grown() -> None:
            if exchange.streams:
                generation.tell(output)

        def over(task: asyncio.Task[None]) -> None:
            output.is_over = True
            generation.tell(output)

        async def run() -> None:
            if claimed.entry.extent:
                generation.held.add(output)
                await self._resume(sample, exchange.caller.credential, claimed.turn)
                generation.held.remove(output)
                if output.pieces and not output.has_ended:
                    grown()
                    generation.on_break()  # The stream has begun, and must wait for another prefill.
            await sample.run()
            if sample.tokens_generated:
                self._capture.update(output.call_id, metadata={"ended": time.time()})

        sample: Sample
        if isinstance(exchange, Whole):
            sample = WholeSample(self._capture, exchange, output, claimed.entry)
        else:
            assert isinstance(exchange, Exchange)
            sample = ContinuedSample(self._capture, exchange, output, claimed.entry)
        sample.wake = grown
        sample.on_break = lambda: generation.on_break()
        sample.hides_aborts = self._settings.hide_aborts
        sample.stall_seconds = self._settings.stall_seconds
        sample.stream_every = self._settings.stream_every
        self._running[output.call_id] = sample
        self._generations[output.call_id] = generation
        generation.tasks[output] = asyncio.create_task(run())
        generation.tasks[output].add_done_callback(over)

    async def _resume(self, sample: Sample, credential: str, turn: int) -> None:
        """Gives the sample its stored tokens, as far as their weights have led to the present ones."""
        output, prefix = sample.output, self._capture.prefix(sample.output.call_id)
        newest = int(prefix.policy_versions[-1])
        was_lost = newest not in self.upstreams.view.versions.depths
        await self._wait_for_step(sample, newest, credential)
        if turn and self.upstreams.view.versions.stands(newest):
            await self._calls.turn(turn)
        sample.raise_if_failed()
        versions = self.upstreams.view.versions
        prefix, cut = self._cut(prefix, {*versions.depths, *versions.matched}) if was_lost else (prefix, 0)
        pieces = pieces_of(prefix)
        if was_lost or versions.matched:
            pieces = [
                piece._replace(version=piece.version and versions.now(piece.version)) for piece in pieces
            ]
        await sample.resume(self._with_present_labels(pieces))
        self.counts.update({("tokens", "reused"): output.reused, ("tokens", "of_lost_weights"): cut})
        if was_lost:  # The request may name the adapter of an earlier step than its call has reached.
            spec = output.spec
            model = versions.successor(spec.model, output.newest_version)
            named = {name: model for name in ("model", "lora_path") if spec.body.get(name, "") == spec.model}
            output.spec = dataclasses.replace(spec, model=model, body=spec.body | named)

    def _with_present_labels(self, pieces: list[Piece]) -> list[Piece]:
        """A restarted trainer may count its labels from 1 again, so a stored one could name other weights."""
        versions, labels = self.upstreams.view.versions, {}
        for version, label in dict.fromkeys((piece.version, piece.label) for piece in pieces):
            depth = None if version is None else versions.depths.get(version)
            if label and depth is not None and self._labels.get(depth, label) != label:
                labels[label] = self._labels[depth]
        return [relabelled(piece, labels) for piece in pieces] if labels else pieces

    async def _wait_for_step(self, sample: Sample, version: int, credential: str) -> None:
        """Waits while that version is pending, unless the trainer takes too long over one step."""
        while version in (versions := self.upstreams.view.versions).pending:
            sample.raise_if_failed()
            if (progress := (versions.version, versions.saved, versions.pending)) != self._progress:
                self._progress = progress
                self._step_deadline = time.monotonic() + self._settings.catch_up_wait
            if time.monotonic() >= (deadline := self._step_deadline):
                return
            news = self._news
            # This has the newest weights' fingerprint taken, which only a request may cause.
            await self.upstreams.serving(versions.newest_adapter or None, credential)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(deadline - time.monotonic(), config.UPSTREAM_POLL_UP)):
                    await news.wait()

    def _tell_news(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def _cut(self, prefix: Prefix, versions: set[int]) -> tuple[Prefix, int]:
        """Cuts a call at its first token of any other version. Returns it, and how many tokens went."""
        drawn = prefix.policy_versions.tolist()
        if lost := set(drawn) - versions:
            cut_back(self._capture, prefix.call_id, drawn.index(min(lost)))
            prefix = self._capture.prefix(prefix.call_id)
        return prefix, len(drawn) - len(prefix.token_ids)

    async def _settle(self, claiming: asyncio.Task[None], generation: Generation, wanted: int) -> None:
        try:
            await claiming
        except Exception:  # The request has been answered with this error.
            pass
        finally:
            self._wanted -= wanted
        if not (call_ids := [claimed.entry.call_id for claimed in generation.claimed]):
            return
        # A client that tires of our own wait must get the same calls again: those that wait are the longer.
        replays = bool(generation.held) and not any(output.sent for output in generation.tasks)
        if replays:
            generation.ending = Ending()
        if not generation.ending.delivered:
            for task in generation.tasks.values():
                task.cancel()
            await self._calls.leave(call_ids, generation.ending)
            await asyncio.gather(*generation.tasks.values(), return_exceptions=True)
        extents: dict[str, Extent | None] = dict.fromkeys(call_ids)
        ending = generation.ending._asdict() | {"left_at": self.upstreams.view.versions.depth}
        ending["left"] = None if self.is_closing else time.time()
        for call_id in call_ids:
            self._generations.pop(call_id, None)
            if sample := self._running.pop(call_id, None):
                self.counts["tokens", "generated"] += sample.tokens_generated
                self.counts["continuations", ""] += sample.continuations
            with suppress(InvalidValueError):  # The request has failed before this call was begun.
                self._capture.update(call_id, metadata=ending)
                extents[call_id] = Extent.of(self._capture.prefix(call_id))
                if extents[call_id] is None:
                    self._capture.release(call_id)
        await self._calls.settle(self._capture.name, extents, generation.ending, replays)

    async def show(self, view: View, salt: bytes) -> None:
        """Takes a new view, and ends the requests on upstreams that no longer serve."""
        self._salt = salt
        self.upstreams.show(view)
        view = self.upstreams.view
        for server in map(view.servers.__getitem__, view.known()):
            if server.label and server.version == view.versions.version and not view.is_updating:
                self._labels[view.versions.depth] = server.label
        self._tell_news()

    async def interrupt(self, which: Interruption) -> None:
        """Ends upstream requests before a weight update. Their calls go on after it."""

        async def interrupt(sample: Sample) -> None:
            if not await sample.outlasts_an_update():
                await sample.attempts.interrupt()

        await asyncio.gather(
            *(
                interrupt(sample)
                for sample in self._running.values()
                if sample.lease and not (which.only_waiting and sample.lease.count)
                if which.adapter in (None, sample.output.spec.model)
            )
        )

    async def show_aborts(self, request_ids: tuple[str, ...] | None) -> None:
        """These requests, or with None all, are about to be aborted.

        A client that aborts a request by its id must see it end, even if other aborts are hidden.
        """
        for sample in self._running.values():
            own = sample.output.spec.request_id
            if request_ids is None:
                sample.may_be_aborted = True
            elif own and any(own in named or own.startswith(named) for named in request_ids):
                sample.hides_aborts = False
                sample.may_be_aborted = True

    async def show_retry(self, call_ids: list[str]) -> None:
        """A retry waits for these calls, so a first try whose client has stopped reading must end."""
        for call_id in self._generations.keys() & call_ids:
            self._generations[call_id].on_retry()

    async def show_deadly(self, name: str) -> None:
        """The request of that name has killed two servers."""
        self.upstreams.suspects.ban(name)

    async def warm_up(self) -> None:
        """Has the fingerprint taken and the probes made that a first chat would have to wait for."""
        traits = Traits(Caller(self.upstreams, []))
        with suppress(AnswerError, TimeoutError):
            async with asyncio.timeout(config.WARM_UP_WAIT):
                await traits.keys_noise()
                for is_streamed in (False, True):
                    await traits.example(vllm_chat.PATH, is_streamed=is_streamed)

    async def take(self, prefixes: list[Prefix]) -> None:
        """Makes stored calls its own."""
        for prefix in prefixes:
            self._capture.resume(prefix)

    async def give(self, call_id: str) -> Prefix:
        """Hands a call over, for a request that has met another replica."""
        prefix = self._capture.prefix(call_id)
        self._capture.release(call_id)
        return prefix

    async def pack(self, call_ids: list[str]) -> tuple[list[str], Pack]:
        """A copy of those of these calls that it still has, and that are not running."""
        prefixes = []
        for call_id in call_ids:
            if call_id not in self._running:
                with suppress(InvalidValueError):
                    prefixes.append(self._capture.prefix(call_id))
        prefixes = [prefix for prefix in prefixes if len(prefix.token_ids)]
        return [prefix.call_id for prefix in prefixes], await storage.in_thread(pack_of, prefixes)

    async def release(self, call_ids: list[str]) -> None:
        """A call that is running goes on for its client, marked so that it is not kept, even by a restart."""
        for call_id in call_ids:
            with suppress(InvalidValueError):  # It has been released, or is on its way here.
                if call_id in self._running:
                    self._capture.update(call_id, metadata={"expired": True})
                else:
                    self._capture.release(call_id)

    async def end_requests(self, why: str) -> None:
        """Ends every running request with an error, and waits until their calls are settled."""
        for sample in self._running.values():
            sample.fail(refusal(409, why))
        self._tell_news()
        await asyncio.gather(*(sample.attempts.interrupt() for sample in self._running.values()))
        with suppress(TimeoutError):  # A client that does not read keeps its request from ending.
            async with asyncio.timeout(config.CLOSE_TIMEOUT):
                while self._running:
                    await asyncio.sleep(Clock.poll)

    async def inventory(self, versions: set[int], call_ids: list[str] | None = None) -> Inventory:
        """Cuts each call that is not running at its first token of any other version than these."""
        capture, entries, cut = self._capture, [], 0
        idle = set(capture.calls()) - self._running.keys()
        for call_id in idle if call_ids is None else idle.intersection(call_ids):
            if call_ids is not None and capture.prefix(call_id).metadata.get("left") is None:
                capture.update(call_id, metadata={"left": time.time()})  # Its replica has just died.
            prefix, lost = self._cut(capture.prefix(call_id), versions)
            cut += lost
            if call_id != storage.NAME and (entry := Entry.of(prefix, capture.name)).extent:
                entries.append(entry)
            else:
                capture.release(call_id)
        return Inventory(capture.name, entries, cut)

    async def count_tokens(self) -> Counter[int]:
        """How many tokens of each version its calls have."""
        drawn = [self._capture.prefix(call_id).policy_versions for call_id in self._capture.calls()]
        versions, counts = np.unique(np.concatenate([np.zeros(0, int), *drawn]), return_counts=True)
        return Counter(dict(zip(versions.tolist(), counts.tolist(), strict=True)))

    async def report(self) -> Counter[tuple[str, str]]:
        """The counts so far."""
        running = Counter(
            {("tokens", "generated"): sum(one.tokens_generated for one in self._running.values())}
        )
        return self.counts + running

    async def activity(self) -> Activity:
        return self.upstreams.activity()

    async def close(self) -> None:
        """Call it once no more requests come."""
        if self._settling:
            await asyncio.wait(self._settling, timeout=config.CLOSE_TIMEOUT)
        await self.upstreams.close()
