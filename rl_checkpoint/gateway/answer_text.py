"""Turns an answer's token ids into the same text that vLLM or SGLang would have sent.

Usually the gateway passes the server's own text on. But when an answer is cut off and continued in a second
request, neither request has seen all of it. The gateway must then drop special tokens and find stop strings
by the server's rules. It has no tokenizer, so it decodes through the server's tokenizer routes.
`TextBoundary` and the chat route use these classes.
"""

from abc import ABC, abstractmethod

from rl_checkpoint.gateway.caller import UpstreamCaller
from rl_checkpoint.gateway.outputs import SampleSpec
from rl_checkpoint.gateway.traits import ServerTraits
from rl_checkpoint.wire import tokenizer
from rl_checkpoint.wire.streams import BROKEN_CHARACTER, unfinished_match

LOGPROB_CONTEXT_TOKENS = 4
"""To give the text of a token that holds part of a character, vLLM looks at this many tokens before it."""
_MAX_HELD_TOKENS = 8
"""The most tokens that vLLM is assumed to hold back while a character is incomplete."""


class AnswerText(ABC):
    """One server's rules for the text of one sample.

    In every method, `ids` are the answer's token ids from its first token on, without the prompt. Any method
    that decodes raises `HTTPStatusError` if the server refuses to.
    """

    def __init__(self, caller: UpstreamCaller, spec: SampleSpec) -> None:
        self._post = caller.json
        self._traits = ServerTraits(caller)
        self._spec = spec
        self._lead_lengths: dict[bool, int] = {}
        """The length of the text of the prompt's last token, with and without special tokens skipped."""

    @abstractmethod
    async def _decode(self, ids: list[int], *, skip_special: bool) -> str:
        """Decodes exactly these ids on the server.

        Args:
            ids: Any token ids.
            skip_special: Whether to leave out the text of special tokens.

        Returns:
            The text.
        """

    @abstractmethod
    async def ends_ambiguously(self, ids: list[int]) -> bool:
        """Tells whether the next token could change the meaning of the text so far.

        Args:
            ids: The answer so far.

        Returns:
            Whether the text ends inside a multi-byte character, or inside what may become a stop string.
        """

    @abstractmethod
    async def completed_stop_string(self, ids: list[int], *, has_end_token: bool) -> str | None:
        """Finds the stop string at which the server would end the answer now.

        Args:
            ids: The answer, with its newest token.
            has_end_token: Whether that token is an end-of-sequence token or a stop token.

        Returns:
            The stop string that the newest token completes, or None.
        """

    @abstractmethod
    async def final_text(self, ids: list[int], reason: str | None, matched: str | int | None) -> str:
        """Makes the text of a finished answer.

        Args:
            ids: The whole answer.
            reason: Its finish reason.
            matched: The stop string or the stop token at which it ended, if any.

        Returns:
            The text that the server would have sent in an uninterrupted reply.
        """

    async def decode(self, ids: list[int], *, skip_special: bool | None = None) -> str:
        """Returns the answer's text. By default it skips special tokens if the client's request does."""
        if skip_special is None:
            skip_special = self._spec.skip_special_tokens
        # Some tokenizers drop a space at the start of a text, so the prompt's last token goes in front.
        lead = self._spec.prompt_ids[-1:].tolist()
        if skip_special not in self._lead_lengths:
            self._lead_lengths[skip_special] = len(await self._decode(lead, skip_special=skip_special))
        text = await self._decode(lead + ids, skip_special=skip_special)
        return text[self._lead_lengths[skip_special] :]

    def _visible_ids(self, ids: list[int], reason: str | None, matched: str | int | None) -> list[int]:
        """Returns the ids without a final end token whose text the client does not get."""
        hides_last = reason == "stop" and not isinstance(matched, str) and not self._spec.include_stop_text
        return ids[:-1] if hides_last else ids

    def _cut_at_stop_string(self, text: str, stop: str, search_from: int) -> str:
        start = text.find(stop, max(search_from, 0))
        if start < 0:
            return text
        return text[: start + len(stop)] if self._spec.include_stop_text else text[:start]


