"""Where in an answer a grammar begins to bind. A new request starts its grammar over, so it can only go on
from before that point.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import msgspec

from rl_checkpoint.wire.streams import BROKEN_CHARACTER, Json, unfinished_match


class Grammar(NamedTuple):
    """The grammar of a rendered chat."""

    waits_for_reasoning: bool
    triggers: tuple[str, ...] | None
    """Text is free until one of these, such as the tag of a tool call. With None, no text is free."""
    excluded: tuple[str, ...] = ()
    """What free text may not hold."""

    @classmethod
    def of(cls, rendered: Json) -> Self | None:
        if not (outputs := rendered["sampling_params"].get("structured_outputs")):
            return None
        waits = rendered.get("reasoning_ended") is False
        form = msgspec.json.decode(outputs.get("structural_tag") or "{}").get("format") or {}
        if form.get("type") not in ("triggered_tags", "any_text") or form.get("at_least_one"):
            return cls(waits, None)
        return cls(waits, tuple(form.get("triggers") or ()), tuple(form.get("excludes") or ()))

    @property
    def binds_at_once(self) -> bool:
        return self.triggers is None and not self.waits_for_reasoning

    def leaves_free(self, text: str) -> bool:
        """Whether it has certainly not bound in an answer with this text."""
        if self.triggers is None or text.endswith(BROKEN_CHARACTER):
            return False
        has_trigger = any(trigger in text for trigger in self.triggers)
        return not (has_trigger or unfinished_match(text, self.triggers + self.excluded))

    def free_tokens(self, names: Sequence[str], reasoning: range) -> int:
        """How many tokens came before it bound, given the text of each and which are the reasoning."""
        free = reasoning.stop if self.waits_for_reasoning else 0
        if self.triggers is not None:
            text = "".join(names[free:])
            starts = [text.find(trigger) for trigger in self.triggers if trigger in text]
            end = min(starts, default=len(text) - unfinished_match(text, self.triggers + self.excluded))
            free += bisect_right(list(accumulate(map(len, names[free:]))), end)
        while free and not names[free - 1]:  # A grammar would refuse the rest of a character.
            free -= 1
        return free
