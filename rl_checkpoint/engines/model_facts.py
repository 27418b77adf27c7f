"""What the engines need to know about a model, and how to read it from its config and tokenizer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_checkpoint.engines.sampling import Sampling
from rl_checkpoint.errors import InvalidValueError

Decode = Callable[[list[int]], str]

_MEDIA = ("image", "video", "audio")
_MEDIA_TOKENS = ("<image>", "<video>", "<audio>", "<|image|>", "<|image_pad|>", "<|video_pad|>", "[IMG]")
_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
# This many tokens of context are enough to hold a whole character, even after a few special tokens.
DECODING_CONTEXT = 8


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """A model's end tokens, limits and decoder. An engine leaves out those that it does not know."""

    eos_token_ids: frozenset[int] = frozenset()
    context_length: int | None = None
    vocab_size: int | None = None
    decode: Decode | None = None
    """Decodes token ids to text, and keeps special tokens. Only stop strings need it."""
    media_token_ids: frozenset[int] = frozenset()
    """The tokens that stand in a prompt for an image, a video or a sound."""

    def check_ids(self, ids: Sequence[int]) -> None:
        if self.vocab_size is not None and (highest := int(np.max(ids, initial=0))) >= self.vocab_size:
            raise InvalidValueError(f"token id {highest} is outside the model's {self.vocab_size:,} tokens")

    def check_sampling(self, sampling: Sampling) -> None:
        self.check_ids([*sampling.stop_token_ids, *(sampling.logit_bias or ())])
        if self.vocab_size is not None and sampling.top_logprobs > self.vocab_size:
            raise InvalidValueError(f"top_logprobs is above the model's {self.vocab_size:,} tokens")

    def check_no_media(self, ids: np.ndarray) -> None:
        """An engine would take a placeholder without its image for a plain token, and generate blind."""
        if self.media_token_ids and len(found := ids[np.isin(ids, list(self.media_token_ids))]):
            raise InvalidValueError(
                f"token {found[0]} stands for an image, a video or a sound, and the engines carry only text"
            )


def model_facts(config: Any, tokenizer: Any, generation_config: Any = None) -> ModelFacts:
    """Reads a transformers model's facts. Its sampling defaults are not used."""
    text = config.get_text_config()
    ends = token_ids(getattr(generation_config or text, "eos_token_id", None))
    ends |= token_ids(getattr(tokenizer, "eos_token_id", None))
    return ModelFacts(
        eos_token_ids=frozenset(token for token in ends if token < text.vocab_size),
        context_length=_context_length(text),
        vocab_size=text.vocab_size,
        decode=decoder(tokenizer),
        media_token_ids=media_of_config(config),
    )


def token_ids(value: int | Sequence[int] | None) -> frozenset[int]:
    """A config gives one token id, several or none under the same name."""
    return frozenset([value] if isinstance(value, int) else value or ())


def media_of_config(config: Any) -> frozenset[int]:
    names = (f"{kind}_token_{suffix}" for kind in _MEDIA for suffix in ("id", "index"))
    return frozenset().union(*(token_ids(getattr(config, name, None)) for name in names))


def media_of_tokenizer(tokenizer: Any) -> frozenset[int]:
    """For a server, whose config we cannot read. It knows the placeholders of common models by their text."""
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return media_of_config(tokenizer) | {added[text] for text in _MEDIA_TOKENS if text in added}


def decoder(tokenizer: Any) -> Decode | None:
    """Makes `ModelFacts.decode` from a Hugging Face tokenizer. Without a tokenizer, it returns None."""
    if tokenizer is None:
        return None
    return functools.partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def text_after(decode: Decode, before: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add to the tokens `before` them.

    SentencePiece drops the leading space of whatever it decodes, so `ids` alone would lose theirs.
    """
    if context := list(before[-DECODING_CONTEXT:]):
        head, whole = decode(context), decode([*context, *ids])
        if whole.startswith(head):  # It does not if `before` ends inside a character.
            return whole[len(head) :]
    return decode(list(ids))


def rope_switches(config: Any) -> list[int]:
    """The sequence lengths above which LongRoPE encodes every position differently, earlier ones included."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    switching = [one for one in by_layer_type or [rope] if one.get("rope_type") == "longrope"]
    return sorted({_original_length(text, one) for one in switching})


def _context_length(config: Any) -> int | None:
    """Many configs keep the length of pre-training, and say in their RoPE parameters how far it stretches."""
    length = next((getattr(config, name) for name in _LENGTH_NAMES if getattr(config, name, None)), None)
    if length is None or length < 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "linear") and rope.get("factor"):
        return max(int(length), int(_original_length(config, rope) * rope["factor"]))
    return int(length)


def _original_length(config: Any, rope: Mapping[str, Any]) -> int:
    name = "original_max_position_embeddings"
    return int(rope.get(name) or getattr(config, name, None) or config.max_position_embeddings)
