"""A client of vLLM's *derender* route, which turns an answer's token ids into what the chat route would send.

The route runs the server's own parsers for reasoning and tool calls, so the gateway needs none. `ChatHandler`
uses it for whole messages, and `ChatStream` for the deltas of a stream.
"""

from functools import partial

import numpy as np

from rl_checkpoint.gateway.answer_text import LOGPROB_CONTEXT_TOKENS
from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.routes.base import without
from rl_checkpoint.wire import tokenizer, vllm_chat
from rl_checkpoint.wire.streams import Json, Piece


class Derenderer:
    """Derenders the answers to the client's request `chat`, which was rendered to `prompt_ids`."""

    def __init__(self, caller: UpstreamCaller, chat: Json, prompt_ids: np.ndarray) -> None:
        self._caller = caller
        self._chat = chat
        self._prompt_ids = prompt_ids

    async def choice(self, ids: list[int], logprobs: list[Json] | None = None) -> Json:
        """Returns a choice with the message of these tokens, and the text of each token in `logprobs`."""
        request = vllm_chat.derender_request(self._chat, self._prompt_ids, ids, logprobs)
        choice: Json = (await self._caller.json(vllm_chat.DERENDER, request))["choices"][0]
        return choice

    async def delta(self, ids: list[int], state: Json | None, *, is_last: bool) -> tuple[Json, Json]:
        """Returns the delta that further tokens add to a stream, and the `state` for the next ones."""
        request = vllm_chat.chunk_request(self._chat, self._prompt_ids, ids, state, is_last=is_last)
        reply = await self._caller.json(vllm_chat.DERENDER, request)
        delta = vllm_chat.without_nulls(reply["chunk"]["choices"][0]["delta"])
        return without(delta, "role"), reply["stream_state"]

    async def token_texts_and_reasoning(self, ids: list[int]) -> tuple[list[str], range]:
        """Returns the text of each token, and the positions of the tokens that are the model's reasoning."""
        # A letter is appended, to show whether the reasoning is still open where it has no text yet.
        encode_letter = partial(tokenizer.encode_fragment, self._caller.json, "x")
        with_letter = ids + await self._caller.upstreams.findings.get("a letter", encode_letter)
        choice = await self.choice(with_letter, _dummy_logprobs(with_letter))
        texts = [entry["token"] for entry in choice["logprobs"]["content"]]
        reasoning = vllm_chat.reasoning_span(texts, choice["message"].get("reasoning"))
        return texts[: len(ids)], range(len(ids))[reasoning.start : reasoning.stop]

    async def logprobs(self, pieces: list[Piece], start: int = 0, end: int | None = None) -> Json | None:
        """Returns the chat route's `logprobs` for `pieces[start:end]`, or None if the chat asks for none."""
        if not self._chat.get("logprobs"):
            return None
        entries = [entry for piece in pieces[start:end] if piece.rows for entry in piece.rows[0]]
        # Entries from the token route have ids in the place of texts. They all follow the chat route's.
        by_id = [entry for entry in entries if "token_id" in entry]
        if by_id:
            ids = [token for piece in pieces[:end] for token in piece.ids]
            context = ids[: len(ids) - len(by_id)][-LOGPROB_CONTEXT_TOKENS:]
            choice = await self.choice([], _dummy_logprobs(context) + by_id)
            with_texts = choice["logprobs"]["content"][len(context) :]
            pairs = zip(with_texts, by_id, strict=True)
            entries[-len(by_id) :] = [vllm_chat.as_the_chat_asks(*pair, self._chat) for pair in pairs]
        return {"content": entries}


def _dummy_logprobs(ids: list[int]) -> list[Json]:
    """Derender gives the text of single tokens only in log-probs, so these entries ask for the texts."""
    return [{"token_id": token, "logprob": 0} for token in ids]
