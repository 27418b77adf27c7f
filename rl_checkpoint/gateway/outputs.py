"""One sample of a client's request: what is asked for, the answer as it grows, and how that is stored.

A request with `n` or with several prompts has several samples, and the store keeps each as one *call*. A
route handler makes each one's `SampleSpec`, a `SampleRunner` fills its `SampleOutput`, and the handler
formats that for the client.

An answer is a list of `Piece`s: tokens that arrived together, with the server's own text and fields. A
replayed reply must look like the server's, so the pieces are stored as they came, in the call's column
`reply`, end to end and each as a msgpack array.

Invariant: a piece is appended together with its tokens, so a stored prefix never ends inside a piece.
"""

import dataclasses
from typing import Self

import msgpack
import numpy as np

from rl_checkpoint import Capture, Prefix
from rl_checkpoint.capture import inputs
from rl_checkpoint.engines.plan import rewind
from rl_checkpoint.wire import requests
from rl_checkpoint.wire.streams import Json, Piece, fields_of, spans

REPLY_COLUMN = "reply"


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    """What a request asks for in one sample, in the same terms for every route."""

    prompt_ids: np.ndarray
    body: Json
    """The request's body for this sample alone, without its prompt."""
    key_settings: Json
    """The settings that decide the answer, other than the model and the seed. They are hashed into the key by
    which a later request finds the stored call."""
    model: str | None
    request_id: str
    seed: int | None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    include_stop_text: bool = False
    """Whether the client wants the text of the stop string or the end token."""
    skip_special_tokens: bool = True

    @classmethod
    def of(
        cls,
        prompt: object,
        body: Json,
        key_settings: Json,
        request: requests.RequestFields,
        sampling: requests.SamplingFields,
    ) -> Self:
        """Makes a spec of a parsed request. `prompt` must be token ids. An empty one is a `ValueError`."""
        prompt_ids = inputs.token_ids(prompt)
        if not len(prompt_ids):
            raise ValueError("the prompt is empty")
        return cls(
            prompt_ids=prompt_ids,
            body=body,
            key_settings=key_settings,
            model=request.model,
            request_id=request.request_id or "",
            seed=sampling.seed,
            max_tokens=sampling.max_tokens,
            min_tokens=sampling.min_tokens or 0,
            stop_strings=sampling.stops,
            include_stop_text=bool(sampling.include_stop_str_in_output),
            skip_special_tokens=sampling.skip_special_tokens is not False,
        )


@dataclasses.dataclass(eq=False)
class SampleOutput:
    """One sample's answer so far, and how much of it the client has been sent."""

    spec: SampleSpec
    index: int
    """The sample's position among those of its request."""
    call_id: str
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    """This list only grows, or is replaced by another. So a reader may hold on to it across an `await`."""
    tokens: int = 0
    reused_tokens: int = 0
    """How many of the tokens came from the store."""
    is_done: bool = False
    """Whether the task that generates the sample has ended, with an answer or with an error."""
    sent_pieces: int = 0
    sent_tokens: int = 0
    last_known_version: int = 0
    """If some tokens have no policy version, the oldest version that may have sampled them."""
    rewinds: int = 0
    """How often tokens were dropped to be sampled again."""

    def add(self, piece: Piece) -> None:
        """Appends a piece to the answer."""
        self.pieces.append(piece)
        self.tokens += len(piece.ids)

    def set_pieces(self, pieces: list[Piece]) -> None:
        """Replaces the answer."""
        self.pieces = pieces
        self.tokens = sum(len(piece.ids) for piece in pieces)
        self.reused_tokens = min(self.reused_tokens, self.tokens)

    def take_unsent(self) -> list[Piece]:
        """Returns the pieces that the client has not been sent, and counts them as sent."""
        unsent = self.pieces[self.sent_pieces :]
        self.sent_pieces = len(self.pieces)
        self.sent_tokens = self.tokens
        return unsent

    @property
    def newest_version(self) -> int:
        """The policy version of the last token that has one."""
        known = (piece.version for piece in reversed(self.pieces) if piece.ids and piece.version is not None)
        return next(known, self.last_known_version)

    @property
    def has_text(self) -> bool:
        """Whether the server sends text beside the token ids."""
        return bool(self.pieces) and self.pieces[0].text is not None

    @property
    def has_finish_reason(self) -> bool:
        """Whether the last token has come. One piece with further fields may follow the finish reason."""
        return any(piece.ends for piece in self.pieces[-2:])

    @property
    def last_fields(self) -> Json:
        """The fields that the server sent with the end of the answer, such as the finish reason."""
        return fields_of(self.pieces[-2:])

    def answer_ids(self) -> list[int]:
        """Returns the generated token ids."""
        return [token for piece in self.pieces for token in piece.ids]

    def all_ids(self) -> np.ndarray:
        """Returns the prompt and the generated tokens, which together are the prompt of a continuation."""
        if answer := self.answer_ids():
            return np.concatenate([self.spec.prompt_ids, np.array(answer, np.uint32)])
        return self.spec.prompt_ids

    def version_spans(self, first_version: int) -> list[Json]:
        """Returns the runs of tokens that share a policy version, as the reply reports them.

        A version before `first_version` is reported as None, since it has turned out to cover more than one
        set of weights.
        """
        runs = ((piece.version, len(piece.ids)) for piece in self.pieces if piece.ids)
        return spans((None if (version or 0) < first_version else version, count) for version, count in runs)


def columns_of(piece: Piece) -> dict[str, np.ndarray]:
    """Returns the `columns` argument with which a capture stores the piece."""
    return {REPLY_COLUMN: np.frombuffer(msgpack.packb(piece), np.uint8)}


def pieces_of(prefix: Prefix) -> list[Piece]:
    """Returns the pieces of a stored call."""
    return pieces_in(prefix.columns[REPLY_COLUMN].tobytes()) if REPLY_COLUMN in prefix.columns else []


def pieces_in(column: bytes) -> list[Piece]:
    """Parses the bytes of a call's `reply` column."""
    unpacker = msgpack.Unpacker(max_buffer_size=0, strict_map_key=False)
    unpacker.feed(column)
    return [Piece(*fields) for fields in unpacker]


def token_ids_in(column: bytes) -> list[int]:
    """Returns the token ids in a call's `reply` column. It skips the other fields, which is faster."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    unpacker.feed(column)
    token_ids: list[int] = []
    while unpacker.tell() < len(column):
        field_count = unpacker.read_array_header()
        token_ids += unpacker.unpack()
        for _ in range(field_count - 1):
            unpacker.skip()
    return token_ids


def pieces_within(pieces: list[Piece], tokens: int) -> list[Piece]:
    """Returns the pieces that lie wholly within the first `tokens` tokens."""
    count = 0
    while tokens > 0 and count < len(pieces) and len(pieces[count].ids) <= tokens:
        tokens -= len(pieces[count].ids)
        count += 1
    return pieces[:count]


def truncate_call(capture: Capture, call_id: str, tokens: int) -> None:
    """Truncates a call, finished or not, to the whole pieces within its first `tokens` tokens."""
    prefix = capture.prefix(call_id)
    if tokens < len(prefix.token_ids):
        kept = pieces_within(pieces_of(prefix), tokens)
        kept_bytes = sum(len(msgpack.packb(piece)) for piece in kept)
        rewind(capture, prefix, sum(len(piece.ids) for piece in kept), rows={REPLY_COLUMN: kept_bytes})
