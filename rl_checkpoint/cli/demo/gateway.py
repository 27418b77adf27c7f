"""The demo with `--gateway`: a client changes its URL, everything is killed, and its answers then go on.

The client first asks `small_server.py` directly, to have answers to compare with. It then asks through
`rl-checkpoint serve`, which is killed halfway together with the server, and asks again after their restart.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from rl_checkpoint.cli.demo.generation import CHATS
from rl_checkpoint.cli.demo.shared import child_process, print_checks, temporary_folder
from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.settings import CONTROL, KEY_VARIABLE, REPLY_FIELD
from rl_checkpoint.generate import pretrained

_STREAM_EVERY = 0.1
_POLL_SECONDS = 0.02


class _StreamedAnswer(NamedTuple):
    token_ids: list[int]
    reused_tokens: int
    """How many of the tokens the gateway took from its store."""


def run_demo(model: str, max_new_tokens: int) -> None:
    """Runs the demo on this model. Raises `CheckpointError` if a server or a check fails."""
    with temporary_folder() as folder:
        asyncio.run(_kill_and_replay(folder, model, max_new_tokens))


async def _kill_and_replay(folder: Path, model: str, max_new_tokens: int) -> None:
    tokenizer = pretrained.load("AutoTokenizer", model)
    prompts = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, return_dict=False)
    body = {"model": model, "max_tokens": max_new_tokens, "temperature": 0, "return_token_ids": True}
    serve = ["serve", f"--store={folder / 'store'}", f"--stream-every={_STREAM_EVERY}", "--port=0"]
    start_server = partial(_server_process, "rl_checkpoint.cli.demo.small_server", model)
    start_gateway = partial(_server_process, "rl_checkpoint.cli", *serve)

    async with aiohttp.ClientSession() as session:

        async def ask_all(url: str) -> list[_StreamedAnswer]:
            return await asyncio.gather(*(_ask(session, url, body | {"prompt": ids}) for ids in prompts))

        async def get_json(url: str) -> Any:
            async with session.get(url) as response:
                return await response.json()

        print(f"1. Asking a small server of {model} directly...", flush=True)
        async with start_server() as server:
            uninterrupted = await ask_all(server)
            total = sum(len(answer.token_ids) for answer in uninterrupted)
            print(f"   {len(uninterrupted)} answers, {total} tokens from {server}")
            print(f"2. Asking again through `rl-checkpoint serve --upstream {server}`...", flush=True)
            async with start_gateway(f"--upstream={server}") as gateway:
                # The kill will break these requests, so their error is expected.
                asking = asyncio.gather(ask_all(gateway), return_exceptions=True)
                generated = 0
                while generated < total // 2 and not asking.done():
                    await asyncio.sleep(_POLL_SECONDS)
                    status = await get_json(f"{gateway}{CONTROL}status")
                    generated = status["counts"].get("tokens", {}).get("generated", 0)
        await asking
        print(f"   SIGKILL to the gateway and the server, after {generated} tokens from {gateway}")

        print("3. Starting both again, with --replay, and asking once more...", flush=True)
        async with start_server() as server, start_gateway(f"--upstream={server}", "--replay") as gateway:
            resumed = await ask_all(gateway)
            generated = (await get_json(f"{server}/count"))["generated"]
        print(f"   {generated} more tokens")
    _compare(uninterrupted, resumed, generated, tokenizer)


def _compare(
    uninterrupted: list[_StreamedAnswer], resumed: list[_StreamedAnswer], generated: int, tokenizer: Any
) -> None:
    """`generated` is the number of tokens that the restarted server has sampled."""
    cut = [answer for answer in resumed if 0 < answer.reused_tokens < len(answer.token_ids)]
    recovered = sum(answer.reused_tokens for answer in resumed)
    missing = sum(len(answer.token_ids) for answer in resumed) - recovered
    pairs = zip(uninterrupted, resumed, strict=True)
    identical = sum(expected.token_ids == answer.token_ids for expected, answer in pairs)
    if cut:
        print(f"\nAn answer that was killed with {cut[0].reused_tokens} tokens saved:")
        print(f"   {one_line(tokenizer.decode(cut[0].token_ids, skip_special_tokens=True))}")
    print(f"\ntokens recovered              {recovered} ({len(cut)} answers were in mid-generation)")
    print(f"saved tokens generated again  {generated - missing}")
    print(f"identical to uninterrupted    {identical} of {len(resumed)} answers")
    print_checks(
        {
            "the kill came in mid-answer": bool(cut),
            "no saved token was generated again": generated == missing,
            "the tokens are those of the uninterrupted run": identical == len(resumed),
        }
    )


@asynccontextmanager
async def _server_process(module: str, *arguments: str) -> AsyncIterator[str]:
    """Yields the address that a child process serves on, and ends that process with SIGKILL."""
    # The demo's client sends no key, so the gateway must not get one from the user's environment.
    with child_process(module, *arguments, **{KEY_VARIABLE: ""}) as child:
        assert child.stdout is not None
        first_line = await asyncio.to_thread(child.stdout.readline)
        if not first_line:
            raise CheckpointError(f"{module} ended with status {child.wait()} before it served")
        yield first_line.split()[-1]


async def _ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _StreamedAnswer:
    """Streams one completion. This client is the same for the server and for the gateway."""
    async with session.post(f"{url}/v1/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        lines = [line async for line in response.content if line.startswith(b"data: {")]
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    token_ids = [token for event in events for token in event["choices"][0]["token_ids"]]
    return _StreamedAnswer(token_ids, sum(call["reused_tokens"] for call in events[-1].get(REPLY_FIELD, ())))
