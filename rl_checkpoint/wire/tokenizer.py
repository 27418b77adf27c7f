"""Uses a server's own tokenizer, through its `/tokenize` and `/detokenize` routes.

The gateway loads no tokenizer, but it needs one to record a text prompt as ids, and to get an answer's text
right where two requests meet. Each function takes `post`, which sends a JSON body to a route of the server
and returns the JSON reply.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from rl_checkpoint.wire.streams import Json

Post = Callable[[str, Json], Awaitable[Json]]

_OPTIONS = ("model", "add_special_tokens")
_TAG = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]")


async def encode(post: Post, text: str, completion: Json | None = None) -> Any:
    """Returns the ids of a prompt as the server gives them, unchecked.

    On vLLM they also depend on the model and `add_special_tokens` of the `completion` request that holds the
    prompt.
    """
    options = {name: value for name, value in (completion or {}).items() if name in _OPTIONS}
    return (await post("/tokenize", options | {"prompt": text}))["tokens"]


async def encode_fragment(post: Post, text: str) -> list[int]:
    """Returns the ids of a text that may begin in the middle of a word.

    A SentencePiece tokenizer puts a space before whatever it encodes first. So the text is encoded after a
    newline, whose ids are then removed.
    """
    plain = {"add_special_tokens": False}
    newline = await encode(post, "\n", plain)
    both = await encode(post, f"\n{text}", plain)
    if both[: len(newline)] == newline:
        return list(both[len(newline) :])
    return list(await encode(post, text, plain))  # The newline has merged with the text.


async def tags_in(post: Post, text: str) -> set[int]:
    """Returns the ids of those tags in the text, such as `<|im_end|>`, that are a single token.

    vLLM does not say which tokens are special, so these are the candidates.
    """
    if not (tags := set(_TAG.findall(text))):
        return set()
    options = {"add_special_tokens": False, "return_token_strs": True}
    reply = await post("/tokenize", options | {"prompt": "".join(tags)})
    pairs = zip(reply["tokens"], reply.get("token_strs") or (), strict=False)
    return {token for token, name in pairs if name in tags}


async def decode_on_vllm(post: Post, ids: list[int]) -> str:
    """Returns the text of these ids, special tokens included, since vLLM cannot skip them."""
    return str((await post("/detokenize", {"tokens": ids}))["prompt"]) if ids else ""


async def decode_on_sglang(post: Post, ids: list[int], *, skips_special_tokens: bool) -> str:
    """Returns the text of these ids, with or without special tokens."""
    body = {"tokens": ids, "skip_special_tokens": skips_special_tokens}
    return str((await post("/detokenize", body))["text"]) if ids else ""


async def special_on_sglang(post: Post, ids: list[int]) -> list[int]:
    """Returns those of the ids that are special tokens, which decode to nothing when those are skipped."""
    reply = await post("/detokenize", {"tokens": [[token] for token in ids], "skip_special_tokens": True})
    return [token for token, text in zip(ids, reply["text"], strict=True) if not text]
