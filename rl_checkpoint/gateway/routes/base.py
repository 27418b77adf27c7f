"""The interface of a route handler, which translates between one HTTP route and the rest of the gateway.

The rest of the gateway knows only *samples*: a `SampleSpec` says what is asked for, and a `SampleOutput`
holds the answer so far. One handler is made for each client request, and is used in three steps:

1. Parse: `prepare` turns the request's body into `specs`.
2. Generate: for each spec, a `ContinuedRunner` sends `upstream_request`, and again after each break.
3. Reply: a `ReplyWriter` formats the outputs with `whole_reply`, or with `next_events` as they grow.

Those four methods are all that a new route must write. The others are hooks with defaults. Step 2 belongs to
`ContinuedHandler`. A request that cannot be continued has a `WholeHandler`, and is sent upstream as it came.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.answer_text import AnswerText
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.error_replies import refusal
from rl_checkpoint.gateway.outputs import SampleOutput, SampleSpec
from rl_checkpoint.gateway.settings import MAX_PROMPT_TOKENS, MAX_RUNNING
from rl_checkpoint.gateway.traits import ServerTraits
from rl_checkpoint.wire import requests, settings
from rl_checkpoint.wire.client import JSON_TYPE, Headers, HttpReply, encoded
from rl_checkpoint.wire.streams import Json, Piece, Stream

DONE_EVENT = b"data: [DONE]\n\n"
_EVENT_STREAM_TYPE = [("Content-Type", "text/event-stream; charset=utf-8")]
_PER_REPLY_HEADERS = ("content-type", "date")
_PROMPT_FIELDS = ("prompt", "token_ids", "input_ids")


class NotContinuedError(Exception):
    """The request cannot be continued from its tokens, and must be recorded whole.

    Attributes:
        reason: One word for the metrics, such as `penalty`.
        cause: A phrase for the log, which completes "calls with ...".
    """

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(reason, cause)
        self.reason = reason
        self.cause = cause


def no_token_ids_error() -> NotContinuedError:
    """Returns the error to raise when the upstream sends only text on a route."""
    return NotContinuedError("no_token_ids", "an upstream that gives no token ids on this route")


class RouteHandler(ABC):
    """Parses one client request that the gateway records, and formats its reply as the server would.

    Attributes:
        body: The client's JSON.
        caller: Sends requests upstream with this client's headers.
        traits: Tells how the upstream servers behave.
        is_streamed: Whether the client wants server-sent events.
        specs: The request's samples, which `prepare` fills in.
        upstream_headers: The headers of the first upstream response, if there has been one.
        default_headers: The headers for a reply that comes wholly from the store.
    """

    path: str
    keep_alive_event = b": keep-alive\n\n"
    """What a stream gets while it waits for a server after a break."""
    sends_headers_early = True
    """Whether a stream's headers may be sent before its first event."""

    def __init__(self, body: Json, caller: UpstreamCaller) -> None:
        self.body = body
        self.caller = caller
        self.traits = ServerTraits(caller)
        self.is_streamed = bool(body.get("stream"))
        self.specs: list[SampleSpec] = []
        self.upstream_headers: Headers = []
        self.default_headers: Headers = []

    @abstractmethod
    async def prepare(self) -> None:
        """Parses the body into `specs`, and asks the upstream for what that needs, such as the prompt's ids.

        A malformed body may raise any error that reading it causes, such as `KeyError` or `ValueError`. The
        request is then recorded whole, and the upstream tells the client what is wrong.

        Raises:
            NotContinuedError: The request must be recorded whole.
            HTTPStatusError: The request is over a limit, or an upstream has refused what was asked.
        """

    @abstractmethod
    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        """Formats the reply for a client that does not stream.

        Args:
            outputs: All samples, which are done.
            gateway_fields: For each sample, an object with the `rl_checkpoint` field that goes into the
                reply.

        Returns:
            The reply, with its headers.
        """

    @abstractmethod
    async def next_events(self, output: SampleOutput, gateway_field: Json | None) -> bytes:
        """Formats what a streaming client has not been sent of one sample, and counts that as sent.

        Args:
            output: The sample.
            gateway_field: None while the sample runs. Once it is done, an object with the `rl_checkpoint`
                field that goes into its last event.

        Returns:
            Server-sent events, which may be none.

        Raises:
            DivergedError: The answer no longer begins with what the client has been sent.
        """

    def has_unsent(self, output: SampleOutput) -> bool:
        """Tells whether to call `next_events` for a sample that is not done yet.

        Args:
            output: The sample.

        Returns:
            Whether it has new pieces. Its last ones wait until it is done, and go out with the gateway's
            field.
        """
        return output.sent_pieces < len(output.pieces) and not output.has_finish_reason

    def closing_events(self, outputs: list[SampleOutput]) -> bytes:
        """Formats the end of a stream.

        Args:
            outputs: All samples, which are done.

        Returns:
            The events that follow those of the last sample.
        """
        return DONE_EVENT

    def error_events(self, error: Json) -> bytes:
        """Formats the end of a stream that has failed.

        Args:
            error: The body of the error reply.

        Returns:
            The stream's last events.
        """
        return encode_events([error]) + DONE_EVENT

    def reply_headers(self) -> Headers:
        """Returns the server's own headers, with the content type that the client has asked for."""
        headers = self.upstream_headers or self.default_headers
        kept = [(name, value) for name, value in headers if name.lower() not in _PER_REPLY_HEADERS]
        return [*kept, *(_EVENT_STREAM_TYPE if self.is_streamed else JSON_TYPE)]


