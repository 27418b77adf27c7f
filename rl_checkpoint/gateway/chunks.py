"""Sizes the chunks in which vLLM streams an answer whose client waits for the whole reply anyway.

The gateway always streams from the server, so that it can save tokens as they come. An event for each token
is most of its CPU cost, so `ContinuedRunner` asks for many tokens in each event, by `stream_interval`.

Chunks can bias the lengths of answers. A chunk that ends an answer leaves the server at once, while any other
is buffered there until it is full. If buffered tokens were dropped and sampled afresh, the answer would get a
second chance to end among them, which favours short answers.

Invariant: buffered tokens are never sampled with fresh noise.

- Before the gateway ends a request, it *flushes* it: it aborts the request by its id, which makes vLLM send
  what is buffered.
- Tokens that die with a server or with the gateway are sampled again with the same seed, on a server whose
  noise depends only on the seed and the position. They come out the same, unless the weights have changed in
  between. That one chunk then has a second chance to end, as far as the new weights choose other tokens.
- A request for which either remedy might fail gets no chunks.
"""

from rl_checkpoint.wire.probes import Chunking

MAX_CHUNK_TOKENS = 256
_SLOWER_STEP = 1.04
_FASTER_STEP = 1.004
"""The factors by which the estimate of a server's pace moves after a slower and after a faster chunk. The
estimate settles where nine chunks in ten are faster. So the few requests at the end of a batch, which run
faster, hardly move it."""
_LATE_FACTOR = 2
"""A chunk is late if it takes this many times as long as it should."""
_MAX_LATE_CHUNKS = 2
"""After this many late chunks in a row, a request is sent again for smaller ones. A pause makes one late."""


class ChunkPacer:
    """Chooses the chunk size of one upstream request, and learns the server's pace from its chunks.

    Args:
        paces: For each server, the estimated seconds per token of a request. All of a replica's pacers share
            and update this dict.
        chunking: What a probe has found: a first estimate of the pace, and the route that aborts.
        root: The server's URL.
        target_seconds: How long a chunk should take.

    Attributes:
        chunk_tokens: How many tokens to ask for in each chunk.
        abort_path: The route that flushes the request.
        is_flushed: Whether the gateway has aborted the request to flush it. The client must not see that.
    """

    def __init__(self, paces: dict[str, float], chunking: Chunking, root: str, target_seconds: float) -> None:
        self._paces = paces
        self.root = root
        self._target_seconds = target_seconds
        pace = paces.setdefault(root, chunking.pace)
        self.chunk_tokens = max(1, min(MAX_CHUNK_TOKENS, int(target_seconds / pace)))
        self.abort_path = chunking.abort_path
        self.is_flushed = False
        self._last_arrival: float | None = None
        self._late_in_a_row = 0

    def observe(self, tokens: int, now: float) -> None:
        """Updates the server's pace with a chunk of `tokens` tokens that has arrived at the time `now`."""
        previous_arrival = self._last_arrival
        self._last_arrival = now
        # The first chunk has waited for a prefill, and a short one was sent early, so neither shows the pace.
        if previous_arrival is None or tokens < self.chunk_tokens:
            return
        paces = self._paces
        pace = (now - previous_arrival) / tokens
        paces[self.root] *= _SLOWER_STEP if pace > paces[self.root] else 1 / _FASTER_STEP
        is_late = self.chunk_tokens > 1 and pace * self.chunk_tokens > _LATE_FACTOR * self._target_seconds
        self._late_in_a_row = self._late_in_a_row + 1 if is_late else 0
        if self.is_too_slow:
            paces[self.root] = max(paces[self.root], pace)

    @property
    def is_too_slow(self) -> bool:
        """Whether the request should be flushed, and sent again with smaller chunks."""
        return self._late_in_a_row >= _MAX_LATE_CHUNKS
