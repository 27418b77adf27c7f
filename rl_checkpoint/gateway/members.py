"""The replicas, as the control sees them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from rl_checkpoint import Prefix
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.entries import Entry
from rl_checkpoint.gateway.packs import Pack
from rl_checkpoint.weights.view import View

T = TypeVar("T")


class Interruption(NamedTuple):
    """Which running requests to end: all, or those of one adapter, or those that have no token yet."""

    adapter: str | None = None
    only_waiting: bool = False


class Activity(NamedTuple):
    """What a replica has on each upstream."""

    requests: Mapping[str, int]
    """Those that are under way."""
    tokens: Mapping[str, int]
    """All that have come so far."""
    waiting: int
    """How many requests wait for an upstream."""


class Inventory(NamedTuple):
    """The calls that a replica holds and that are not running, once it has cut the tokens of lost weights."""

    holder: str
    entries: list[Entry]
    tokens_cut: int


class ReplicaInterface(Protocol):
    """What the control asks of a `Replica`, which documents each method."""

    async def show(self, view: View, salt: bytes) -> None: ...
    async def interrupt(self, which: Interruption) -> None: ...
    async def show_aborts(self, request_ids: tuple[str, ...] | None) -> None: ...
    async def show_retry(self, call_ids: list[str]) -> None: ...
    async def show_deadly(self, name: str) -> None: ...
    async def warm_up(self) -> None: ...
    async def take(self, prefixes: list[Prefix]) -> None: ...
    async def give(self, call_id: str) -> Prefix: ...
    async def pack(self, call_ids: list[str]) -> tuple[list[str], Pack]: ...
    async def release(self, call_ids: list[str]) -> None: ...
    async def end_requests(self, why: str) -> None: ...
    async def inventory(self, versions: set[int], call_ids: list[str] | None = None) -> Inventory: ...
    async def count_tokens(self) -> Counter[int]: ...
    async def report(self) -> Counter[tuple[str, str]]: ...
    async def activity(self) -> Activity: ...


class ReplicaDiedError(CheckpointError):
    """A replica's actor is gone."""


class Member(NamedTuple):
    """A replica, and what the `Checkpointer` takes for its capture."""

    replica: ReplicaInterface
    capture: object


class Members(dict[str, Member]):
    """The live replicas, by name."""

    @property
    def captures(self) -> list[object]:
        """A save asks for them from another thread."""
        return [member.capture for member in list(self.values())]

    async def ask_all(self, ask: Callable[[ReplicaInterface], Awaitable[T]]) -> list[T]:
        """A replica that has died gives no answer. Whoever started it has its calls recovered."""
        asking = (ask(member.replica) for member in self.values())
        answers = await asyncio.gather(*asking, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, ReplicaDiedError):
                raise answer
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def activity(self) -> Activity:
        """That of all replicas together."""
        requests, tokens, waiting = Counter[str](), Counter[str](), 0
        for activity in await self.ask_all(lambda replica: replica.activity()):
            requests.update(activity.requests)
            tokens.update(activity.tokens)
            waiting += activity.waiting
        return Activity(requests, tokens, waiting)
