"""Has vLLM turn the tokens of a chat's answer into a message, into deltas, or into their names."""

from functools import partial

import numpy as np

from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.routes.exchange import without
from rl_checkpoint.wire import tokenizer, vllm_chat
from rl_checkpoint.wire.streams import Json, Piece

_NAMING_CONTEXT = 4
"""vLLM names a part of a character by this many tokens before it."""


class Derenderer:
    """`chat` is the client's request, and `prompt` what it was rendered to."""

    def __init__(self, caller: Caller, chat: Json, prompt: np.ndarray) -> None:
        self._caller = caller
        self._chat = chat
        self._prompt = prompt

    async def choice(self, ids: list[int], logprobs: list[Json] | None = None) -> Json:
        request = vllm_chat.derender_request(self._chat, self._prompt, ids, logprobs)
        choice: Json = (await self._caller.json(vllm_chat.DERENDER, request))["choices"][0]
        return choice

    async def delta(self, ids: list[int], state: Json | None, *, is_last: bool) -> tuple[Json, Json]:
        """What further tokens add to a stream, and the state for the tokens after them."""
        request = vllm_chat.chunk_request(self._chat, self._prompt, ids, state, is_last=is_last)
        reply = await self._caller.json(vllm_chat.DERENDER, request)
        delta = vllm_chat.without_nulls(reply["chunk"]["choices"][0]["delta"])
        return without(delta, "role"), reply["stream_state"]

    async def spelled(self, ids: list[int]) -> tuple[list[str], range]:
        """The text of each token, and which tokens are the reasoning.

        A letter after them shows whether the reasoning is still open, where it has no text yet.
        """
        letter = partial(tokenizer.encode_fragment, self._caller.json, "x")
        asked = ids + await self._caller.upstreams.findings.get("a letter", letter)
        choice = await self.choice(asked, _only_to_name(asked))
        names = [entry["token"] for entry in choice["logprobs"]["content"]]
        span = vllm_chat.reasoning_span(names, choice["message"].get("reasoning"))
        return names[: len(ids)], range(len(ids))[span.start : span.stop]

    async def logprobs(self, pieces: list[Piece], start: int = 0, end: int | None = None) -> Json | None:
        """Those of the pieces from `start` to `end`. The token route's come last, and have ids for names."""
        if not self._chat.get("logprobs"):
            return None
        entries = [entry for piece in pieces[start:end] if piece.rows for entry in piece.rows[0]]
        if by_id := [entry for entry in entries if "token_id" in entry]:
            ids = [token for piece in pieces[:end] for token in piece.ids]
            context = ids[: len(ids) - len(by_id)][-_NAMING_CONTEXT:]
            named = (await self.choice([], _only_to_name(context) + by_id))["logprobs"]["content"]
            pairs = zip(named[len(context) :], by_id, strict=True)
            entries[-len(by_id) :] = [vllm_chat.as_the_chat_asks(*pair, self._chat) for pair in pairs]
        return {"content": entries}


def _only_to_name(ids: list[int]) -> list[Json]:
    return [{"token_id": token, "logprob": 0} for token in ids]
