"""A gateway that keeps a million finished turns: its memory, its disk, its restart and its replays.

As a script, it is the scripted server. Its answers are as hard to compress as a model's: each token is drawn
on its own from a real vocabulary, by Zipf's law, and has a random log-prob.
"""

import asyncio
import json
import re
import statistics
import time
import zlib
from functools import cache
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
from engine_side import MODEL
from processes import cpu_seconds, gateway_on, serving
from race import scratch, table

TOKENS, CHUNK, PROMPTS_AT_ONCE = 200, 40, 16
"""An event has the tokens that the gateway lets a server gather at 50 a second."""
_DRAWN = 2**21


@cache
def _ids():
    weights = 1 / np.arange(3, 48_000)
    return 256 + np.random.default_rng(0).choice(len(weights), _DRAWN + TOKENS, p=weights / weights.sum())


def _offset(prompt):
    """Where in the drawn tokens the answer to this prompt lies."""
    return zlib.crc32(repr(prompt).encode()) % _DRAWN


async def _server():
    from huggingface_hub import try_to_load_from_cache
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(try_to_load_from_cache(MODEL, "tokenizer.json"))
    vocabulary = np.array([tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size())], object)
    ids = _ids()
    logprobs = -np.random.default_rng(1).exponential(size=len(ids)).astype(np.float32)

    def event(at, count):
        words, values = vocabulary[ids[at : at + CHUNK]].tolist(), logprobs[at : at + CHUNK].tolist()
        tops = [{word: value} for word, value in zip(words, values, strict=True)]
        choice = {
            "text": "".join(words),
            "logprobs": {"token_logprobs": values, "tokens": words, "top_logprobs": tops},
            "finish_reason": "length" if count == TOKENS else None,
            "token_ids": ids[at : at + CHUNK].tolist(),
        }
        fields = {"model": "m", "choices": [choice], "usage": {"completion_tokens": count}}
        return b"data: %b\n\n" % msgspec.json.encode(fields)

    async def answer(reader, writer):
        while (head := await reader.read(1)) and (head := head + await reader.readuntil(b"\r\n\r\n")):
            kind, body = b"application/json", b"{}"
            if length := re.search(rb"(?i)content-length: ([1-9]\d*)", head):
                first = _offset(json.loads(await reader.readexactly(int(length[1])))["prompt"])
                events = (event(first + at, at + CHUNK) for at in range(0, TOKENS, CHUNK))
                kind, body = b"text/event-stream", b"".join(events) + b"data: [DONE]\n\n"
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n" % (kind, len(body))
            )
            writer.write(body)

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1_024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


def _peak_mib(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def _disk(store):
    return sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _Note(msgspec.Struct):
    reused_tokens: int


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    rl_checkpoint: list[_Note]


def _ask(root, requests, reused, at_once=8):
    """Each request is a list of prompts. Every answer is checked, and so is where it came from."""
    ids, requests = _ids(), enumerate(requests)

    async def work(session):
        for number, prompts in requests:
            body = {"model": "m", "prompt": prompts, "max_tokens": TOKENS, "logprobs": 0}
            body |= {"return_token_ids": True, "seed": number if number % 2 else None}
            async with session.post(f"{root}/v1/completions", json=body) as response:
                reply = msgspec.json.decode(await response.read(), type=_Reply)
            for prompt, choice, note in zip(prompts, reply.choices, reply.rl_checkpoint, strict=True):
                assert choice.token_ids == ids[_offset(prompt) :][:TOKENS].tolist()
                assert note.reused_tokens == reused

    async def ask():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(work(session) for _ in range(at_once)))

    started = time.perf_counter()
    asyncio.run(ask())
    return time.perf_counter() - started


def _prompt(turn):
    return list(divmod(int(turn), 1_000))


def _status(root):
    async def get():
        async with aiohttp.request("GET", f"{root}/rl-checkpoint/status") as response:
            return await response.json()

    return asyncio.run(get())


