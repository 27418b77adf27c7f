"""The text that a server makes of an answer's tokens: what it skips, and where it stops.

We need it only where one upstream request has not seen the whole answer. The server's own tokenizer decodes.
"""

from abc import ABC, abstractmethod

from rl_checkpoint.gateway.caller import Caller
from rl_checkpoint.gateway.outputs import SampleSpec
from rl_checkpoint.gateway.traits import Traits
from rl_checkpoint.wire import tokenizer
from rl_checkpoint.wire.streams import BROKEN_CHARACTER, unfinished_match

_MOST_HELD = 8
"""How many tokens we look back for the end of a whole character."""


class AnswerText(ABC):
    """Each method takes the ids of an answer from its beginning."""

    def __init__(self, caller: Caller, spec: SampleSpec) -> None:
        self._post = caller.json
        self._traits = Traits(caller)
        self._spec = spec
        self._lead_lengths: dict[bool, int] = {}

    @abstractmethod
    async def _decode(self, ids: list[int], *, skips: bool) -> str: ...

    async def decoded(self, ids: list[int], *, skips: bool | None = None) -> str:
        """It decodes after the prompt's last token, since some tokenizers drop a space at the start."""
        skips = self._spec.skips_special_tokens if skips is None else skips
        lead = self._spec.ids[-1:].tolist()
        if skips not in self._lead_lengths:
            self._lead_lengths[skips] = len(await self._decode(lead, skips=skips))
        return (await self._decode(lead + ids, skips=skips))[self._lead_lengths[skips] :]

    @abstractmethod
    async def is_unsettled(self, ids: list[int]) -> bool:
        """Whether the answer ends inside a character, or inside what may become a stop string."""

    @abstractmethod
    async def stop_at_end(self, ids: list[int], *, has_end_token: bool) -> str | None:
        """The stop string that the last token completes."""

    @abstractmethod
    async def final(self, ids: list[int], reason: str | None, matched: str | int | None) -> str:
        """The text of an answer that has ended for that reason, at that stop string or token."""

    def shown_ids(self, ids: list[int], reason: str | None, matched: str | int | None) -> list[int]:
        """They leave out an end token whose text the client does not get."""
        hides_last = reason == "stop" and not isinstance(matched, str) and not self._spec.keeps_stop
        return ids[:-1] if hides_last else ids

    def _cut_at(self, text: str, stop: str, start: int) -> str:
        end = text.find(stop, max(start, 0))
        return text if end < 0 else text[: end + len(stop) * self._spec.keeps_stop]


class VLLMText(AnswerText):
    """vLLM gives no text while a character is incomplete, and looks for stop strings in the text it gives."""

    async def without_skipped(self, ids: list[int], text: str | None = None) -> list[int]:
        """`text` is their decoding, if the caller has it."""
        if not self._spec.skips_special_tokens:
            return ids
        text = await tokenizer.decode_on_vllm(self._post, ids) if text is None else text
        tags = await tokenizer.tags_in(self._post, text) & set(ids)
        special = {token for token in tags if await self._traits.is_special(token)}
        return [token for token in ids if token not in special]

    async def _decode(self, ids: list[int], *, skips: bool) -> str:
        text = await tokenizer.decode_on_vllm(self._post, ids)
        if skips and len(kept := await self.without_skipped(ids, text)) < len(ids):
            return await tokenizer.decode_on_vllm(self._post, kept)
        return text

    async def _given(self, ids: list[int]) -> str:
        for held in range(min(_MOST_HELD, len(ids)) + 1):
            if not (text := await self.decoded(ids[: len(ids) - held])).endswith(BROKEN_CHARACTER):
                break
        return text.rstrip(BROKEN_CHARACTER)

    async def is_unsettled(self, ids: list[int]) -> bool:
        text = await self.decoded(ids)
        return text.endswith(BROKEN_CHARACTER) or unfinished_match(text, self._spec.stops) > 0

    async def stop_at_end(self, ids: list[int], *, has_end_token: bool) -> str | None:
        spec = self._spec
        if not spec.stops or len(ids) <= spec.min_tokens or (has_end_token and not spec.keeps_stop):
            return None
        searched, text = len(await self._given(ids[:-1])), await self._given(ids)
        starts = {stop: text.find(stop, max(0, searched - len(stop) + 1)) for stop in spec.stops}
        found = [stop for stop, start in starts.items() if start >= 0]
        return min(found, key=lambda stop: starts[stop] + len(stop), default=None)

    async def final(self, ids: list[int], reason: str | None, matched: str | int | None) -> str:
        text = await self._given(self.shown_ids(ids, reason, matched))
        if not isinstance(matched, str):
            return text
        return self._cut_at(text, matched, len(await self._given(ids[:-1])) - len(matched) + 1)

    async def final_ids(self, ids: list[int], reason: str | None, matched: str | int | None) -> list[int]:
        """Ids that spell the final text. A token in which the stop string begins is spelled anew."""
        if not isinstance(matched, str):
            return await self.without_skipped(self.shown_ids(ids, reason, matched))
        text, kept = await self.final(ids, reason, matched), list(ids)
        while not text.startswith(spelled := await self.decoded(kept)) or spelled.endswith(BROKEN_CHARACTER):
            if not kept:
                break
            kept.pop()
        rest = await tokenizer.encode_fragment(self._post, text[len(spelled) :]) if text != spelled else []
        return await self.without_skipped(kept) + rest

    async def name_of(self, token: int, before: list[int]) -> str:
        """A token's text in the log-probs. One that completes a character has the whole character."""

        async def decode(*ids: int) -> str:
            return await tokenizer.decode_on_vllm(self._post, list(ids))

        if not (alone := await decode(token)).endswith(BROKEN_CHARACTER):
            return alone
        for count in range(1, min(len(before), 4) + 1):
            if not (text := await decode(*before[-count:], token)).endswith(BROKEN_CHARACTER):
                whole = before[-count:]
                while whole and (await decode(whole[-1])).endswith(BROKEN_CHARACTER):
                    whole.pop()
                return text.removeprefix(await decode(*whole))
        return ""


class SGLangText(AnswerText):
    """SGLang looks for stop strings in a text that has the special tokens, whatever `min_new_tokens` is."""

    async def _decode(self, ids: list[int], *, skips: bool) -> str:
        return await tokenizer.decode_on_sglang(self._post, ids, skips_special_tokens=skips)

    async def is_unsettled(self, ids: list[int]) -> bool:
        if (await self.decoded(ids)).endswith(BROKEN_CHARACTER):
            return True
        stops = self._spec.stops
        return bool(stops) and any(
            [unfinished_match(await self.decoded(ids, skips=skips), stops) for skips in (False, True)]
        )

    async def stop_at_end(self, ids: list[int], *, has_end_token: bool) -> str | None:
        if not (stops := self._spec.stops):
            return None
        text = await self.decoded(ids, skips=False)
        return next((stop for stop in stops if stop in text), None)

    async def final(self, ids: list[int], reason: str | None, matched: str | int | None) -> str:
        text = await self.decoded(self.shown_ids(ids, reason, matched))
        return self._cut_at(text, matched, 0) if isinstance(matched, str) else text
