"""`ModelFacts`: what the engines need to know about a model, read from its config and tokenizer."""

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
# How many earlier tokens to decode along with new ones. This many hold a whole character, even after a few
# special tokens.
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
        """Raises `InvalidValueError` if an id is outside the vocabulary."""
        if self.vocab_size is not None and (highest := int(np.max(ids, initial=0))) >= self.vocab_size:
            raise InvalidValueError(f"token id {highest} is outside the model's {self.vocab_size:,} tokens")

    def check_sampling(self, sampling: Sampling) -> None:
        """Raises `InvalidValueError` for a token id, or a number of top log-probs, beyond the vocabulary."""
        self.check_ids([*sampling.stop_token_ids, *(sampling.logit_bias or ())])
        if self.vocab_size is not None and sampling.top_logprobs > self.vocab_size:
            raise InvalidValueError(f"top_logprobs is above the model's {self.vocab_size:,} tokens")

    def check_no_media(self, ids: np.ndarray) -> None:
        """Raises `InvalidValueError` for the placeholder of an image, a video or a sound.

        The engines send only token ids, so the model would take the placeholder for a plain token, and answer
        without having seen the image.
        """
        if self.media_token_ids and len(found := ids[np.isin(ids, list(self.media_token_ids))]):
            raise InvalidValueError(
                f"token {found[0]} stands for an image, a video or a sound, and the engines carry only text"
            )


def model_facts(config: Any, tokenizer: Any, generation_config: Any = None) -> ModelFacts:
    """Reads the facts of a transformers model. Of `generation_config`, only the end tokens are used."""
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
    """Makes a set of a config's value, which may be one token id, several or None."""
    return frozenset([value] if isinstance(value, int) else value or ())


def media_of_config(config: Any) -> frozenset[int]:
    """Returns the media placeholders that a config names, in attributes such as `image_token_id`."""
    names = (f"{kind}_token_{suffix}" for kind in _MEDIA for suffix in ("id", "index"))
    return frozenset().union(*(token_ids(getattr(config, name, None)) for name in names))


def media_of_tokenizer(tokenizer: Any) -> frozenset[int]:
    """Returns the media placeholders of a served model, whose config we cannot read.

    They are those that the tokenizer names, and those whose text is that of a common model's placeholder.
    """
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return media_of_config(tokenizer) | {added[text] for text in _MEDIA_TOKENS if text in added}


def decoder(tokenizer: Any) -> Decode | None:
    """Makes `ModelFacts.decode` from a Hugging Face tokenizer. Without a tokenizer, it returns None."""
    if tokenizer is None:
        return None
    return functools.partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def text_after(decode: Decode, before: Sequence[int], ids: Sequence[int]) -> str:
    """Returns the text that `ids` add to the tokens `before` them.

    SentencePiece drops the leading space of whatever it decodes, so decoding `ids` alone could lose a space.
    """
    if context := list(before[-DECODING_CONTEXT:]):
        head = decode(context)
        whole = decode([*context, *ids])
        if whole.startswith(head):  # This fails if `before` ends inside a character.
            return whole[len(head) :]
    return decode(list(ids))


def rope_switches(config: Any) -> list[int]:
    """The sequence lengths above which LongRoPE encodes every position differently, earlier ones included."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    longrope = [params for params in by_layer_type or [rope] if params.get("rope_type") == "longrope"]
    return sorted({_original_length(text, params) for params in longrope})


def _context_length(config: Any) -> int | None:
    """Many configs state the pre-training length, and their RoPE parameters say how far it stretches."""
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
