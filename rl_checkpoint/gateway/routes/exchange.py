"""What the recorded routes share: a request as a list of samples, and each sample's reply as it grows."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.engines.resume import Request
from rl_checkpoint.gateway.answers import Json, refusal
from rl_checkpoint.gateway.pieces import Piece, joined
from rl_checkpoint.gateway.settings import MAX_RUNNING
from rl_checkpoint.gateway.upstreams import Caller
from rl_checkpoint.runtime import checks

UNLABELLED = "default"
"""What both servers call weights that nobody has named."""


class NotRecordedError(Exception):
    """The request must pass through as it is. The argument is the reason, in a word, for the metrics."""


@dataclasses.dataclass(frozen=True)
class Ask:
    """One sample that a request asks for."""

    ids: np.ndarray
    body: Json
    """The request for this sample alone, without its prompt."""
    settings: Json
    """All of it that decides the answer, but for the model and the seed."""
    model: str | None
    seed: int | None
    limit: int | None
    min_tokens: int
    stops: tuple[str, ...]
    keeps_stop: bool
    """Whether the client wants the text of the stop string or the end token."""
    request_id: str = ""

    def __post_init__(self) -> None:
        """It raises on what a server would refuse too, and the request then goes to the server."""
        if not (len(self.ids) and all(type(stop) is str and stop for stop in self.stops)):
            raise ValueError
        for number in (self.min_tokens, 0 if self.limit is None else self.limit - 1):
            checks.whole_number("a limit", number)
        if not isinstance(self.model, str | None) or not isinstance(self.request_id, str):
            raise TypeError
        if self.seed is not None:
            checks.whole_number("seed", self.seed, -(2**63))


@dataclasses.dataclass(eq=False)
class Output:
    """One sample's reply so far."""

    ask: Ask
    index: int
    call_id: str
    pieces: list[Piece]
    reused: int
    """How many of its tokens were stored before this request."""
    is_over: bool = False
    sent: int = 0
    """How many pieces a streaming client has been sent, and `sent_tokens` how many tokens."""
    sent_tokens: int = 0
    withheld: str = ""
    """Text that has not been sent, since a stop string may begin in it."""

    @property
    def has_ended(self) -> bool:
        """Whether its last token has come. A piece with further fields may follow the one that says so."""
        return any(piece.ends for piece in self.pieces[-2:])

    @property
    def last_fields(self) -> Json:
        return joined(self.pieces[-2:]).fields or {}

    def all_ids(self) -> np.ndarray:
        answer = [token for piece in self.pieces for token in piece.ids]
        return np.concatenate([self.ask.ids, np.array(answer, np.uint32)]) if answer else self.ask.ids

    def spans(self, field: str) -> list[Json]:
        """The runs of tokens whose pieces agree in `field`."""
        spans: list[Json] = []
        for value, pieces in groupby(
            (one for one in self.pieces if one.ids), lambda one: getattr(one, field)
        ):
            start = spans[-1]["end"] if spans else 0
            spans.append(
                {"version": value, "start": start, "end": start + sum(len(one.ids) for one in pieces)}
            )
        return spans

    def labelled_spans(self, fields: Json) -> list[Json] | None:
        """The server's `weight_versions`. It gave them for the last request, so we add the earlier ones."""
        if not (own := fields.get("weight_versions")):
            return None if own is None else []
        before = sum(len(piece.ids) for piece in self.pieces) - own[-1]["end"]
        last = next((piece.version for piece in reversed(self.pieces) if piece.ids), 0)
        labels = [
            piece.label or (own[0]["version"] if piece.version == last else UNLABELLED)
            for piece in self.pieces
            for _ in piece.ids
        ][: max(before, 0)]
        labels += [span["version"] for span in own for _ in range(span["start"], span["end"])]
        spans: list[Json] = []
        for label, run in groupby(labels):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": label, "start": start, "end": start + len(list(run))})
        return spans or list(own)


class Reader(ABC):
    """One upstream request: its `body`, and the reading of its events."""

    abort: tuple[str, Json] | None = None
    """The route and body that end it, where hanging up is not enough."""

    def __init__(self, body: Json, request: Request) -> None:
        self.body, self.limit, self.is_first = body, request.max_tokens, not request.in_mid_turn
        self.count = self.sound = 0
        """The tokens that have come, and how many of them the server's own count has confirmed."""
        self.is_over = False

    @abstractmethod
    def read(self, events: list[Json]) -> Piece: ...


