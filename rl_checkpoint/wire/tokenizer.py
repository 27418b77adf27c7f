"""The routes on which a server turns text into token ids, and back. The caller's `post` does the I/O."""

from collections.abc import Awaitable, Callable
from typing import Any

from rl_checkpoint.wire.streams import Json

Post = Callable[[str, Json], Awaitable[Json]]

_OPTIONS = ("model", "add_special_tokens")


async def encode(post: Post, text: str, completion: Json | None = None) -> Any:
    """The ids of a prompt, unchecked. On vLLM they also depend on the `completion` request that holds it."""
    options = {name: value for name, value in (completion or {}).items() if name in _OPTIONS}
    return (await post("/tokenize", options | {"prompt": text}))["tokens"]


async def decode_on_vllm(post: Post, ids: list[int], model: str | None) -> str:
    return str((await post("/detokenize", {"model": model, "tokens": ids}))["prompt"])


async def decode_on_sglang(post: Post, ids: list[int], sampling_params: Json) -> str:
    skips = sampling_params.get("skip_special_tokens", True)
    return str((await post("/detokenize", {"tokens": ids, "skip_special_tokens": skips}))["text"])
