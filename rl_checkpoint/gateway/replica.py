"""A replica: the part of the gateway that generates recorded requests, and holds their calls in its capture.

The gateway has one `Control`, which owns the store and the index of calls, and one or more replicas. For each
recorded request, `Replica.generating` does three things:

1. It *claims* a call for each sample from the control: a stored call that matches the request, or a new one.
2. It starts a `SampleRunner` for each, which begins with the stored tokens and generates the rest.
3. When the request is over it *settles* the calls: it tells the control how they ended, which frees them.

Invariant: every call that a request claims is settled, however the request ends. Otherwise the call would
stay busy, and a retry would wait for it for ever.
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
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.control import Control
from rl_checkpoint.gateway.entries import CONTINUED, WHOLE, AnswerExtent, IndexEntry, wrap_seed
from rl_checkpoint.gateway.error_replies import HTTPStatusError, refusal
from rl_checkpoint.gateway.index import IdempotencyKey, Lookup, RequestEnding
from rl_checkpoint.gateway.kept_calls import ClaimedCall
from rl_checkpoint.gateway.outputs import SampleOutput, pieces_of, truncate_call
from rl_checkpoint.gateway.packs import Pack, pack_of
from rl_checkpoint.gateway.replica_set import Activity, Interruption, Inventory
from rl_checkpoint.gateway.replies import Generation
from rl_checkpoint.gateway.routes.base import ContinuedHandler, RouteHandler
from rl_checkpoint.gateway.routes.whole import WholeHandler
from rl_checkpoint.gateway.sample import ContinuedRunner, SampleRunner
from rl_checkpoint.gateway.settings import MAX_RUNNING, GatewaySettings
from rl_checkpoint.gateway.traits import ServerTraits
from rl_checkpoint.gateway.upstreams import Upstreams
from rl_checkpoint.gateway.whole_sample import WholeRunner
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.runtime.threads import in_thread
from rl_checkpoint.weights.view import View
from rl_checkpoint.wire import vllm_chat
from rl_checkpoint.wire.client import encoded
from rl_checkpoint.wire.streams import Piece, relabelled


class Replica:
    """Generates the calls of the requests that one `GatewayServer` receives.

    On Ray, `control` is a proxy of the control's actor, and the control calls the replica through one too. So
    each method that the control uses is a coroutine, and takes only positional arguments that can be pickled.

    Attributes:
        counts: This replica's part of the status's `counts`.
        is_closing: Set while the gateway stops. A connection that breaks then was not given up by its client.
    """

    def __init__(self, capture: Capture, settings: GatewaySettings, control: Control) -> None:
        self._capture = capture
        self._settings = settings
        self.control = control
        self.fleet = control.fleet
        self._calls = control.calls
        self.counts: Counter[tuple[str, str]] = Counter()
        self.upstreams = Upstreams(capture.name, self.fleet, self.counts)
        self.is_closing = False
        self._salt: bytes
        """The store's secret for the hashes that find calls. It comes with the first view."""
        self._running: dict[str, SampleRunner] = {}
        self._generations: dict[str, Generation] = {}
        """The request to which each running call belongs."""
        self._admitted_samples = 0
        """How many samples are running, or are still claiming their calls."""
        self._settling: set[asyncio.Task[None]] = set()
        self._labels: dict[int, str] = {}
        """For each number of updates since the first weights, the servers' newest label for those weights."""
        self._state_changed = asyncio.Event()
        """Wakes the calls that wait for the trainer to catch up with their step."""
        self._trainer_progress: object = None
        self._catch_up_deadline = 0.0
        """When all calls stop waiting, if the trainer gets no further than `_trainer_progress`."""

    async def close(self) -> None:
        """Waits for the last calls to be settled, and closes the connections. No request may follow."""
        if self._settling:
            await asyncio.wait(self._settling, timeout=config.CLOSE_TIMEOUT)
        await self.upstreams.close()

    # Serving a request

    @asynccontextmanager
    async def generating(self, handler: RouteHandler) -> AsyncGenerator[Generation, None]:
        """Claims a call for each sample of a prepared request, and generates them until the block ends.

        Raises:
            HTTPStatusError: No server can serve the model, the replica is at its limit of calls, or the
                control refuses the claim.
        """
        # No stored token is given out before the servers' weights are known to be those that sampled it.
        for model in {spec.model for spec in handler.specs}:
            await self.upstreams.wait_for_servers(model, handler.caller.credential)
        sample_count = len(handler.specs)
        if self._admitted_samples + sample_count > MAX_RUNNING:
            raise refusal(429, f"the gateway is generating its limit of {MAX_RUNNING:,} calls")
        generation = Generation(self.upstreams, self._calls)
        lookups = self._lookups(handler)
        # Claiming and settling are tasks of their own, so that a client's hanging up cannot cut them short.
        claiming = asyncio.create_task(
            self._claim(handler, generation, lookups, self._idempotency_key(handler))
        )
        self._admitted_samples += sample_count
        try:
            await asyncio.shield(claiming)
            yield generation
        except (asyncio.CancelledError, ConnectionError):
            if not generation.ending.delivered:
                generation.ending = RequestEnding(given_up=not self.is_closing)
            raise
        finally:
            settling = asyncio.create_task(self._settle(claiming, generation, sample_count))
            self._settling.add(settling)
            settling.add_done_callback(self._settling.discard)

    def _hash(self, *parts: Any) -> "hashlib.blake2b":
        return hashlib.blake2b(encoded(parts, "sorted"), digest_size=16, key=self._salt)

    def _lookups(self, handler: RouteHandler) -> list[Lookup]:
        """Returns what the control needs to find each sample's stored call."""
        versions = self.upstreams.view.versions
        form = WHOLE if isinstance(handler, WholeHandler) else CONTINUED
        # The `openai` and `anthropic` clients count their tries in this header.
        is_retry = handler.caller.header("x-stainless-retry-count") not in ("", "0")
        lookups = []
        for spec in handler.specs:
            model = versions.without_suffix(spec.model)
            key = self._hash(handler.path, handler.caller.owner, model, spec.key_settings)
            key.update(spec.prompt_ids.tobytes())
            lookups.append(
                Lookup(key.hexdigest(), wrap_seed(spec.seed), versions.version_of(spec.model), form, is_retry)
            )
        return lookups

    def _idempotency_key(self, handler: RouteHandler) -> IdempotencyKey | None:
        name = handler.caller.header("idempotency-key")
        if not name:
            return None
        name_hash = self._hash(name, handler.caller.owner).hexdigest()
        body_hash = self._hash(handler.path, handler.body).hexdigest()
        return IdempotencyKey(name_hash, body_hash)

    async def _claim(
        self,
        handler: RouteHandler,
        generation: Generation,
        lookups: list[Lookup],
        idempotency_key: IdempotencyKey | None,
    ) -> None:
        """Claims the samples' calls, puts them into the capture, and starts to generate them."""
        generation.claimed = await self._calls.claim(self._capture.name, lookups, idempotency_key)
        for index, (spec, claimed) in enumerate(zip(handler.specs, generation.claimed, strict=True)):
            entry, moved_prefix, _ = claimed
            # The call is new. Prompts are not stored, since a request brings its own.
            if entry.extent is None:
                self._capture.begin(
                    entry.call_id, [], max_new_tokens=spec.max_tokens, metadata=entry.metadata()
                )
            else:
                if moved_prefix is not None:  # The call was in a pack, or on another replica.
                    self._capture.resume(moved_prefix)
                self._capture.update(entry.call_id, metadata=entry.metadata())
            self._start_sample(generation, claimed, handler, SampleOutput(spec, index, entry.call_id))

    def _start_sample(
        self, generation: Generation, claimed: ClaimedCall, handler: RouteHandler, output: SampleOutput
    ) -> None:
        def on_progress() -> None:
            if handler.is_streamed:
                generation.mark_changed(output)

        def on_done(task: asyncio.Task[None]) -> None:
            output.is_done = True
            generation.mark_changed(output)

        async def run() -> None:
            if claimed.entry.extent:
                generation.held_back.add(output)
                await self._resume(runner, handler.caller.credential, claimed.turn)
                generation.held_back.remove(output)
                if output.pieces and not output.has_finish_reason:
                    on_progress()
                    generation.on_break()  # The stream has begun, and must now wait for a prefill.
            await runner.run()
            if runner.tokens_generated:
                self._capture.update(output.call_id, metadata={"ended": time.time()})

        runner: SampleRunner
        if isinstance(handler, WholeHandler):
            runner = WholeRunner(self._capture, self._settings, handler, output, claimed.entry)
        else:
            assert isinstance(handler, ContinuedHandler)
            runner = ContinuedRunner(self._capture, self._settings, handler, output, claimed.entry)
        runner.on_progress = on_progress
        runner.on_break = lambda: generation.on_break()  # The reply's writer sets that callback later.
        self._running[output.call_id] = runner
        self._generations[output.call_id] = generation
        generation.tasks[output] = asyncio.create_task(run())
        generation.tasks[output].add_done_callback(on_done)

    async def _settle(self, claiming: asyncio.Task[None], generation: Generation, sample_count: int) -> None:
        """Stops the samples of a request that is over, and tells the control how their calls have ended."""
        try:
            await claiming
        except Exception:  # The client has been answered with this error.
            pass
        finally:
            self._admitted_samples -= sample_count
        call_ids = [claimed.entry.call_id for claimed in generation.claimed]
        if not call_ids:
            return
        # A client that gives up while we hold its stored tokens back must get the same calls again. The calls
        # that wait are the longer ones, so replacing them would favour short answers.
        replay_again = bool(generation.held_back) and not any(
            output.sent_pieces for output in generation.tasks
        )
        if replay_again:
            generation.ending = RequestEnding()
        if not generation.ending.delivered:
            for task in generation.tasks.values():
                task.cancel()
            await self._calls.leave(call_ids, generation.ending)
            await asyncio.gather(*generation.tasks.values(), return_exceptions=True)
        extents: dict[str, AnswerExtent | None] = dict.fromkeys(call_ids)
        metadata = generation.ending._asdict() | {
            "left_at": self.upstreams.view.versions.depth,
            "left": None if self.is_closing else time.time(),
        }
        for call_id in call_ids:
            self._generations.pop(call_id, None)
            if runner := self._running.pop(call_id, None):
                self.counts["tokens", "generated"] += runner.tokens_generated
                self.counts["continuations", ""] += runner.continuations
            with suppress(InvalidValueError):  # The request has failed before this call was begun.
                self._capture.update(call_id, metadata=metadata)
                extents[call_id] = AnswerExtent.of(self._capture.prefix(call_id))
                if extents[call_id] is None:
                    self._capture.release(call_id)
        await self._calls.settle(self._capture.name, extents, generation.ending, replay_again)

    # Resuming a stored call

    async def _resume(self, runner: SampleRunner, credential: str, reply_position: int) -> None:
        """Gives the runner those of its stored tokens whose weights have led to the present ones.

        After a restart, a call may have tokens of training steps that were never saved. It then waits for the
        trainer to redo those steps, and loses the tokens of any that the trainer does not reach.

        Args:
            runner: The call's runner.
            credential: The client's credential.
            reply_position: The call's place in the order of replayed answers, or 0 if it need not wait for
                one.
        """
        output = runner.output
        prefix = self._capture.prefix(output.call_id)
        newest_version = int(prefix.policy_versions[-1])
        is_from_lost_step = newest_version not in self.upstreams.view.versions.depths
        await self._wait_for_catch_up(runner, newest_version, credential)
        if reply_position and self.upstreams.view.versions.led_to_present(newest_version):
            await self._calls.turn(reply_position)
        runner.raise_if_failed()
        versions = self.upstreams.view.versions
        dropped_tokens = 0
        if is_from_lost_step:
            prefix, dropped_tokens = self._truncate_to_versions(prefix, {*versions.depths, *versions.matched})
        pieces = pieces_of(prefix)
        if is_from_lost_step or versions.matched:  # Weights that the trainer has rebuilt have a new number.
            pieces = [
                piece._replace(version=piece.version and versions.current_number(piece.version))
                for piece in pieces
            ]
        await runner.resume(self._with_present_labels(pieces))
        self.counts.update(
            {("tokens", "reused"): output.reused_tokens, ("tokens", "of_lost_weights"): dropped_tokens}
        )
        # The request may name the adapter of an earlier step than its call has reached.
        if is_from_lost_step:
            spec = output.spec
            model = versions.model_to_continue_on(spec.model, output.newest_version)
            renamed = {
                name: model for name in ("model", "lora_path") if spec.body.get(name, "") == spec.model
            }
            output.spec = dataclasses.replace(spec, model=model, body=spec.body | renamed)

    def _with_present_labels(self, pieces: list[Piece]) -> list[Piece]:
        """Replaces the stored `weight_version` labels by those that the same weights have now.

        A restarted trainer may count its labels from 1 again, so a stored label could name other weights.
        """
        versions = self.upstreams.view.versions
        new_labels = {}
        for version, label in dict.fromkeys((piece.version, piece.label) for piece in pieces):
            depth = None if version is None else versions.depths.get(version)
            if label and depth is not None and self._labels.get(depth, label) != label:
                new_labels[label] = self._labels[depth]
        return [relabelled(piece, new_labels) for piece in pieces] if new_labels else pieces

    async def _wait_for_catch_up(self, runner: SampleRunner, version: int, credential: str) -> None:
        """Waits while the trainer may still rebuild that version, unless it takes too long over one step."""
        while version in (versions := self.upstreams.view.versions).pending:
            runner.raise_if_failed()
            progress = (versions.version, versions.saved, versions.pending)
            if progress != self._trainer_progress:
                self._trainer_progress = progress
                self._catch_up_deadline = time.monotonic() + self._settings.catch_up_wait
            deadline = self._catch_up_deadline
            if time.monotonic() >= deadline:
                return
            state_changed = self._state_changed
            # A step is matched by its fingerprint, which is taken only when a request asks for a server.
            await self.upstreams.wait_for_servers(versions.newest_adapter or None, credential)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(deadline - time.monotonic(), config.UPSTREAM_POLL_UP)):
                    await state_changed.wait()

    def _wake_waiting_calls(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _truncate_to_versions(self, prefix: Prefix, versions: set[int]) -> tuple[Prefix, int]:
        """Truncates a call at its first token of another version. Returns it, and how many tokens went."""
        token_versions = prefix.policy_versions.tolist()
        if lost_versions := set(token_versions) - versions:
            truncate_call(self._capture, prefix.call_id, token_versions.index(min(lost_versions)))
            prefix = self._capture.prefix(prefix.call_id)
        return prefix, len(token_versions) - len(prefix.token_ids)

    # What the control tells the replica

    async def show(self, view: View, salt: bytes) -> None:
        """Takes a new view of the servers, and ends the requests on those that no longer serve.

        `salt` is the store's secret, with which the keys of calls are hashed.
        """
        self._salt = salt
        self.upstreams.update_view(view)
        view = self.upstreams.view  # The given view may be older than one that has overtaken it.
        for root in view.known():
            server = view.servers[root]
            if server.label and server.version == view.versions.version and not view.is_updating:
                self._labels[view.versions.depth] = server.label
        self._wake_waiting_calls()

    async def interrupt(self, which: Interruption) -> None:
        """Ends upstream requests before a weight update. Their calls continue after it."""

        async def interrupt(runner: SampleRunner) -> None:
            if not await runner.runs_through_update():
                await runner.attempts.interrupt()

        affected = [
            runner
            for runner in self._running.values()
            if runner.lease and not (which.only_waiting and runner.lease.count)
            if which.adapter in (None, runner.output.spec.model)
        ]
        await asyncio.gather(*map(interrupt, affected))

    async def expect_aborts(self, request_ids: tuple[str, ...] | None) -> None:
        """Marks the requests with these ids, or with None all, as about to be aborted on their servers.

        A client that aborts a request by its id must see it end, even under `--hide-aborts`.
        """
        for runner in self._running.values():
            own_id = runner.output.spec.request_id
            if request_ids is None:
                runner.may_be_aborted = True
            elif own_id and any(own_id in aborted or own_id.startswith(aborted) for aborted in request_ids):
                runner.hides_aborts = False
                runner.may_be_aborted = True

    async def notify_of_retry(self, call_ids: list[str]) -> None:
        """Says that a retry waits for these calls, so a first try whose client no longer reads must end."""
        for call_id in self._generations.keys() & call_ids:
            self._generations[call_id].on_retry()

    async def ban_request(self, name: str) -> None:
        """Refuses the requests with this prompt key or call id, which has crashed two servers."""
        self.upstreams.suspects.ban(name)

    async def warm_up(self) -> None:
        """Has the fingerprint taken and the probes made that a first chat would otherwise wait for."""
        traits = ServerTraits(UpstreamCaller(self.upstreams, []))
        with suppress(HTTPStatusError, TimeoutError):
            async with asyncio.timeout(config.WARM_UP_WAIT):
                await traits.has_keyed_noise()
                for is_streamed in (False, True):
                    await traits.example_reply(vllm_chat.PATH, is_streamed=is_streamed)

    async def end_requests(self, why: str) -> None:
        """Ends every running request with a 409 that says `why`, and waits until their calls are settled."""
        for runner in self._running.values():
            runner.fail(refusal(409, why))
        self._wake_waiting_calls()
        await asyncio.gather(*(runner.attempts.interrupt() for runner in self._running.values()))
        with suppress(TimeoutError):  # A client that does not read keeps its request from ending.
            async with asyncio.timeout(config.CLOSE_TIMEOUT):
                while self._running:
                    await asyncio.sleep(Clock.poll)

    # How the control moves and counts calls

    async def take(self, prefixes: list[Prefix]) -> None:
        """Adds stored calls to this replica's capture."""
        for prefix in prefixes:
            self._capture.resume(prefix)

    async def give(self, call_id: str) -> Prefix:
        """Removes a call from the capture and returns it, for a request that has come to another replica."""
        prefix = self._capture.prefix(call_id)
        self._capture.release(call_id)
        return prefix

    async def pack(self, call_ids: list[str]) -> tuple[list[str], Pack]:
        """Compresses a copy of these calls, except any that is running, empty or gone.

        Returns:
            The ids of the calls in the pack, in their order there, and the pack.
        """
        prefixes = []
        for call_id in call_ids:
            if call_id not in self._running:
                with suppress(InvalidValueError):
                    prefixes.append(self._capture.prefix(call_id))
        prefixes = [prefix for prefix in prefixes if len(prefix.token_ids)]
        return [prefix.call_id for prefix in prefixes], await in_thread(pack_of, prefixes)

    async def release(self, call_ids: list[str]) -> None:
        """Drops these calls. A running one goes on for its client, marked so that no restart keeps it."""
        for call_id in call_ids:
            with suppress(InvalidValueError):  # The call has been released, or is on its way here.
                if call_id in self._running:
                    self._capture.update(call_id, metadata={"expired": True})
                else:
                    self._capture.release(call_id)

    async def inventory(self, versions: set[int], call_ids: list[str] | None = None) -> Inventory:
        """Drops the tokens of lost weights from the calls that are not running, and any call left empty.

        Args:
            versions: The policy versions whose tokens may stay. A call is truncated at its first token of any
                other.
            call_ids: The calls of a replica that has just died, to look only at those. None means all calls.

        Returns:
            The index entries of the calls that remain, and the number of tokens that were dropped.
        """
        capture = self._capture
        idle = set(capture.calls()) - self._running.keys()
        entries = []
        tokens_cut = 0
        for call_id in idle if call_ids is None else idle.intersection(call_ids):
            if call_ids is not None and capture.prefix(call_id).metadata.get("left") is None:
                capture.update(call_id, metadata={"left": time.time()})  # Its request ended with its replica.
            prefix, dropped_tokens = self._truncate_to_versions(capture.prefix(call_id), versions)
            tokens_cut += dropped_tokens
            if call_id != storage.NAME and (entry := IndexEntry.of(prefix, capture.name)).extent:
                entries.append(entry)
            else:
                capture.release(call_id)
        return Inventory(capture.name, entries, tokens_cut)

    async def count_tokens(self) -> Counter[int]:
        """Returns how many tokens of each policy version the capture holds."""
        per_call = [self._capture.prefix(call_id).policy_versions for call_id in self._capture.calls()]
        versions, counts = np.unique(np.concatenate([np.zeros(0, int), *per_call]), return_counts=True)
        return Counter(dict(zip(versions.tolist(), counts.tolist(), strict=True)))

    async def report(self) -> Counter[tuple[str, str]]:
        """Returns the replica's counts, with the tokens of the calls that are still running."""
        running_tokens = sum(runner.tokens_generated for runner in self._running.values())
        return self.counts + Counter({("tokens", "generated"): running_tokens})

    async def activity(self) -> Activity:
        """Returns the replica's requests and tokens on each server."""
        return self.upstreams.activity()