class VLLMText(AnswerText):
    """vLLM holds text back while a character is incomplete, and finds stop strings in the text it emits."""

    async def ends_ambiguously(self, ids: list[int]) -> bool:
        text = await self.decode(ids)
        return text.endswith(BROKEN_CHARACTER) or unfinished_match(text, self._spec.stop_strings) > 0

    async def completed_stop_string(self, ids: list[int], *, has_end_token: bool) -> str | None:
        spec = self._spec
        if not spec.stop_strings or len(ids) <= spec.min_tokens:
            return None
        if has_end_token and not spec.include_stop_text:
            return None
        # A match must reach into the newest token's text. Of several, the one that ends first wins.
        old_length = len(await self._emitted_text(ids[:-1]))
        text = await self._emitted_text(ids)
        starts = {stop: text.find(stop, max(0, old_length - len(stop) + 1)) for stop in spec.stop_strings}
        found = [stop for stop, start in starts.items() if start >= 0]
        return min(found, key=lambda stop: starts[stop] + len(stop), default=None)

    async def final_text(self, ids: list[int], reason: str | None, matched: str | int | None) -> str:
        text = await self._emitted_text(self._visible_ids(ids, reason, matched))
        if not isinstance(matched, str):
            return text
        old_length = len(await self._emitted_text(ids[:-1]))
        return self._cut_at_stop_string(text, matched, old_length - len(matched) + 1)

    async def final_ids(self, ids: list[int], reason: str | None, matched: str | int | None) -> list[int]:
        """Returns ids that decode to exactly `final_text`, for the route in `routes/derender.py`.

        If a stop string begins in the middle of a token, the text before it is tokenized anew.
        """
        if not isinstance(matched, str):
            return await self.without_skipped_tokens(self._visible_ids(ids, reason, matched))
        text = await self.final_text(ids, reason, matched)
        kept = list(ids)
        kept_text = await self.decode(kept)
        while kept and (not text.startswith(kept_text) or kept_text.endswith(BROKEN_CHARACTER)):
            kept.pop()
            kept_text = await self.decode(kept)
        tail = (
            [] if text == kept_text else await tokenizer.encode_fragment(self._post, text[len(kept_text) :])
        )
        return await self.without_skipped_tokens(kept) + tail

    async def without_skipped_tokens(self, ids: list[int], text: str | None = None) -> list[int]:
        """Drops the special tokens, if the request skips them. Pass the ids' decoding as `text` if known."""
        if not self._spec.skip_special_tokens:
            return ids
        if text is None:
            text = await tokenizer.decode_on_vllm(self._post, ids)
        candidates = await tokenizer.tags_in(self._post, text) & set(ids)
        special = {token for token in candidates if await self._traits.is_special_token(token)}
        return [token for token in ids if token not in special]

    async def logprob_text(self, token: int, before: list[int]) -> str:
        """Returns the text under which vLLM lists `token` in its log-probs, after the tokens `before`.

        A token that completes a character gets the whole character. One that leaves it incomplete gets "".
        """

        async def decode(*ids: int) -> str:
            return await tokenizer.decode_on_vllm(self._post, list(ids))

        text = await decode(token)
        if not text.endswith(BROKEN_CHARACTER):
            return text
        for count in range(1, min(len(before), LOGPROB_CONTEXT_TOKENS) + 1):
            context = before[-count:]
            text = await decode(*context, token)
            if not text.endswith(BROKEN_CHARACTER):
                while context and (await decode(context[-1])).endswith(BROKEN_CHARACTER):
                    context.pop()
                return text.removeprefix(await decode(*context))
        return ""

    async def _decode(self, ids: list[int], *, skip_special: bool) -> str:
        # vLLM's route for decoding has no option to skip special tokens.
        text = await tokenizer.decode_on_vllm(self._post, ids)
        if skip_special and len(kept := await self.without_skipped_tokens(ids, text)) < len(ids):
            return await tokenizer.decode_on_vllm(self._post, kept)
        return text

    async def _emitted_text(self, ids: list[int]) -> str:
        """Returns the text that vLLM has emitted after these tokens, which ends at a complete character."""
        for held in range(min(_MAX_HELD_TOKENS, len(ids)) + 1):
            text = await self.decode(ids[: len(ids) - held])
            if not text.endswith(BROKEN_CHARACTER):
                break
        return text.rstrip(BROKEN_CHARACTER)


class SGLangText(AnswerText):
    """SGLang looks for stop strings in the text with its special tokens, even before `min_new_tokens`."""

    async def ends_ambiguously(self, ids: list[int]) -> bool:
        if (await self.decode(ids)).endswith(BROKEN_CHARACTER):
            return True
        if not self._spec.stop_strings:
            return False
        texts = [await self.decode(ids, skip_special=skip_special) for skip_special in (False, True)]
        return any(unfinished_match(text, self._spec.stop_strings) for text in texts)

    async def completed_stop_string(self, ids: list[int], *, has_end_token: bool) -> str | None:
        if not self._spec.stop_strings:
            return None
        text = await self.decode(ids, skip_special=False)
        return next((stop for stop in self._spec.stop_strings if stop in text), None)

    async def final_text(self, ids: list[int], reason: str | None, matched: str | int | None) -> str:
        text = await self.decode(self._visible_ids(ids, reason, matched))
        return self._cut_at_stop_string(text, matched, 0) if isinstance(matched, str) else text

    async def _decode(self, ids: list[int], *, skip_special: bool) -> str:
        return await tokenizer.decode_on_sglang(self._post, ids, skips_special_tokens=skip_special)