class ContinuedHandler(RouteHandler):
    """Handles a request whose samples continue from their tokens after a break."""

    stream_type: ClassVar[type[Stream]]
    """Parses the upstream's events, and reads and writes the fields of its pieces."""
    text_rules: ClassVar[type[AnswerText]]
    """How the upstream turns tokens into text."""

    def __init__(self, body: Json, caller: UpstreamCaller) -> None:
        super().__init__(body, caller)
        msgspec.convert(body.get("stream"), bool | None)  # Any other type raises, and is left to the server.

    @abstractmethod
    def upstream_request(self, output: SampleOutput, seed: int | None, *, one_token: bool) -> Stream:
        """Makes the upstream request for the rest of a sample.

        Args:
            output: The sample so far, which may have no token yet.
            seed: The seed to sample with.
            one_token: Whether to ask for a single token and no stop strings, as `TextBoundary` may require.

        Returns:
            The request, which is streamed whether or not the client streams.
        """

    async def missing_fields(self, output: SampleOutput) -> Json:
        """Fetches the fields of an uninterrupted reply that the streams lacked, such as expert routes.

        Args:
            output: A sample that has its finish reason.

        Returns:
            The fields to add to those of its last piece.
        """
        return {}

    def allows_chunks(self) -> bool:
        """Returns whether the upstream may send many tokens in each event, with no effect on the reply."""
        return False

    async def tokens_to_keep(self, output: SampleOutput) -> int:
        """Finds the latest point from which a new upstream request can continue a sample.

        Args:
            output: The sample so far.

        Returns:
            How many of its tokens to keep. The rest are sampled again.
        """
        return output.tokens

    async def with_logprob_texts(self, output: SampleOutput, piece: Piece) -> Piece:
        """Corrects the texts of the tokens in the log-probs of a single-token request.

        Args:
            output: The sample before this token.
            piece: The request's piece.

        Returns:
            The piece, with the texts that an uninterrupted request would have given.
        """
        return piece

    async def must_run_through_update(self, output: SampleOutput) -> bool:
        """Tells whether a weight update must leave a sample's upstream request running.

        Args:
            output: The sample so far.

        Returns:
            True if the sample could not be continued after an interruption at this point.
        """
        return False


def encode_events(events: list[Json]) -> bytes:
    """Returns the objects as server-sent events."""
    return b"".join([b"data: %b\n\n" % encoded(event) for event in events])


def with_ids_as_arrays(body: Json) -> Json:
    """Turns the body's lists of token ids into arrays, in place. Those take a tenth of the memory."""
    for name in _PROMPT_FIELDS:
        prompt = body.get(name)
        if isinstance(prompt, list) and prompt:
            with suppress(CheckpointError):  # The list has texts, or something that the server will refuse.
                is_batch = isinstance(prompt[0], list)
                body[name] = list(map(inputs.token_ids, prompt)) if is_batch else inputs.token_ids(prompt)
    return body


def continuation_settings(
    output: SampleOutput,
    seed: int | None,
    sampling_type: type[requests.SamplingFields] = requests.SamplingFields,
    *,
    one_token: bool,
) -> Json:
    """Returns the sampling settings in which a request for the rest of a sample differs from the client's.

    `sampling_type` has the server's names for them. The other arguments are those of `upstream_request`.
    """
    spec = output.spec
    max_tokens = spec.max_tokens and spec.max_tokens - output.tokens
    min_tokens = max(0, spec.min_tokens - output.tokens)
    if one_token:
        max_tokens = 1
        min_tokens = min(min_tokens, 1)
    sampling = sampling_type(
        n=1,
        seed=seed,
        max_tokens=max_tokens,
        min_tokens=min_tokens if spec.min_tokens else None,
        stop=[] if one_token and spec.stop_strings else None,
    )
    return non_null_fields(msgspec.to_builtins(sampling))


def prompts_of(field: Any) -> tuple[list[Any], bool]:
    """Returns a field's prompts, as texts or arrays, and whether the field is a batch of them."""
    is_batch = isinstance(field, list) and isinstance(field[0], np.ndarray | str)
    return (field if is_batch else [field]), is_batch


def samples_per_prompt(n: int | None, prompt_count: int) -> int:
    """Returns a request's `n`, which is 1 by default. It raises a 400 if that makes too many samples."""
    n = n or 1
    if n * prompt_count > MAX_RUNNING:
        raise refusal(400, f"a request may ask for {MAX_RUNNING:,} samples, not {n * prompt_count:,}")
    return n


def check_prompt_tokens(specs: list[SampleSpec]) -> None:
    """Raises a 400 if the prompts are too large. A prompt counts once for each sample that sends it."""
    tokens = sum(len(spec.prompt_ids) for spec in specs)
    if tokens > MAX_PROMPT_TOKENS:
        raise refusal(
            400, f"n times the tokens of a request's prompts may be {MAX_PROMPT_TOKENS:,}, not {tokens:,}"
        )


def check_continuable(values: Mapping[str, Any], *, penalises_prompt: bool = True) -> None:
    """Raises `NotContinuedError` if a continuation could not honour one of these settings.

    `penalises_prompt` says whether the server's repetition penalty counts the prompt's tokens.
    """
    obstacles = settings.obstacles(values, penalises_prompt=penalises_prompt)
    if obstacles:
        kind, name = next(iter(obstacles.items()))
        raise NotContinuedError(settings.PENALTY if kind == settings.REPETITION else kind, f"{name!r:.60}")


def without(values: Mapping[str, Any], *names: str) -> Json:
    """Returns a copy without the named fields."""
    return {name: value for name, value in values.items() if name not in names}


def non_null_fields(values: Mapping[str, Any], *ignored: str) -> Json:
    """Returns a copy without the `ignored` fields and the null ones, which mean the same as absent ones."""
    return {name: value for name, value in values.items() if value is not None and name not in ignored}
