"""What the servers' streams of tokens have in common. A server's reply is untrusted input."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from typing import Any, ClassVar, NamedTuple

from rl_checkpoint.errors import BadStreamError, EngineError

Json = dict[str, Any]

VLLM, SGLANG = "vllm", "sglang"
"""What each server gives as the owner of its models."""
UNLABELLED = "default"
"""The `weight_version` of weights that nobody has named, on both servers."""
BROKEN_CHARACTER = "\ufffd"
"""What a tokenizer makes of bytes that are no whole character."""

# JSON has no -inf, so vLLM sends -9999 in its place, and SGLang sends null.
_FLOOR = -9999


class Piece(NamedTuple):
    """Some tokens that arrived together, with the server's own text and fields. The gateway stores these."""

    ids: list[int]
    text: str | None
    """None where the server gives no text."""
    rows: list[list[Any]]
    """The route's lists that have an entry for each token, such as log-probs. They are empty if not given."""
    fields: Json | None = None
    """The reply's other fields, in a call's first and last pieces. The last has `finish_reason`."""
    version: int | None = None
    """Our number for the weights that drew the tokens, if it is known."""
    label: str | None = None
    """The server's own name for those weights, if it is known."""

    @property
    def ends(self) -> bool:
        return bool(self.fields and self.fields.get("finish_reason"))


def fields_of(pieces: Iterable[Piece]) -> Json:
    """Later fields override earlier ones."""
    return {name: value for piece in pieces if piece.fields for name, value in piece.fields.items()}


def joined(pieces: Sequence[Piece]) -> Piece:
    """One piece for all, with the label of the first."""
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
    """How many of the text's last characters could be the beginning of one of the strings."""
    lengths = (
        length for string in strings for length in range(1, len(string)) if text.endswith(string[:length])
    )
    return max(lengths, default=0)


def spans(runs: Iterable[tuple[object, int]]) -> list[Json]:
    """Joins neighbouring runs of tokens that have the same version. Each run is a version and a length."""
    found: list[Json] = []
    for version, group in groupby(runs, lambda run: run[0]):
        start = found[-1]["end"] if found else 0
        found.append({"version": version, "start": start, "end": start + sum(count for _, count in group)})
    return found


def labelled_spans(pieces: Sequence[Piece], fields: Json, newest_version: int) -> list[Json] | None:
    """The `weight_versions` of all pieces. Those in `fields` cover only the last request's tokens."""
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
    """The piece, with the new label for each old one wherever the server has named its weights."""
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
    """A stream has ended with an error. The error's code stands in for the HTTP status."""

    def __init__(self, event: Json) -> None:
        super().__init__(event)
        error = event["error"] if isinstance(event.get("error"), dict) else event
        code = str(error.get("code") or error.get("status_code"))
        self.event = event
        self.status = int(code) if code.isdecimal() and 400 <= int(code) < 600 else 500


class NoTokenIdsError(EngineError):
    """The server streams text without its token ids."""


class Stream(ABC):
    """One streamed request for one sample: its `body`, and a parser of its events. It does no I/O.

    `limit` is the number of tokens that the body asks for. `is_first` says that the sample has no tokens yet.
    """

    path: ClassVar[str]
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
        """How many of them the server's own count has confirmed."""
        self.is_over = False
        self.has_ended_with_a_token = False

    def set_chunk_size(self, tokens: int) -> None:
        """Asks for that many tokens in each event but the first and the last, whatever the body asked for."""
        settings = self.body if self.SETTINGS is None else self.body[self.SETTINGS]
        given = settings.get("stream_interval")
        # A size that is not valid is left for the server to refuse.
        if tokens > 1 if given is None else type(given) is int and given > 0:
            settings["stream_interval"] = tokens

    @abstractmethod
    def read(self, event: Json) -> Piece:
        """What the event adds. It raises `TransientError` if another request may do better."""

    def _add(self, tokens: int, counted: int | None) -> None:
        """Checks the tokens so far against the server's own count, where the event has one."""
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
        """The log-probs of the piece's tokens. They are empty if the request has not asked for them."""

    @staticmethod
    @abstractmethod
    def top_logprobs(piece: Piece) -> list[dict[int, float]]:
        """For each token, the log-probs of the likeliest tokens by id."""

    @staticmethod
    def masks(piece: Piece) -> Sequence[Sequence[int]]:
        """For each token, the ids that truncation left."""
        return ()

    @staticmethod
    @abstractmethod
    def ending(fields: Json | None) -> tuple[str | None, str | int | None]:
        """Why a reply with these fields has ended, and at which stop string or token."""

    @staticmethod
    @abstractmethod
    def ended(reason: str, stop: str | None = None) -> Json:
        """The fields of a reply that we have ended ourselves."""


@contextmanager
def parsing() -> Iterator[None]:
    """Turns what a reply of the wrong shape raises into an `EngineError`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise EngineError(f"the server's reply has an unexpected form: {error!r}") from None


def logprob(value: float | None) -> float:
    return -math.inf if value is None or value <= _FLOOR else float(value)
