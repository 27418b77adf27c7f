"""The gateway's one owner of the store, the index of calls, and the weights' versions.

Invariant: the index has every call that a request may claim, and names the replica that holds it. Only a
timer, a weight update and the trainer's own reports cause a save. No reply does.
"""

import asyncio
import dataclasses
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

from rl_checkpoint import Prefix
from rl_checkpoint.errors import CheckpointError, InvalidValueError, SaveError
from rl_checkpoint.gateway.answers import Answer, Json, Message, json_object, refusal
from rl_checkpoint.gateway.fleet import Fleet
from rl_checkpoint.gateway.index import Entry, Extent, Index, Ticket, Want
from rl_checkpoint.gateway.settings import MAX_KEPT, Settings
from rl_checkpoint.gateway.storage import Storage
from rl_checkpoint.gateway.updates import ABORTS, Interruption, Updates
from rl_checkpoint.gateway.weights import SavedStep, View

T = TypeVar("T")

log = logging.getLogger("rl_checkpoint")


class Holder(Protocol):
    """What the control asks of a `Replica`."""

    async def show(self, view: View) -> None: ...
    async def interrupt(self, which: Interruption) -> None: ...
    async def show_aborts(self, request_ids: tuple[str, ...]) -> None: ...
    async def take(self, prefixes: list[Prefix]) -> None: ...
    async def give(self, call_id: str) -> Prefix: ...
    async def release(self, call_ids: list[str]) -> None: ...
    async def end_requests(self, why: str) -> None: ...
    async def inventory(
        self, versions: set[int], call_ids: list[str] | None = None
    ) -> tuple[list[Entry], int]: ...
    async def report(self) -> tuple[Counter[tuple[str, str]], dict[str, int]]: ...


class ReplicaDiedError(CheckpointError):
    """A replica's actor is gone."""


class Member(NamedTuple):
    """A replica, and what the `Checkpointer` takes for its capture."""

    replica: Holder
    capture: object


class Claimed(NamedTuple):
    """A call for one sample. `moved` brings it from another replica."""

    entry: Entry
    moved: Prefix | None
    is_new: bool