def million_turns(rounds, turns=1_000_000):
    requests = ([_prompt(at + k) for k in range(PROMPTS_AT_ONCE)] for at in range(0, turns, PROMPTS_AT_ONCE))
    with scratch() as store, serving(__file__) as (server, _):
        with gateway_on(server, store) as (root, process):
            _ask(root, requests, reused=0)
            cpu = cpu_seconds(process)
            time.sleep(40)  # The next save sweeps what was streamed of the calls that are now in packs.
            assert _status(root)["kept"]["calls"] == turns
            rows = [["peak memory while they are generated, MiB", f"{_peak_mib(process):.0f}"]]
        rows.append(["CPU for a turn, ms", f"{1000 * cpu / turns:.2f}"])
        rows.append(["disk, bytes a token", f"{_disk(store) / turns / TOKENS:.1f}"])
        chosen = [[_prompt(turn)] for turn in np.random.default_rng(0).permutation(turns)[:5_000]]
        started = time.perf_counter()
        with gateway_on(server, store, "--replay") as (root, process):
            _ask(root, chosen[:1], reused=TOKENS)
            rows.append(
                ["from a kill's restart to a replayed answer, s", f"{time.perf_counter() - started:.1f}"]
            )
            assert _status(root)["kept"]["calls"] == turns
            seconds = _ask(root, chosen[1:], reused=TOKENS, at_once=1)
            rows.append(["a replay of a random turn, ms", f"{1000 * seconds / len(chosen[1:]):.1f}"])
            rows.append(["peak memory of the restart and those replays, MiB", f"{_peak_mib(process):.0f}"])
        before = _disk(store)
        with gateway_on(server, store, "--keep-seconds=1"):
            time.sleep(10)
            rows.append(["disk once all have expired", f"{_disk(store) / before:.4f}x"])
    table([f"{turns:,} finished turns of {TOKENS} tokens", ""], rows)


def one_key(rounds):
    costs = {1_000: [], 8_000: []}
    with serving(__file__) as (server, _):
        for count in list(costs) * rounds:
            with scratch() as store:
                with gateway_on(server, store) as (root, _):
                    _ask(root, [[[1]]] * count, reused=0)
                    time.sleep(7)  # They go into packs.
                with gateway_on(server, store, "--replay") as (root, process):
                    cpu = cpu_seconds(process)
                    costs[count].append(
                        (_ask(root, [[[1]]] * count, reused=TOKENS), cpu_seconds(process) - cpu)
                    )
    few, many = (
        [statistics.median(values) for values in zip(*found, strict=True)] for found in costs.values()
    )
    rows = [
        [
            f"{count:,}",
            *(f"{value:.2f} ({value / base:.1f}x)" for value, base in zip(found, few, strict=True)),
        ]
        for count, found in zip(costs, (few, many), strict=True)
    ]
    table(["calls of one key that are replayed", "s", "the gateway's CPU, s"], rows)


def replicas(rounds, turns=3_000):
    """What a request costs the one control, which decides how many servers a gateway can stand before."""
    with (
        scratch() as store,
        serving(__file__) as (server, _),
        gateway_on(server, Path(store).absolute(), "--replicas=2") as (root, process),
    ):
        _ask(root, [[_prompt(turns + turn)] for turn in range(100)], reused=0)
        names = {child: " ".join(child.cmdline()) for child in process.children(recursive=True)}
        actors = {
            part: [child for child, name in names.items() if f"_{part.title()}Actor" in name]
            for part in ("control", "replica")
        }
        before = {part: sum(map(cpu_seconds, its)) for part, its in actors.items()}
        _ask(root, [[_prompt(turn)] for turn in range(turns)], reused=0, at_once=32)
        cpu = {part: sum(map(cpu_seconds, its)) - before[part] for part, its in actors.items()}
        process.terminate()
        process.wait()
    rows = [[part, f"{1000 * seconds / turns:.1f}"] for part, seconds in cpu.items()]
    table([f"a request for {TOKENS} tokens, with two replicas", "CPU, ms"], rows)


if __name__ == "__main__":
    asyncio.run(_server())