class Exchange(ABC):
    """A client's request on one route. `prepare` fills `asks`, or raises `NotRecordedError`."""

    path: ClassVar[str]
    upstream_path: ClassVar[str]
    streams_as_it_goes: ClassVar[bool] = True

    def __init__(self, body: Json, caller: Caller) -> None:
        self.body, self.caller = body, caller
        self.streams = flag(body.get("stream"))
        self.asks: list[Ask] = []

    @abstractmethod
    async def prepare(self) -> None: ...

    @abstractmethod
    def reader(self, ask: Ask, request: Request, seed: int | None) -> Reader:
        """The upstream request for what `request` lacks."""

    @abstractmethod
    def logprobs(self, piece: Piece) -> Sequence[float]:
        """The log-probs of the piece's tokens. They are empty if the client has not asked for them."""

    @abstractmethod
    def reason(self, fields: Json) -> str | None:
        """Why the reply with these fields has ended."""

    @abstractmethod
    def matched(self, fields: Json) -> str | int | None:
        """The stop string or the token that ended it, if the server names one."""

    @abstractmethod
    def ended(self, reason: str) -> Json:
        """The fields of a reply that has ended for this reason."""

    @abstractmethod
    def stopped(self, stop: str) -> Json:
        """The fields of a reply that has ended at this stop string."""

    @abstractmethod
    async def decode(self, ask: Ask, ids: list[int]) -> str: ...

    @abstractmethod
    async def keys_noise(self, ask: Ask) -> bool: ...

    @abstractmethod
    async def missing_fields(self, output: Output) -> Json | None:
        """What a finished reply needs and its stream did not bring: the expert routes."""

    @abstractmethod
    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        """The reply to a client that does not stream. `notes` are the gateway's own fields for each."""

    @abstractmethod
    async def events(self, output: Output, note: Json | None) -> list[Json]:
        """The events for what a streaming client has not been sent. A `note` says that the sample is over."""

    def last_events(self, outputs: list[Output]) -> list[Json]:
        return []

    def hides_last(self, ask: Ask, piece: Piece) -> bool:
        """Whether the piece ends with an end token whose text the client does not get."""
        if not (piece.ends and piece.fields and piece.ids) or ask.keeps_stop:
            return False
        return self.reason(piece.fields) == "stop" and not isinstance(self.matched(piece.fields), str)

    async def unsent(self, output: Output, *, is_last: bool) -> Piece:
        """What the client has not been sent, and now will be.

        We have the upstream leave stop strings in its text, so that it holds no text back that a failure
        would lose. So here we do what it would have done.
        """
        ask, piece = output.ask, joined(output.pieces[output.sent :])
        output.sent, output.sent_tokens = len(output.pieces), output.sent_tokens + len(piece.ids)
        if not ask.stops or ask.keeps_stop or (piece.text is None and not output.withheld):
            return piece
        text = output.withheld + (piece.text or "")
        if not is_last:
            shown = max(0, len(text) - max(map(len, ask.stops)) + 1)
            output.withheld = text[shown:]
            return piece._replace(text=text[:shown])
        return piece._replace(text=await self.without_end(ask, piece, text))

    async def without_end(self, ask: Ask, piece: Piece, text: str) -> str:
        """The text without the stop string or the end token."""
        if self.hides_last(ask, piece):
            return text.removesuffix(await self.decode(ask, piece.ids[-1:]))
        stop = self.matched(piece.fields or {})
        return text[: text.rindex(stop)] if isinstance(stop, str) and stop in text else text


def flag(value: object) -> bool:
    if not isinstance(value, bool | None):
        raise TypeError
    return bool(value)


def as_ids(values: object) -> np.ndarray:
    return inputs.token_ids(values)


def prompts_of(given: Any) -> tuple[list[Any], bool]:
    """The prompts of a field that holds one or a list, as text or ids, and whether it is a list of them."""
    is_list = isinstance(given, list) and isinstance(given[0], list | str)
    return given if is_list else [given], is_list


def sample_count(n: object, prompts: int) -> int:
    count = checks.whole_number("n", 1 if n is None else n, 1)
    if count * prompts > MAX_RUNNING:
        raise refusal(400, f"a request may ask for {MAX_RUNNING:,} samples, not {count * prompts:,}")
    return count


def stops_of(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def without(values: Mapping[str, Any], *names: str) -> Json:
    return {name: value for name, value in values.items() if name not in names}


def key_settings(values: Mapping[str, Any], *ignored: str) -> Json:
    return {name: value for name, value in values.items() if value is not None and name not in ignored}


def pass_through_if(values: Mapping[str, Any], reasons: Mapping[str, Iterable[str]]) -> None:
    """`reasons` lists, under each reason, the settings that a continued request could not honour."""
    for reason, names in reasons.items():
        if any(values.get(name) for name in names):
            raise NotRecordedError(reason)
