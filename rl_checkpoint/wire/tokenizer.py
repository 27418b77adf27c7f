"""The routes on which a server turns text into token ids, and back. The caller's `post` does the I/O."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from rl_checkpoint.wire.streams import Json

Post = Callable[[str, Json], Awaitable[Json]]

_OPTIONS = ("model", "add_special_tokens")
_TAG = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]")


async def encode(post: Post, text: str, completion: Json | None = None) -> Any:
    """The ids of a prompt, unchecked. On vLLM they also depend on the `completion` request that holds it."""
    options = {name: value for name, value in (completion or {}).items() if name in _OPTIONS}
    return (await post("/tokenize", options | {"prompt": text}))["tokens"]


async def encode_fragment(post: Post, text: str) -> list[int]:
    """The ids of a part of a word. A SentencePiece tokenizer would put a space before it if it came first."""
    plain = {"add_special_tokens": False}
    lead, both = await encode(post, "\n", plain), await encode(post, f"\n{text}", plain)
    return list(both[len(lead) :] if both[: len(lead)] == lead else await encode(post, text, plain))


async def tags_in(post: Post, text: str) -> set[int]:
    """The ids of the text's tags, such as `<|im_end|>`, that are one token each. Special tokens are such."""
    if not (tags := set(_TAG.findall(text))):
        return set()
    options = {"add_special_tokens": False, "return_token_strs": True}
    reply = await post("/tokenize", options | {"prompt": "".join(tags)})
    pairs = zip(reply["tokens"], reply.get("token_strs") or (), strict=False)
    return {token for token, name in pairs if name in tags}


async def decode_on_vllm(post: Post, ids: list[int]) -> str:
    """vLLM keeps the special tokens."""
    return str((await post("/detokenize", {"tokens": ids}))["prompt"]) if ids else ""


async def decode_on_sglang(post: Post, ids: list[int], *, skips_special_tokens: bool) -> str:
    body = {"tokens": ids, "skip_special_tokens": skips_special_tokens}
    return str((await post("/detokenize", body))["text"]) if ids else ""


async def special_on_sglang(post: Post, ids: list[int]) -> list[int]:
    """Those of the ids that are special tokens."""
    reply = await post("/detokenize", {"tokens": [[token] for token in ids], "skip_special_tokens": True})
    return [token for token, text in zip(ids, reply["text"], strict=True) if not text]
