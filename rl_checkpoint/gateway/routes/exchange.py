"""What the recorded routes share: a request as a list of samples, and each sample's reply as it grows."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.settings import MAX_RUNNING
from rl_checkpoint.gateway.upstreams import Caller
from rl_checkpoint.wire import requests, settings
from rl_checkpoint.wire.streams import Json, Piece, Stream, before_stop, joined, spans


class NotRecordedError(Exception):
    """The request must pass through as it is. The argument is the reason, in a word, for the metrics."""


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    """One sample that a request asks for."""

    ids: np.ndarray
    body: Json
    """The request for this sample alone, without its prompt."""
    settings: Json
    """All of it that decides the answer, but for the model and the seed."""
    model: str | None
    request_id: str
    seed: int | None
    limit: int | None
    min_tokens: int
    stops: tuple[str, ...]
    keeps_stop: bool
    """Whether the client wants the text of the stop string or the end token."""

    @classmethod
    def of(
        cls, prompt: object, body: Json, key: Json, request: requests.Request, sampling: requests.Sampling
    ) -> Self:
        if not len(ids := inputs.token_ids(prompt)):
            raise ValueError("the prompt is empty")
        return cls(
            ids,
            body,
            key,
            request.model,
            request.request_id or "",
            sampling.seed,
            sampling.max_tokens,
            sampling.min_tokens or 0,
            sampling.stops,
            bool(sampling.include_stop_str_in_output),
        )


@dataclasses.dataclass(eq=False)
class Output:
    """One sample's reply so far."""

    spec: SampleSpec
    index: int
    call_id: str
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    tokens: int = 0
    reused: int = 0
    """How many of its tokens were stored before this request."""
    is_over: bool = False
    sent: int = 0
    """How many pieces a streaming client has been sent, and `sent_tokens` how many tokens."""
    sent_tokens: int = 0
    unknown_since: int = 0
    """If some tokens have no version, the oldest that they may be of."""
    withheld: str = ""
    """Text that has not been sent, since a stop string may begin in it."""

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.tokens += len(piece.ids)

    def set_pieces(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.tokens = sum(len(piece.ids) for piece in pieces)
        self.reused = min(self.reused, self.tokens)

    @property
    def newest_version(self) -> int:
        """That of its last token whose weights are known."""
        known = (piece.version for piece in reversed(self.pieces) if piece.ids and piece.version is not None)
        return next(known, self.unknown_since)

    @property
    def has_ended(self) -> bool:
        """Whether its last token has come. A piece with further fields may follow the one that says so."""
        return any(piece.ends for piece in self.pieces[-2:])

    @property
    def last_fields(self) -> Json:
        return joined(self.pieces[-2:]).fields or {}

    def all_ids(self) -> np.ndarray:
        answer = [token for piece in self.pieces for token in piece.ids]
        return np.concatenate([self.spec.ids, np.array(answer, np.uint32)]) if answer else self.spec.ids

    def version_spans(self, first_version: int) -> list[Json]:
        """Earlier versions than that have turned out to be of more than one set of weights."""
        runs = ((piece.version, len(piece.ids)) for piece in self.pieces if piece.ids)
        return spans((None if (version or 0) < first_version else version, count) for version, count in runs)


class Exchange(ABC):
    """A client's request on one route. `prepare` fills `specs`, or raises `NotRecordedError`."""

    path: ClassVar[str]
    wire: ClassVar[type[Stream]]
    """The upstream's stream that its samples are generated on."""
    streams_as_it_goes: ClassVar[bool] = True

    def __init__(self, body: Json, caller: Caller) -> None:
        self.body = body
        self.caller = caller
        self.streams = bool(msgspec.convert(body.get("stream"), bool | None))
        self.specs: list[SampleSpec] = []

    @abstractmethod
    async def prepare(self) -> None: ...

    @abstractmethod
    def stream(self, output: Output, seed: int | None) -> Stream:
        """The upstream request for what the output lacks."""

    @abstractmethod
    async def decode(self, spec: SampleSpec, ids: list[int]) -> str: ...

    @abstractmethod
    async def keys_noise(self, spec: SampleSpec) -> bool: ...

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

    def hides_last(self, spec: SampleSpec, piece: Piece) -> bool:
        """Whether the piece ends with an end token whose text the client does not get."""
        if not (piece.ends and piece.fields and piece.ids) or spec.keeps_stop:
            return False
        reason, matched = self.wire.ending(piece.fields)
        return reason == "stop" and not isinstance(matched, str)

    async def unsent(self, output: Output, *, is_last: bool) -> Piece:
        """What the client has not been sent, and now will be.

        We have the upstream leave stop strings in its text, so that it holds no text back that a failure
        would lose. So here we do what it would have done.
        """
        spec, piece = output.spec, joined(output.pieces[output.sent :])
        output.sent, output.sent_tokens = len(output.pieces), output.sent_tokens + len(piece.ids)
        if not spec.stops or spec.keeps_stop or (piece.text is None and not output.withheld):
            return piece
        text = output.withheld + (piece.text or "")
        if not is_last:
            shown = max(0, len(text) - max(map(len, spec.stops)) + 1)
            output.withheld = text[shown:]
            return piece._replace(text=text[:shown])
        if self.hides_last(spec, piece):
            return piece._replace(text=text.removesuffix(await self.decode(spec, piece.ids[-1:])))
        return piece._replace(text=before_stop(text, self.wire.ending(piece.fields)[1]))


def rest_of(output: Output, seed: int | None, kind: type[requests.Sampling] = requests.Sampling) -> Json:
    """The sampling settings in which a request for what the output lacks differs from the client's."""
    spec, done = output.spec, output.tokens
    rest = kind(
        n=1,
        seed=seed,
        max_tokens=spec.limit and spec.limit - done,
        min_tokens=max(0, spec.min_tokens - done) if spec.min_tokens else None,
        include_stop_str_in_output=bool(spec.stops) or None,
    )
    return key_settings(msgspec.to_builtins(rest))


def prompts_of(given: Any) -> tuple[list[Any], bool]:
    """The prompts of a field that holds one or a list, as text or ids, and whether it is a list of them."""
    is_list = isinstance(given, list) and isinstance(given[0], list | str)
    return given if is_list else [given], is_list


def sample_count(n: int | None, prompts: int) -> int:
    count = n or 1
    if count * prompts > MAX_RUNNING:
        raise refusal(400, f"a request may ask for {MAX_RUNNING:,} samples, not {count * prompts:,}")
    return count


def without(values: Mapping[str, Any], *names: str) -> Json:
    return {name: value for name, value in values.items() if name not in names}


def key_settings(values: Mapping[str, Any], *ignored: str) -> Json:
    return {name: value for name, value in values.items() if value is not None and name not in ignored}


def check_continuable(values: Mapping[str, Any], *, penalises_prompt: bool = True) -> None:
    for obstacle in settings.obstacles(values, penalises_prompt=penalises_prompt):
        raise NotRecordedError(settings.PENALTY if obstacle == settings.REPETITION else obstacle)