class Control:
    """Use it from one event loop: add the `members`, `start` it, and `run` it."""

    def __init__(self, settings: Settings, storage: Storage) -> None:
        self._settings, self._storage = settings, storage
        self.members: dict[str, Member] = {}
        self._freed = asyncio.Event()
        self._rearranging = asyncio.Lock()
        """Held while calls are cut or moved."""

    async def start(self) -> None:
        """Restores the calls onto the members, and saves once, so that a store that fails is noticed now."""
        settings, storage = self._settings, self._storage
        state, later = await storage.restore(self._captures)
        weights = dataclasses.replace(
            state.weights, adapter_suffix=settings.adapter_suffix or state.weights.adapter_suffix
        )
        # An upstream that is new to a store has missed its updates.
        unconfirmed = [
            root for root in settings.upstreams if weights.was_updated and root not in state.confirmed
        ]
        self._fleet = Fleet(settings.upstreams, storage.salt, weights, self._announce)
        self._updates = Updates(self._fleet, settings.keep_versions, self._interrupt, self.save)
        self._index = Index(state.start)
        for at, member in enumerate(self.members.values()):
            await member.replica.take(later[at :: len(self.members)])
        await self._take_stock(replay=settings.replay)
        await self._expire()
        for root in unconfirmed:
            self._fleet.doubt(root)
        await asyncio.gather(*map(self._fleet.poll, settings.upstreams))
        await self._fleet.publish()
        await storage.save(lambda: self._captures)

    async def run(self) -> None:
        """Watches the upstreams and saves on a timer. It ends only if another writer takes the store."""
        watches = [asyncio.create_task(self._fleet.watch(root)) for root in self._fleet.roots]
        watches.append(asyncio.create_task(self._storage.keep_heartbeat()))
        try:
            while True:
                await self._storage.until_due()
                await self._expire()
                await self.save()
        finally:
            for watch in watches:
                watch.cancel()

    async def last_save(self) -> None:
        if not await self._storage.save_or_warn(lambda: self._captures, is_patient=True):
            raise SaveError(f"the last save failed: {self._storage.error}")

    async def close(self) -> None:
        if hasattr(self, "_fleet"):
            await self._fleet.session.close()

    @property
    def _captures(self) -> list[object]:
        return [member.capture for member in self.members.values()]

    async def _ask_all(self, ask: Callable[[Holder], Awaitable[T]]) -> list[T]:
        """A replica that has died gives no answer. Whoever started it has its calls recovered."""
        answers = await asyncio.gather(
            *(ask(one.replica) for one in self.members.values()), return_exceptions=True
        )
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, ReplicaDiedError):
                raise answer
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _announce(self, view: View) -> None:
        self._storage.note(
            view.weights,
            [root for root in self._fleet.roots if root not in self._fleet.unconfirmed],
            view.is_updating,
        )
        await self._ask_all(lambda replica: replica.show(view))

    async def _interrupt(self, which: Interruption) -> None:
        await self._ask_all(lambda replica: replica.interrupt(which))

    async def save(self) -> None:
        await self._storage.save_or_warn(lambda: self._captures)

    async def _take_stock(self, *, replay: bool) -> int:
        """Makes the index agree with the replicas, once they have cut the tokens of lost weights."""
        index, weights = self._index, self._fleet.weights
        found = await self._ask_all(lambda replica: replica.inventory(set(weights.depths)))
        entries = sorted((entry for some, _ in found for entry in some), key=lambda entry: entry.number)
        kept = {entry.call_id for entry in entries}
        index.remove(
            [entry for call_id, entry in index.entries.items() if call_id not in kept], "lost_weights"
        )
        index.remove(index.entries.values(), None)
        self._admit(entries, replay=replay)
        index.counts["tokens", "of_lost_weights"] += (cut := sum(tokens for _, tokens in found))
        return cut

    def _admit(self, entries: list[Entry], *, replay: bool) -> None:
        for entry in entries:
            assert entry.extent is not None
            self._index.add(entry)
            depth = self._fleet.weights.depth if entry.left_at is None else entry.left_at
            self._index.free(entry, entry.extent, depth, replay=replay)
        self._tell_freed()

    def _tell_freed(self) -> None:
        self._freed.set()
        self._freed = asyncio.Event()

    async def _release(self, entries: Iterable[Entry]) -> None:
        held = defaultdict(list)
        for entry in entries:
            held[entry.holder].append(entry.call_id)
        if held:
            self._tell_freed()
            releases = [
                self.members[name].replica.release(ids) for name, ids in held.items() if name in self.members
            ]
            await asyncio.gather(*releases, return_exceptions=True)

    async def _expire(self, versions: int | None = None) -> None:
        settings, index, weights = self._settings, self._index, self._fleet.weights
        limit = settings.keep_versions if versions is None else versions
        since = time.time() - settings.keep_seconds
        gone = index.expire(lambda entry: entry.began < since, "seconds")
        gone += index.expire(
            lambda one: one.extent is not None and weights.age(one.extent.oldest) > limit, "versions"
        )
        await self._release(gone + index.shrink(MAX_KEPT, settings.keep_bytes))

    async def claim(self, name: str, wants: list[Want], ticket: Ticket | None) -> list[Claimed]:
        """A call for each want, for the replica `name`."""
        while True:
            if not self._index.must_wait(wants, ticket):
                async with self._rearranging:
                    if not self._index.must_wait(wants, ticket):
                        entries = self._index.claim(wants, ticket, self._fleet.weights.depth, time.time())
                        return [await self._hand_to(name, entry) for entry in entries]
            await self._freed.wait()

    async def _hand_to(self, name: str, entry: Entry) -> Claimed:
        holder, entry.holder = entry.holder, name
        if holder in ("", name):
            return Claimed(entry, None, not holder)
        try:
            return Claimed(entry, await self.members[holder].replica.give(entry.call_id), False)
        except (KeyError, InvalidValueError, ReplicaDiedError):
            self._index.counts["calls_dropped", "replica_died"] += 1
            return Claimed(entry, None, True)

    async def leave(self, call_ids: list[str]) -> None:
        for call_id in call_ids:
            if entry := self._index.entries.get(call_id):
                self._index.leave(entry)

    async def settle(self, name: str, extents: dict[str, Extent | None], is_delivered: bool) -> None:
        """A request on the replica `name` is over. It has released the calls that have no extent."""
        index, strays = self._index, []
        for call_id, extent in extents.items():
            if (entry := index.entries.get(call_id)) is None:
                strays += [call_id] if extent else []
            elif extent is None:
                index.remove([entry], None)
            else:
                entry.delivered = is_delivered
                index.free(entry, extent, self._fleet.weights.depth)
        self._tell_freed()
        if strays and name in self.members:
            await self.members[name].replica.release(strays)
        await self._release(index.shrink(MAX_KEPT, self._settings.keep_bytes))

    async def replace(self, name: str, opening: Awaitable[tuple[str, Member]]) -> None:
        """Hands what is durable of a dead replica's calls to the others, and then takes in its successor."""
        del self.members[name]
        if self.members:
            await self._recover(name)
        has_heirs = bool(self.members)
        self.members |= [await opening]
        await self._fleet.publish()
        if not has_heirs:
            await self._recover(name)

    async def _recover(self, name: str) -> None:
        async with self._rearranging:
            lost = self._index.remove(
                [one for one in self._index.entries.values() if one.holder == name], None
            )
            assignment = await self._storage.recover(name, self._captures, [entry.call_id for entry in lost])
            versions, was_replayable = (
                set(self._fleet.weights.depths),
                {e.call_id for e in lost if e.is_replayable},
            )
            for heir in set(assignment.values()):
                call_ids = [call_id for call_id, holder in assignment.items() if holder == heir]
                entries, _ = await self.members[heir].replica.inventory(versions, call_ids)
                for entry in entries:
                    self._admit([entry], replay=entry.call_id in was_replayable)
            self._tell_freed()

    async def check(self, root: str, broke: bool) -> bool:
        return await self._fleet.check(root, broke)

    async def forward(self, path: str, message: Message) -> Answer:
        """Passes on an admin request. It is seen through even if its client hangs up."""
        if path in ABORTS and (named := (json_object(message.body) or {}).get(ABORTS[path])):
            request_ids = tuple(map(str, named if isinstance(named, list) else [named]))
            await self._ask_all(lambda replica: replica.show_aborts(request_ids))
        return await asyncio.shield(self._updates.forward(path, message))

    async def saved(self, step: int, checkpoint: str | None, trained: list[str]) -> Json:
        """The trainer has saved the weights that the upstreams hold now, or newer ones."""
        fleet, entries = self._fleet, self._index.entries
        gone = self._index.remove([entries[one] for one in set(trained) if one in entries], "trained")
        await self._release(gone)
        self._storage.reports += 1
        fleet.weights = dataclasses.replace(
            fleet.weights, saved=SavedStep(step, checkpoint, fleet.weights.version)
        )
        await self._record()
        return {"version": fleet.weights.version, "released": len(gone)}

    async def restored(
        self, step: int, checkpoint: str | None, max_staleness: int | None, adapter_suffix: str | None
    ) -> Json:
        """The trainer has started over from a checkpoint, whose weights the upstreams hold now."""
        fleet = self._fleet
        await self._updates.abandon()
        async with self._rearranging:  # A waiting retry must not claim a call before it has been cut.
            await self._ask_all(lambda replica: replica.end_requests("the trainer has restored a checkpoint"))
            is_known = bool(fleet.weights.saved and fleet.weights.saved[:2] == (step, checkpoint))
            weights = fleet.weights.gone_back(step, checkpoint)
            fleet.weights = dataclasses.replace(
                weights, adapter_suffix=adapter_suffix or weights.adapter_suffix
            )
            await fleet.publish()
            cut = await self._take_stock(replay=True)
            await self._expire(
                None if max_staleness is None else min(max_staleness, self._settings.keep_versions)
            )
        if cut and not is_known:
            log.warning(
                "step %d is not the checkpoint that was last reported as saved, so no call is replayed", step
            )
        await self._record()
        return {"version": fleet.weights.version, "calls": len(self._index.entries), "tokens_cut": cut}

    async def confirm(self, root: str | None) -> Json:
        """The user vouches for the weights of one upstream, or of all that are up."""
        fleet = self._fleet
        if root is not None and root.rstrip("/") not in fleet.roots:
            raise refusal(400, f"the upstreams are {', '.join(fleet.roots)}")
        roots = fleet.roots if root is None else [root.rstrip("/")]
        await asyncio.gather(*map(fleet.poll, roots))
        fleet.unconfirmed -= (confirmed := set(roots) - fleet.down)
        await fleet.publish()
        return {"confirmed": sorted(confirmed)}

    async def _record(self) -> None:
        await self._fleet.publish()
        if not await self._storage.save_or_warn(lambda: self._captures, is_patient=True):
            raise refusal(503, f"the gateway has taken note, but could not save: {self._storage.error}")

    async def status(self) -> Json:
        fleet, index, reports = (
            self._fleet,
            self._index,
            await self._ask_all(lambda replica: replica.report()),
        )
        counts: dict[str, Any] = {}
        for (name, kind), count in sorted(sum((counted for counted, _ in reports), +index.counts).items()):
            counts.setdefault(name, {})[kind] = count
        upstreams = [
            {
                "url": root,
                "state": "down"
                if root in fleet.down
                else "unconfirmed"
                if root in fleet.unconfirmed
                else "serving",
                "requests": sum(load.get(root, 0) for _, load in reports),
            }
            for root in fleet.roots
        ]
        return {
            "version": fleet.weights.version,
            "updating": fleet.is_updating,
            "saved_step": fleet.weights.saved and fleet.weights.saved.step,
            "upstreams": upstreams,
            "replicas": len(reports),
            "kept": {"calls": len(index.entries), "bytes": index.nbytes},
            "counts": counts,
            "store": {"error": self._storage.error} | await self._storage.metrics(self._captures),
        }
