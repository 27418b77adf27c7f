"""What the token streams of vLLM and SGLang have in common.

A `Stream` is one streamed request, with the parser of its events. It turns each event into a `Piece`: some
tokens, with what the server said about them. A call that is interrupted has pieces from several requests,
which the gateway joins into one reply. A *label* is the server's own name for its weights, its
`weight_version`, whereas a *version* is our number for them.

A server's reply is untrusted input, so parse it inside `parsing()`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any, ClassVar, NamedTuple

from rl_checkpoint.errors import BadStreamError, EngineError

Json = dict[str, Any]

# What each server gives as the owner of its models. These also serve as our names for the kinds of server.
VLLM = "vllm"
SGLANG = "sglang"
UNLABELLED = "default"
"""The `weight_version` of weights that nobody has named, on both servers."""
BROKEN_CHARACTER = "\ufffd"
"""What a tokenizer makes of bytes that are no whole character."""

# JSON has no -inf, so vLLM sends -9999 in its place, and SGLang sends null.
_FLOOR = -9999


class Piece(NamedTuple):
    """Tokens that arrived together, with the server's own text and fields. The gateway stores these."""

    ids: list[int]
    text: str | None
    """None where the server gives no text."""
    rows: list[list[Any]]
    """One list for each name in the stream's `ROWS`, with an entry for each token, such as its log-prob.

    A list is empty if the server has not given it.
    """
    fields: Json | None = None
    """The reply's other fields. A call's first and last pieces have them, and the last has `finish_reason`.
    """
    version: int | None = None
    """Our number for the weights that drew the tokens, if it is known."""
    label: str | None = None
    """The server's own name for those weights, if it is known."""

    @property
    def ends(self) -> bool:
        """Whether this is the last piece of its answer."""
        return bool(self.fields and self.fields.get("finish_reason"))


def fields_of(pieces: Iterable[Piece]) -> Json:
    """Merges the pieces' fields. Later ones override earlier ones."""
    return {name: value for piece in pieces if piece.fields for name, value in piece.fields.items()}


def joined(pieces: Sequence[Piece]) -> Piece:
    """Concatenates pieces into one, which has the label of the first."""
    if len(pieces) == 1:
        return pieces[0]
    texts = [piece.text for piece in pieces if piece.text is not None]
    rows = zip(*(piece.rows for piece in pieces if piece.rows), strict=True)
    return Piece(
        list(chain.from_iterable(piece.ids for piece in pieces)),
        "".join(texts) if texts else None,
        [list(chain.from_iterable(parts)) for parts in rows],
        fields_of(pieces) or None,
        label=pieces[0].label if pieces else None,
    )


def unfinished_match(text: str, strings: Iterable[str]) -> int:
    """Returns how many of the text's last characters could be the beginning of one of the strings."""
    lengths = (
        length for string in strings for length in range(1, len(string)) if text.endswith(string[:length])
    )
    return max(lengths, default=0)


def spans(runs: Iterable[tuple[object, int]]) -> list[Json]:
    """Turns runs of tokens, each a version and a length, into spans with `version`, `start` and `end`.

    Neighbouring runs with the same version become one span.
    """
    found: list[Json] = []
    for version, group in groupby(runs, lambda run: run[0]):
        start = found[-1]["end"] if found else 0
        found.append({"version": version, "start": start, "end": start + sum(count for _, count in group)})
    return found


def labelled_spans(pieces: Sequence[Piece], fields: Json, newest_version: int) -> list[Json] | None:
    """Returns the `weight_versions` field for a call of several requests, or None if the server gives none.

    The spans in `fields` are exact, but cover only the last request's tokens. Each earlier token gets the
    label of its piece. A piece with no label gets the last request's first label if it is of
    `newest_version`.
    """
    if not (own := fields.get("weight_versions")):
        return None if own is None else []
    labels = [
        piece.label or (own[0]["version"] if piece.version == newest_version else UNLABELLED)
        for piece in pieces
        for _ in piece.ids
    ]
    del labels[max(len(labels) - own[-1]["end"], 0) :]
    labels += [span["version"] for span in own for _ in range(span["start"], span["end"])]
    return spans((label, 1) for label in labels) or list(own)


def relabelled(piece: Piece, labels: Mapping[str, str]) -> Piece:
    """Returns the piece with each label in it replaced as `labels` says, from old to new."""
    fields = dict(piece.fields or {})
    if fields.get("weight_version") in labels:
        fields["weight_version"] = labels[fields["weight_version"]]
    if given := fields.get("weight_versions"):
        fields["weight_versions"] = [
            span | {"version": labels.get(span["version"], span["version"])} for span in given
        ]
    label = piece.label and labels.get(piece.label, piece.label)
    return piece._replace(fields=piece.fields and fields, label=label)


class ErrorEventError(EngineError):
    """A stream has ended with an error event. `status` is the error's code, or else 500."""

    def __init__(self, event: Json) -> None:
        super().__init__(event)
        error = event["error"] if isinstance(event.get("error"), dict) else event
        code = str(error.get("code") or error.get("status_code"))
        self.event = event
        self.status = int(code) if code.isdecimal() and 400 <= int(code) < 600 else 500


