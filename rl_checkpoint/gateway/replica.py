"""A replica: it serves recorded requests, and holds their calls in its capture.

Invariant: every call that a request claims is settled with the control, however the request ends.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from rl_checkpoint import Capture, Prefix, config
from rl_checkpoint.errors import EngineError, InvalidValueError
from rl_checkpoint.gateway import holder
from rl_checkpoint.gateway.answers import Json, refusal
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.index import Entry, Extent, Ticket, Want
from rl_checkpoint.gateway.pieces import pieces_of
from rl_checkpoint.gateway.routes.exchange import Exchange, Output
from rl_checkpoint.gateway.sample import Sample
from rl_checkpoint.gateway.settings import MAX_RUNNING, REPLY_FIELD, Settings
from rl_checkpoint.gateway.updates import Interruption
from rl_checkpoint.gateway.upstreams import Upstreams
from rl_checkpoint.gateway.weights import View
from rl_checkpoint.runtime.clock import Clock


class Generation:
    """The samples of one request, while they are generated."""

    def __init__(self, upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self.samples: list[Sample] = []
        self.tasks: dict[Output, asyncio.Task[None]] = {}
        self.is_delivered = False
        self._grown: dict[Output, None] = {}
        self._news = asyncio.Event()

    def tell(self, output: Output) -> None:
        self._grown[output] = None
        self._news.set()

    async def news(self) -> AsyncGenerator[list[tuple[Output, Json | None]], None]:
        """Yields the outputs that have grown, each with the gateway's own fields once it is over."""
        left = len(self.tasks)
        while left:
            await self._news.wait()
            self._news.clear()
            grown, self._grown = self._grown, {}
            news = [(output, self._note(output) if output.is_over else None) for output in grown]
            left -= sum(output.is_over for output in grown)
            yield news

    def _note(self, output: Output) -> Json:
        try:
            self.tasks[output].result()
        except EngineError as error:
            raise refusal(502, str(error)) from None
        spans = output.spans("version")
        age = self._upstreams.view.weights.age(spans[0]["version"]) if spans else 0
        call = {"index": output.index, "call_id": output.call_id, "reused_tokens": output.reused}
        return {REPLY_FIELD: [call | {"versions": spans, "age": age}]}


