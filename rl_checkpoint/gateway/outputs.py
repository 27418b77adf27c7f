"""One sample of a request: what is asked for, and its reply as it grows."""

import dataclasses
from typing import Self

import numpy as np

from rl_checkpoint.capture import inputs
from rl_checkpoint.wire import requests
from rl_checkpoint.wire.streams import Json, Piece, fields_of, spans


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
    limit: int | None = None
    min_tokens: int = 0
    stops: tuple[str, ...] = ()
    keeps_stop: bool = False
    """Whether the client wants the text of the stop string or the end token."""
    skips_special_tokens: bool = True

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
            sampling.skip_special_tokens is not False,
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
    rewinds: int = 0
    """How often it has gone back, to draw a part again."""

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.tokens += len(piece.ids)

    def set_pieces(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.tokens = sum(len(piece.ids) for piece in pieces)
        self.reused = min(self.reused, self.tokens)

    def take_unsent(self) -> list[Piece]:
        """The pieces that the client has not been sent, and now will be."""
        unsent = self.pieces[self.sent :]
        self.sent, self.sent_tokens = len(self.pieces), self.tokens
        return unsent

    @property
    def newest_version(self) -> int:
        """That of its last token whose weights are known."""
        known = (piece.version for piece in reversed(self.pieces) if piece.ids and piece.version is not None)
        return next(known, self.unknown_since)

    @property
    def has_text(self) -> bool:
        return bool(self.pieces) and self.pieces[0].text is not None

    @property
    def has_ended(self) -> bool:
        """Whether its last token has come. A piece with further fields may follow the one that says so."""
        return any(piece.ends for piece in self.pieces[-2:])

    @property
    def last_fields(self) -> Json:
        return fields_of(self.pieces[-2:])

    def answer_ids(self) -> list[int]:
        return [token for piece in self.pieces for token in piece.ids]

    def all_ids(self) -> np.ndarray:
        answer = self.answer_ids()
        return np.concatenate([self.spec.ids, np.array(answer, np.uint32)]) if answer else self.spec.ids

    def version_spans(self, first_version: int) -> list[Json]:
        """Earlier versions than that have turned out to be of more than one set of weights."""
        runs = ((piece.version, len(piece.ids)) for piece in self.pieces if piece.ids)
        return spans((None if (version or 0) < first_version else version, count) for version, count in runs)
