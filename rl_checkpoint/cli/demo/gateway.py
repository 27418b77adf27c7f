"""The gateway's demo: a client changes its URL, everything is killed, and its answers go on afterwards."""

import asyncio
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import aiohttp

from rl_checkpoint.cli.demo.local import QUESTIONS, verdict
from rl_checkpoint.cli.terminal import one_line
from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.gateway.settings import CONTROL, KEY_VARIABLE, REPLY_FIELD
from rl_checkpoint.generate import pretrained

_STREAM_EVERY = 0.1
_POLL_SECONDS = 0.02


class _Answer(NamedTuple):
    ids: list[int]
    reused: int


def run_demo(model: str, max_new_tokens: int) -> int:
    with tempfile.TemporaryDirectory(prefix="rl-checkpoint-demo-") as store:
        return asyncio.run(_demo(model, max_new_tokens, store))


async def _demo(model: str, max_new_tokens: int, store: str) -> int:
    tokenizer = pretrained.load("AutoTokenizer", model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    body = {"model": model, "max_tokens": max_new_tokens, "temperature": 0, "return_token_ids": True}
    start_server = partial(_process, "rl_checkpoint.cli.demo.small_server", model)
    start_gateway = partial(
        _process,
        "rl_checkpoint.cli",
        "serve",
        f"--store={store}",
        f"--stream-every={_STREAM_EVERY}",
        "--port=0",
    )

    async with aiohttp.ClientSession() as session:

        async def ask_all(url: str) -> list[_Answer]:
            return await asyncio.gather(*(_ask(session, url, body | {"prompt": ids}) for ids in prompts))

        async def get(url: str) -> Any:
            async with session.get(url) as response:
                return await response.json()

        print(f"1. Asking a small server of {model} directly...", flush=True)
        async with start_server() as server:
            whole = await ask_all(server)
            total = sum(len(answer.ids) for answer in whole)
            print(f"   {len(whole)} answers, {total} tokens from {server}")
            print(f"2. Asking again through `rl-checkpoint serve --upstream {server}`...", flush=True)
            async with start_gateway(f"--upstream={server}") as gateway:
                asking, generated = asyncio.create_task(ask_all(gateway)), 0
                while generated < total // 2 and not asking.done():
                    await asyncio.sleep(_POLL_SECONDS)
                    counts = (await get(f"{gateway}{CONTROL}status"))["counts"]
                    generated = counts.get("tokens", {}).get("generated", 0)
        await asyncio.gather(asking, return_exceptions=True)
        print(f"   SIGKILL to the gateway and the server, after {generated} tokens from {gateway}")

        print("3. Starting both again, with --replay, and asking once more...", flush=True)
        async with start_server() as server, start_gateway(f"--upstream={server}", "--replay") as gateway:
            resumed = await ask_all(gateway)
            more = (await get(f"{server}/count"))["generated"]
        print(f"   {more} more tokens")

    cut = [answer for answer in resumed if 0 < answer.reused < len(answer.ids)]
    recovered = sum(answer.reused for answer in resumed)
    again = more - (sum(len(answer.ids) for answer in resumed) - recovered)
    same = sum(one.ids == other.ids for one, other in zip(whole, resumed, strict=True))
    if cut:
        print(f"\nAn answer that was killed with {cut[0].reused} tokens saved:")
        print(f"   {one_line(tokenizer.decode(cut[0].ids, skip_special_tokens=True))}")
    print(f"\ntokens recovered              {recovered} ({len(cut)} answers were in mid-generation)")
    print(f"saved tokens generated again  {again}")
    print(f"identical to uninterrupted    {same} of {len(whole)} answers")
    return verdict(killed_mid_sample=bool(cut), identical=not again and same == len(whole))


@asynccontextmanager
async def _process(module: str, *arguments: str) -> AsyncIterator[str]:
    """Yields the address that a child process serves on, and ends that process with SIGKILL."""
    environment = {"OMP_NUM_THREADS": "1", **os.environ, KEY_VARIABLE: ""}
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", module, *arguments, stdout=asyncio.subprocess.PIPE, env=environment
    )
    try:
        assert child.stdout is not None
        if not (line := await child.stdout.readline()):
            raise CheckpointError(f"{module} ended with status {await child.wait()} before it served")
        yield line.decode().split()[-1]
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


async def _ask(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> _Answer:
    """The client. It is the same for the server and for the gateway."""
    async with session.post(f"{url}/v1/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
    ids = [token for event in events for token in event["choices"][0]["token_ids"]]
    return _Answer(ids, sum(call["reused_tokens"] for call in events[-1].get(REPLY_FIELD, ())))