class Replica:
    """`control` is the `Control`, or a proxy of its actor. It calls the methods from `show` on."""

    def __init__(self, capture: Capture, settings: Settings, control: Control) -> None:
        self._capture, self._settings, self.control = capture, settings, control
        self.upstreams = Upstreams(settings.upstreams, control.check)
        self.counts: Counter[tuple[str, str]] = Counter()
        self._running: dict[str, Sample] = {}
        self._wanted = 0
        self._chores: set[asyncio.Task[None]] = set()

    def _hash(self, *parts: Any) -> "hashlib.blake2b":
        return hashlib.blake2b(
            msgspec.json.encode(parts, order="sorted"), digest_size=16, key=self.upstreams.view.salt
        )

    def _wants(self, exchange: Exchange) -> tuple[list[Want], Ticket | None]:
        weights, credential, wants = self.upstreams.view.weights, exchange.caller.header("authorization"), []
        for ask in exchange.asks:
            key = self._hash(exchange.path, credential, weights.without_suffix(ask.model), ask.settings)
            key.update(ask.ids.tobytes())
            wants.append(Want(key.hexdigest(), ask.seed, weights.version_of(ask.model)))
        if not (name := exchange.caller.header("idempotency-key")):
            return wants, None
        return wants, Ticket(
            self._hash(name, credential).hexdigest(), self._hash(exchange.path, exchange.body).hexdigest()
        )

    @asynccontextmanager
    async def generating(self, exchange: Exchange) -> AsyncGenerator[Generation, None]:
        """Claims a call for each sample, and generates them until the block ends."""
        if self._wanted + len(exchange.asks) > MAX_RUNNING:
            raise refusal(429, f"the gateway is generating its limit of {MAX_RUNNING:,} calls")
        generation, wanted = Generation(self.upstreams), self._wants(exchange)
        self._wanted += len(exchange.asks)
        claiming = asyncio.create_task(self._claim(exchange, generation, *wanted))
        try:
            await asyncio.shield(claiming)
            yield generation
        finally:
            self._in_background(self._settle(claiming, generation, len(exchange.asks)))

    async def _claim(
        self, exchange: Exchange, generation: Generation, wants: list[Want], ticket: Ticket | None
    ) -> None:
        claimed = await self.control.claim(self._capture.name, wants, ticket)
        for index, (ask, (entry, moved, is_new)) in enumerate(zip(exchange.asks, claimed, strict=True)):
            call_id, pieces = entry.call_id, []
            if is_new:
                sampling = {"seed": (entry.seed or 0) % 2**64, "min_tokens": ask.min_tokens}
                self._capture.begin(
                    call_id, [], max_new_tokens=ask.limit, sampling=sampling, metadata=entry.metadata()
                )
            else:
                if moved is not None:
                    self._capture.resume(moved)
                self._capture.update(call_id, metadata=entry.metadata())
                pieces = pieces_of(self._capture.prefix(call_id))
            output = Output(ask, index, call_id, pieces, sum(len(piece.ids) for piece in pieces))
            self.counts["tokens", "reused"] += output.reused
            self._start(generation, entry, exchange, output)

    def _start(self, generation: Generation, entry: Entry, exchange: Exchange, output: Output) -> None:
        def grown() -> None:
            if exchange.streams and exchange.streams_as_it_goes:
                generation.tell(output)

        def over(task: asyncio.Task[None]) -> None:
            output.is_over = True
            generation.tell(output)

        sample = self._running[output.call_id] = Sample(self._capture, entry, exchange, output, grown)
        sample.retries_aborts = self._settings.hide_aborts
        generation.samples.append(sample)
        generation.tasks[output] = asyncio.create_task(sample.run())
        generation.tasks[output].add_done_callback(over)
        if output.pieces and not output.has_ended:
            grown()

    async def _settle(self, claiming: asyncio.Task[None], generation: Generation, wanted: int) -> None:
        try:
            await claiming
        except Exception:  # The request has been answered with this error.
            pass
        finally:
            self._wanted -= wanted
        if not (call_ids := [output.call_id for output in generation.tasks]):
            return
        if not generation.is_delivered:
            for task in generation.tasks.values():
                task.cancel()
            await self.control.leave(call_ids)
            await asyncio.gather(*generation.tasks.values(), return_exceptions=True)
        extents = {}
        for sample in generation.samples:
            call_id = sample.output.call_id
            del self._running[call_id]
            self.counts["tokens", "generated"] += sample.tokens_generated
            self.counts["continuations", ""] += sample.continuations
            ending = {"delivered": generation.is_delivered, "left_at": self.upstreams.view.weights.depth}
            self._capture.update(call_id, metadata=ending)
            if (extent := Extent.of(self._capture.prefix(call_id))) is None:
                self._capture.release(call_id)
            extents[call_id] = extent
        generation.samples.clear()  # They refer back to it, and would keep their prompts until a collection.
        await self.control.settle(self._capture.name, extents, generation.is_delivered)

    def _in_background(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)

    async def show(self, view: View) -> None:
        """Takes a new view, and ends the requests on upstreams that no longer serve."""
        before = getattr(self.upstreams, "view", None)
        if before is None or view.serial > before.serial:
            self.upstreams.show(view)
            if gone := set(before.serving if before else ()) - set(view.serving):
                await self._interrupt([one for one in self._running.values() if one.root in gone])

    async def interrupt(self, which: Interruption) -> None:
        samples = [
            one for one in self._running.values() if one.root and not (which.only_waiting and one.has_tokens)
        ]
        await self._interrupt([one for one in samples if which.adapter in (None, one.output.ask.model)])

    async def _interrupt(self, samples: list[Sample]) -> None:
        await asyncio.gather(*(sample.interrupt() for sample in samples))

    async def show_aborts(self, request_ids: tuple[str, ...]) -> None:
        """A client that aborts a request by its id must see it end, even if other aborts are hidden."""
        for sample in self._running.values():
            if (own := sample.output.ask.request_id) and any(
                own in one or own.startswith(one) for one in request_ids
            ):
                sample.retries_aborts = False

    async def take(self, prefixes: list[Prefix]) -> None:
        for prefix in prefixes:
            self._capture.resume(prefix)

    async def give(self, call_id: str) -> Prefix:
        prefix = self._capture.prefix(call_id)
        self._capture.release(call_id)
        return prefix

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
        await self._interrupt(list(self._running.values()))
        with suppress(TimeoutError):  # A client that does not read keeps its request from ending.
            async with asyncio.timeout(config.CLOSE_TIMEOUT):
                while self._running:
                    await asyncio.sleep(Clock.poll)

    async def inventory(
        self, versions: set[int], call_ids: list[str] | None = None
    ) -> tuple[list[Entry], int]:
        """The entries of the calls that are not running, once tokens of other versions are cut from them."""
        held = self._capture.calls() if call_ids is None else call_ids
        return holder.without_lost_tokens(
            self._capture, [one for one in held if one not in self._running], versions
        )

    async def report(self) -> tuple[Counter[tuple[str, str]], dict[str, int]]:
        """The counts so far, and the requests that each upstream has now."""
        running = Counter(
            {("tokens", "generated"): sum(one.tokens_generated for one in self._running.values())}
        )
        return self.counts + running, dict(self.upstreams.load)

    async def close(self) -> None:
        """Call it once no more requests come."""
        if self._chores:
            await asyncio.wait(self._chores, timeout=config.CLOSE_TIMEOUT)
        await self.upstreams.session.close()