class NoTokenIdsError(EngineError):
    """The server streams text without its token ids."""


class Stream(ABC):
    """One streamed request for one sample, and the parser of its events. It does no I/O.

    Each route that streams tokens has a subclass. `client.read_pieces` feeds it the events.

    Args:
        body: The request's JSON body.
        limit: The number of tokens that the body asks for, if it has a limit.
        is_first: Whether the sample has no tokens yet, so that this is its first request.
    """

    path: ClassVar[str]
    """The route that the request goes to."""
    PROMPT: ClassVar[str]
    """The field of the body that has the prompt's ids."""
    SETTINGS: ClassVar[str | None] = "sampling_params"
    """The field of the body that has the sampling settings, unless they lie in the body itself."""
    ROWS: ClassVar[tuple[str, ...]]
    """The server's names for a piece's `rows`."""
    is_labelled: ClassVar[bool] = False
    """Whether each event has the label of the weights."""
    abort: tuple[str, Json] | None = None
    """The route and body that end the request, where hanging up is not enough."""
    request_id: str | None = None
    """vLLM's own name for the request, by which it can be aborted. The first event has it."""

    def __init__(self, body: Json, limit: int | None, *, is_first: bool = True) -> None:
        self.body = body
        self.limit = limit
        self.is_first = is_first
        self.count = 0
        """How many tokens have come."""
        self.counted = 0
        """How many of those the server's own count has confirmed."""
        self.is_over = False
        """Whether the server has said that the request has ended."""
        self.has_ended_with_a_token = False
        """Whether the reason "stop" came in the same event as a token. Some servers send it later."""

    def set_chunk_size(self, tokens: int) -> None:
        """Asks for that many tokens in each event but the first and the last, whatever the body asked for."""
        settings = self.body if self.SETTINGS is None else self.body[self.SETTINGS]
        given = settings.get("stream_interval")
        is_valid = type(given) is int and given > 0  # An invalid value is left for the server to refuse.
        if is_valid or (given is None and tokens > 1):
            settings["stream_interval"] = tokens

    @abstractmethod
    def read(self, event: Json) -> Piece:
        """Parses the next event.

        Args:
            event: The event's JSON data.

        Returns:
            What the event adds to the answer.

        Raises:
            TransientError: The stream has gone wrong, and another request may do better.
            EngineError: The event reports an error, or shows that the server cannot serve the request.
        """

    def _add(self, tokens: int, counted: int | None) -> None:
        """Counts new tokens. Raises `BadStreamError` if that exceeds the limit or differs from `counted`.

        `counted` is the server's own count so far, if the event has one.
        """
        self.count += tokens
        if counted not in (None, self.count):
            problem = f"the server counts {counted}"
        elif self.limit is not None and self.count > self.limit:
            problem = f"{self.limit} were asked for"
        else:
            self.counted = counted or self.counted
            return
        raise BadStreamError(f"the stream brought {self.count} tokens, but {problem}", self.counted)

    @staticmethod
    @abstractmethod
    def logprobs(piece: Piece) -> Sequence[float]:
        """Reads the log-probs of the sampled tokens.

        Args:
            piece: A piece of this kind of stream.

        Returns:
            One log-prob for each token, or none if the request has not asked for them.
        """

    @staticmethod
    @abstractmethod
    def top_logprobs(piece: Piece) -> list[dict[int, float]]:
        """Reads the log-probs of the likeliest tokens.

        Args:
            piece: A piece of this kind of stream.

        Returns:
            For each token, those log-probs by token id.
        """

    @staticmethod
    def masks(piece: Piece) -> Sequence[Sequence[int]]:
        """Reads the sampling masks.

        Args:
            piece: A piece of this kind of stream.

        Returns:
            For each token, the ids that min-p, top-k and top-p left. It is empty if the route gives no masks.
        """
        return ()

    @staticmethod
    @abstractmethod
    def ending(fields: Json | None) -> tuple[str | None, str | int | None]:
        """Reads how an answer has ended.

        Args:
            fields: The `fields` of its last piece.

        Returns:
            The finish reason, and the stop string or token that matched. Either may be None.
        """

    @staticmethod
    @abstractmethod
    def ended(reason: str, stop: str | None = None) -> Json:
        """Writes an ending in the server's form, for an answer that we have ended ourselves.

        Args:
            reason: The finish reason.
            stop: The stop string that matched, if any.

        Returns:
            The `fields` for the answer's last piece.
        """


@contextmanager
def parsing() -> Iterator[None]:
    """Turns the errors that parsing a reply of the wrong shape raises into an `EngineError`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise EngineError(f"the server's reply has an unexpected form: {error!r}") from None


def logprob(value: float | None) -> float:
    """Reads a log-prob from JSON, in which the servers have stand-ins for -inf."""
    return -math.inf if value is None or value <= _FLOOR else float(value)
