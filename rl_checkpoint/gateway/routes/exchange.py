"""What the recorded routes share: a client's request as a list of samples, and the way to its reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.answer_text import AnswerText
from rl_checkpoint.gateway.answers import refusal
from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.outputs import Output, SampleSpec
from rl_checkpoint.gateway.settings import MAX_PROMPT_TOKENS, MAX_RUNNING
from rl_checkpoint.gateway.traits import Traits
from rl_checkpoint.wire import requests, settings
from rl_checkpoint.wire.client import JSON_TYPE, Answer, Headers, encoded
from rl_checkpoint.wire.streams import Json, Piece, Stream

DONE = b"data: [DONE]\n\n"
_EVENT_STREAM = [("Content-Type", "text/event-stream; charset=utf-8")]
_OF_ONE_REPLY = ("content-type", "date")
_PROMPTS = ("prompt", "token_ids", "input_ids")


class NotContinuedError(Exception):
    """The request must be recorded whole. `reason` is a word for the metrics, and `cause` is for the log."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(reason, cause)
        self.reason = reason
        self.cause = cause


def without_token_ids() -> NotContinuedError:
    return NotContinuedError("no_token_ids", "an upstream that gives no token ids on this route")


class Recorded(ABC):
    """A request that the gateway records. `prepare` fills `specs`."""

    path: str
    keep_alive = b": keep-alive\n\n"
    """What a stream gets while a break keeps it silent."""
    opens_at_once = True
    """Whether a stream's headers may leave before its first event."""

    def __init__(self, body: Json, caller: Caller) -> None:
        self.body = body
        self.caller = caller
        self.traits = Traits(caller)
        self.streams = bool(body.get("stream"))
        self.specs: list[SampleSpec] = []
        self.reply_headers: Headers = []
        """Those of the first upstream response that brought tokens, if there was one."""
        self.usual_headers: Headers = []

    @abstractmethod
    async def prepare(self) -> None: ...

    @abstractmethod
    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        """The reply to a client that does not stream. `notes` are the gateway's own fields for each."""

    @abstractmethod
    async def frames(self, output: Output, note: Json | None) -> bytes:
        """The events for what a streaming client has not been sent. A `note` says that the sample is over."""

    @abstractmethod
    def has_unsent(self, output: Output) -> bool:
        """Whether `frames` may have something new for a sample that is not over."""

    def last_frames(self, outputs: list[Output]) -> bytes:
        return b""

    def error_frames(self, event: Json) -> bytes:
        return framed([event]) + DONE

    def headers(self) -> Headers:
        """The server's own, with the type of the reply that the client has asked for."""
        others = [
            pair for pair in self.reply_headers or self.usual_headers if pair[0].lower() not in _OF_ONE_REPLY
        ]
        return [*others, *(_EVENT_STREAM if self.streams else JSON_TYPE)]


class Exchange(Recorded):
    """A request whose samples go on from their tokens. `prepare` raises `NotContinuedError` for any other."""

    wire: ClassVar[type[Stream]]
    """The upstream's stream on which its samples go on."""

    def __init__(self, body: Json, caller: Caller) -> None:
        super().__init__(body, caller)
        msgspec.convert(body.get("stream"), bool | None)

    @abstractmethod
    def stream(self, output: Output, seed: int | None, *, is_bridge: bool) -> Stream:
        """The upstream request for what the output lacks. A bridge over an open `Seam` is for one token."""

    @abstractmethod
    def text(self, spec: SampleSpec) -> AnswerText: ...

    @abstractmethod
    async def missing_fields(self, output: Output) -> Json | None:
        """What a finished reply needs and its streams did not bring, such as the expert routes."""

    def may_come_in_chunks(self) -> bool:
        """Whether neither its client nor the way in which it goes on could tell chunks from single tokens."""
        return False

    async def tokens_to_keep(self, output: Output) -> int:
        """From how many of its tokens a call can go on. The rest must be drawn again."""
        return output.tokens

    async def with_names(self, output: Output, piece: Piece) -> Piece:
        """A bridge's piece, with the text of each token in its log-probs."""
        return piece

    async def outlasts_an_update(self, output: Output) -> bool:
        """Whether its upstream request must be left to run, since the call could not go on after it."""
        return False

    def has_unsent(self, output: Output) -> bool:
        return output.sent < len(output.pieces) and not output.has_ended

    def last_frames(self, outputs: list[Output]) -> bytes:
        return DONE


def framed(events: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % encoded(event) for event in events])


def compact(body: Json) -> Json:
    """Puts a request's token ids into arrays, which take a tenth of the memory of lists."""
    for name in _PROMPTS:
        if isinstance(given := body.get(name), list) and given:
            with suppress(CheckpointError):  # They are texts, or something that the server will refuse.
                is_nested = isinstance(given[0], list)
                body[name] = list(map(inputs.token_ids, given)) if is_nested else inputs.token_ids(given)
    return body


def rest_of(
    output: Output, seed: int | None, kind: type[requests.Sampling] = requests.Sampling, *, is_bridge: bool
) -> Json:
    """The sampling settings in which a request for what the output lacks differs from the client's."""
    spec, done = output.spec, output.tokens
    limit = 1 if is_bridge else spec.limit and spec.limit - done
    least = max(0, spec.min_tokens - done)
    rest = kind(
        n=1,
        seed=seed,
        max_tokens=limit,
        min_tokens=(min(least, 1) if is_bridge else least) if spec.min_tokens else None,
        stop=[] if is_bridge and spec.stops else None,
    )
    return key_settings(msgspec.to_builtins(rest))


def prompts_of(given: Any) -> tuple[list[Any], bool]:
    """The prompts of a field that holds one or a list, as text or ids, and whether it is a list of them."""
    is_list = isinstance(given, list) and isinstance(given[0], np.ndarray | str)
    return given if is_list else [given], is_list


def sample_count(n: int | None, prompts: int) -> int:
    count = n or 1
    if count * prompts > MAX_RUNNING:
        raise refusal(400, f"a request may ask for {MAX_RUNNING:,} samples, not {count * prompts:,}")
    return count


def check_size(specs: list[SampleSpec]) -> None:
    """Each sample is an upstream request of its own, with the whole prompt."""
    if (tokens := sum(len(spec.ids) for spec in specs)) > MAX_PROMPT_TOKENS:
        raise refusal(
            400, f"n times the tokens of a request's prompts may be {MAX_PROMPT_TOKENS:,}, not {tokens:,}"
        )


def without(values: Mapping[str, Any], *names: str) -> Json:
    return {name: value for name, value in values.items() if name not in names}


def key_settings(values: Mapping[str, Any], *ignored: str) -> Json:
    return {name: value for name, value in values.items() if value is not None and name not in ignored}


def check_continuable(values: Mapping[str, Any], *, penalises_prompt: bool = True) -> None:
    for kind, name in settings.obstacles(values, penalises_prompt=penalises_prompt).items():
        raise NotContinuedError(settings.PENALTY if kind == settings.REPETITION else kind, f"{name!r:.60}")
