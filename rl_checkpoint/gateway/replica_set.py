"""The replicas as the control sees them: what it can ask of one, and how it asks them all.

A *replica* serves clients' requests, and holds their calls in a capture. It may be an object in the control's
process or a proxy of a Ray actor. So each method is a coroutine, whose arguments and result can be pickled.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from rl_checkpoint import Prefix
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.entries import IndexEntry
from rl_checkpoint.gateway.packs import Pack
from rl_checkpoint.weights.view import View

T = TypeVar("T")


class Interruption(NamedTuple):
    """Which upstream requests to end before a weight update. The default is all of them."""

    adapter: str | None = None
    """Ends only the requests for this LoRA adapter."""
    only_waiting: bool = False
    """Ends only the requests that have had no token yet."""


class Activity(NamedTuple):
    """The load that a replica puts on the upstreams."""

    requests: Mapping[str, int]
    """How many requests are under way on each upstream."""
    tokens: Mapping[str, int]
    """How many tokens have come from each upstream so far."""
    waiting: int
    """How many requests wait for an upstream that can take them."""


class Inventory(NamedTuple):
    """The idle calls that a replica holds, once it has dropped the tokens of lost weights."""

    holder: str
    """The replica's name."""
    entries: list[IndexEntry]
    tokens_cut: int


class ReplicaDiedError(CheckpointError):
    """The Ray actor behind a proxy has died."""


class ReplicaInterface(Protocol):
    """What the control asks of a `Replica`. Through a proxy, any method may raise `ReplicaDiedError`."""

    async def show(self, view: View, salt: bytes) -> None:
        """Takes a new view of the upstreams, and ends the requests on those that no longer serve.

        Args:
            view: Each upstream's state, and the versions of the weights.
            salt: The store's secret, with which the replica hashes requests into keys.
        """

    async def interrupt(self, which: Interruption) -> None:
        """Ends upstream requests before a weight update. Their calls go on after it.

        Args:
            which: The requests to end.
        """

    async def expect_aborts(self, request_ids: tuple[str, ...] | None) -> None:
        """Says that an abort is about to be sent to the upstreams, so that it is not taken for a fault.

        Args:
            request_ids: The ids that the abort names, or None if it is for all requests.
        """

    async def notify_of_retry(self, call_ids: list[str]) -> None:
        """Says that a retry waits for these calls, so a first try whose client has stopped reading must end.

        Args:
            call_ids: The calls of the first try. Those that this replica is not running are ignored.
        """

    async def ban_request(self, name: str) -> None:
        """Says that two servers have died under a request, which must be refused from now on.

        Args:
            name: The id of that call, or its key if all calls of its prompt are refused.
        """

    async def warm_up(self) -> None:
        """Has the fingerprint taken and the probes sent that a first chat would otherwise wait for."""

    async def take(self, prefixes: list[Prefix]) -> None:
        """Resumes stored calls in the replica's capture.

        Args:
            prefixes: Calls that no replica holds.
        """

    async def give(self, call_id: str) -> Prefix:
        """Releases a call, for a request that has arrived at another replica.

        Args:
            call_id: An idle call.

        Returns:
            All that the call held.

        Raises:
            InvalidValueError: The replica does not hold that call.
        """

    async def pack(self, call_ids: list[str]) -> tuple[list[str], Pack]:
        """Compresses a copy of these calls. The replica keeps them until `release`.

        Args:
            call_ids: The calls. Those that are running, gone or without a token are left out.

        Returns:
            The id of the call in each slot, and the pack.
        """

    async def release(self, call_ids: list[str]) -> None:
        """Forgets calls. One that is running goes on for its client, but is not kept afterwards.

        Args:
            call_ids: The calls. Those that the replica does not hold are ignored.
        """

    async def end_requests(self, why: str) -> None:
        """Ends every running request with the status 409, and waits a few seconds for their calls to stop.

        Args:
            why: The message for the clients.
        """

    async def inventory(self, versions: set[int], call_ids: list[str] | None = None) -> Inventory:
        """Truncates each idle call before its first token of lost weights, and releases the empty ones.

        Args:
            versions: The versions that are not lost.
            call_ids: The calls that were just recovered from a dead replica, or None for all calls.

        Returns:
            The idle calls that are left of those, and how many tokens were dropped.
        """

    async def count_tokens(self) -> Counter[int]:
        """Counts the tokens of all calls that the replica holds.

        Returns:
            How many there are of each version.
        """

    async def report(self) -> Counter[tuple[str, str]]:
        """Gives the replica's part of the `counts` in the status.

        Returns:
            Each count since the replica started, by its name and kind.
        """

    async def activity(self) -> Activity:
        """Gives the replica's load, by which the control finds stalled upstreams.

        Returns:
            Its requests and tokens on each upstream.
        """


class ReplicaHandle(NamedTuple):
    """The two ways in which the control reaches one replica."""

    replica: ReplicaInterface
    capture: object
    """What the `Checkpointer` is given to save the replica's calls: its capture, or its Ray actor."""


class ReplicaSet(dict[str, ReplicaHandle]):
    """The live replicas, by name."""

    @property
    def captures(self) -> list[object]:
        """Each replica's `capture`. A save asks for them from another thread, so the dict is copied first."""
        return [handle.capture for handle in list(self.values())]

    async def ask_all(self, ask: Callable[[ReplicaInterface], Awaitable[T]]) -> list[T]:
        """Calls `ask` on all replicas at once, and returns their answers.

        A replica that has died is left out of the answers. Its calls are recovered by `Control.replace`.
        """
        asking = (ask(handle.replica) for handle in self.values())
        answers = await asyncio.gather(*asking, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, ReplicaDiedError):
                raise answer
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def activity(self) -> Activity:
        """The load of all replicas together."""
        requests = Counter[str]()
        tokens = Counter[str]()
        waiting = 0
        for activity in await self.ask_all(lambda replica: replica.activity()):
            requests.update(activity.requests)
            tokens.update(activity.tokens)
            waiting += activity.waiting
        return Activity(requests, tokens, waiting)
