"""The gateway beside a bare aiohttp relay, both before a scripted server. Each is a process of its own.

As a script, it is such a server or that relay. The server and the clients do as little as they can, so that
most of the machine is left to what stands between them.
"""

import asyncio
import json
import re
import resource
import statistics
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from paced_server import STEP
from processes import cpu_seconds, gateway_on, serving
from race import scratch, table

STREAMS, TOKENS = 4_096, 256
PACED_REQUESTS, PACED_TOKENS = 200, 2_000
ROUTE = "/v1/completions"
BODY = {"model": "m", "prompt": list(range(100)), "logprobs": 0, "return_token_ids": True}


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(count, is_last):
    """As vLLM writes it."""
    token = 1_000 + count * 7_919 % 40_000
    logprobs = {"text_offset": [5 * count], "token_logprobs": [-token / 30_011], "tokens": [" word"]}
    choice = {
        "index": 0,
        "text": " word",
        "logprobs": logprobs | {"top_logprobs": [{" word": -token / 30_011}]},
    }
    choice |= {"finish_reason": "length" if is_last else None, "stop_reason": None}
    choice |= {"prompt_token_ids": None, "token_ids": [token]}
    event = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 1, "model": "m"}
    usage = {"prompt_tokens": 100, "total_tokens": 100 + count, "completion_tokens": count}
    event |= {"choices": [choice], "usage": usage}
    return _chunk(b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode())


class _ScriptedServer(asyncio.Protocol):
    """Each step gives every stream one token. A request's `priority` holds it until so many are there."""

    events = [(_event(count, False), _event(count, True)) for count in range(1, TOKENS + 1)]  # noqa: RUF012
    streams, waiting, has_work = {}, {}, asyncio.Event()

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def connection_lost(self, _):
        self.streams.pop(self.transport, None)

    def data_received(self, data):
        self.received += data
        head, has_head, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not has_head or len(body) < int(length[1] if length else 0):
            return
        self.received = b""
        if head.startswith(b"GET"):
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
            return
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        asked = json.loads(body)
        self.waiting[self.transport] = [0, asked["max_tokens"]]
        if len(self.waiting) >= asked.get("priority", 0):
            self.streams |= self.waiting
            self.waiting.clear()
            self.has_work.set()

    @classmethod
    async def decode(cls):
        while await cls.has_work.wait():
            for transport, progress in list(cls.streams.items()):
                progress[0] += 1
                if progress[0] < progress[1]:
                    transport.write(cls.events[progress[0] - 1][0])
                else:
                    transport.write(
                        cls.events[progress[0] - 1][1] + _chunk(b"data: [DONE]\n\n") + _chunk(b"")
                    )
                    del cls.streams[transport]
            if not cls.streams:
                cls.has_work.clear()
            await asyncio.sleep(0)


async def _server():
    server = await asyncio.get_running_loop().create_server(_ScriptedServer, "127.0.0.1", 0, backlog=STREAMS)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await _ScriptedServer.decode()


async def _relay(upstream):
    """It copies bytes, and parses and stores nothing."""
    from rl_checkpoint.gateway.service import prepare_process

    async def copy(request):
        async with session.post(upstream + request.path, data=await request.read()) as given:
            response = web.StreamResponse(headers={"Content-Type": given.content_type})
            await response.prepare(request)
            async for data in given.content.iter_any():
                await response.write(data)
            return response

    prepare_process()
    session, app = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)), web.Application()
    app.router.add_post(ROUTE, copy)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=STREAMS).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


@contextmanager
def _gateway(upstream):
    with scratch() as store, gateway_on(upstream, store) as (root, process):
        process.store = Path(store)
        yield root, process


class _Listener(asyncio.Protocol):
    """A client that keeps what it is sent, to be checked when the clock has stopped."""

    def __init__(self):
        self.parts, self.ended = [], asyncio.get_running_loop().create_future()

    def data_received(self, data):
        self.parts.append(data)
        if data.endswith(b"\n0\r\n\r\n") or data == _chunk(b""):
            self.ended.set_result(None)

    def connection_lost(self, error):
        with suppress(asyncio.InvalidStateError):
            self.ended.set_exception(ConnectionError(self.parts[-1:]))

    def tokens(self):
        data, at, body = b"".join(self.parts).partition(b"\r\n\r\n")[2], 0, []
        while size := int(data[at : (at := data.index(b"\r\n", at) + 2)], 16):
            body.append(data[at : at + size])
            at += size + 2
        return sum(ids.count(b",") + 1 for ids in re.findall(rb'"token_ids":\[(\d[^]]*)', b"".join(body)))


async def _stream_all(root, process):
    """Tokens a second from the requests to the last token, the CPU's microseconds for each, and MiB."""
    loop, (host, port) = asyncio.get_running_loop(), root.removeprefix("http://").split(":")
    clients = [await loop.create_connection(_Listener, host, int(port)) for _ in range(STREAMS)]
    cpu = cpu_seconds(process)
    for number, (transport, _) in enumerate(clients):
        asked = BODY | {"max_tokens": TOKENS, "stream": True, "priority": STREAMS, "seed": number}
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body := json.dumps(asked))}"
        transport.write(f"{head}\r\n\r\n{body}".encode())
    started = time.perf_counter()
    await asyncio.gather(*(listener.ended for _, listener in clients))
    seconds, cpu = time.perf_counter() - started, cpu_seconds(process) - cpu
    for transport, listener in clients:
        assert listener.tokens() == TOKENS
        transport.close()
    return STREAMS * TOKENS / seconds, 1e6 * cpu / (STREAMS * TOKENS), process.memory_info().rss / 2**20


async def _short_requests(root):
    """The median milliseconds of a request for 4 tokens, with none other under way."""
    times = []
    async with aiohttp.ClientSession() as session:
        for _ in range(500):
            started = time.perf_counter()
            async with session.post(root + ROUTE, json=BODY | {"max_tokens": 4, "stream": True}) as response:
                assert (await response.read()).endswith(b"[DONE]\n\n")
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


async def _episodes(root, process, episodes, turns):
    """Each turn sends the whole history: its 200 tokens from the model and 400 from a tool."""

    async def play(rng):
        history = []
        for _ in range(turns):
            history += rng.integers(40_000, size=400).tolist()
            async with session.post(
                root + ROUTE, json=BODY | {"prompt": history, "max_tokens": 200}
            ) as response:
                history += (await response.json())["choices"][0]["token_ids"]

    async with aiohttp.ClientSession() as session:
        before = process.memory_info().rss
        for first in range(0, episodes, 8):
            await asyncio.gather(*(play(np.random.default_rng(first + k)) for k in range(8)))
        grown = process.memory_info().rss - before
    process.terminate()
    process.wait()
    stored = sum(path.stat().st_size for path in process.store.rglob("*") if path.is_file())
    generated = episodes * turns * 200
    return [
        f"{episodes} x {turns}",
        f"{generated:,}",
        f"{stored / generated:.1f}",
        f"{grown / generated:.0f}",
    ]


def _allow_sockets():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8 * STREAMS, most), most))


def gateway(rounds):
    _allow_sockets()
    with serving(__file__) as (server, _):
        middles = {
            "a bare aiohttp relay": lambda: serving(__file__, server),
            "the gateway": lambda: _gateway(server),
        }
        seen = {name: [] for name in middles}
        for _ in range(rounds):
            for name, start in middles.items():
                with start() as (root, process):
                    added = asyncio.run(_short_requests(root)) - asyncio.run(_short_requests(server))
                    seen[name].append([*asyncio.run(_stream_all(root, process)), added])
        medians = {name: np.median(values, axis=0) for name, values in seen.items()}
        bare = medians["a bare aiohttp relay"][0]
        table(
            [
                f"{STREAMS:,} streams",
                "tokens a second",
                "CPU a token, µs",
                "memory, MiB",
                "adds to a short request, ms",
            ],
            [
                [name, f"{speed:,.0f} ({speed / bare:.2f}x)", f"{cpu:.1f}", f"{memory:.0f}", f"{added:.1f}"]
                for name, (speed, cpu, memory, added) in medians.items()
            ],
        )
        rows = []
        for episodes, turns in ((800, 5), (80, 50)):
            with _gateway(server) as (root, process):
                rows.append(asyncio.run(_episodes(root, process, episodes, turns)))
        table(["episodes x turns", "generated tokens", "disk, bytes a token", "memory, bytes a token"], rows)


async def _ask_at_a_pace(root, process, tokens, settings, *, updates):
    """The CPU's microseconds for each token, from the first request to the last reply.

    The requests begin one after another within a second, so that their chunks do not all come at once.
    """

    async def ask(number, count):
        await asyncio.sleep(number / PACED_REQUESTS)
        asked = BODY | {"prompt": [1 + number, *range(99)], "max_tokens": count} | settings
        async with session.post(root + ROUTE, json=asked) as response:
            given = re.findall(rb'"token_ids":\[(\d[^]]*)', await response.read())
        assert sum(ids.count(b",") + 1 for ids in given) == count

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        if updates:
            async with session.post(root + "/collective_rpc", json={"method": "reload_weights"}) as response:
                assert response.status == 200
        await ask(0, 4)  # The gateway probes a server once.
        cpu = cpu_seconds(process)
        await asyncio.gather(*(ask(number, tokens) for number in range(PACED_REQUESTS)))
        return 1e6 * (cpu_seconds(process) - cpu) / (PACED_REQUESTS * tokens)


def paced(rounds, tokens=PACED_TOKENS):
    """The relay streams each token. The gateway's clients ask for whole replies, and it has its defaults.

    The relay on chunks shows what it costs only to receive them, and to pass them on unread.
    """
    script = str(Path(__file__).with_name("paced_server.py"))
    in_chunks = {"stream": True, "stream_interval": round(1 / STEP)}
    with serving(script) as (plain, _), serving(script, "--labelled") as (labelled, _):
        middles = {
            "a bare aiohttp relay": (lambda: serving(__file__, plain), {"stream": True}, False),
            "that relay, on chunks of a second": (lambda: serving(__file__, plain), in_chunks, False),
            "the gateway": (lambda: _gateway(plain), {}, False),
            "the gateway, before a server that is trained": (lambda: _gateway(labelled), {}, True),
        }
        seen = {name: [] for name in middles}
        for _ in range(rounds):
            for name, (start, settings, updates) in middles.items():
                with start() as (root, process):
                    asking = _ask_at_a_pace(root, process, tokens, settings, updates=updates)
                    seen[name].append(asyncio.run(asking))
    cpu = {name: statistics.median(values) for name, values in seen.items()}
    table(
        [f"{PACED_REQUESTS} answers of {tokens:,} tokens, at {1 / STEP:.0f} a second", "CPU a token, µs"],
        [[name, f"{used:.1f} ({used / cpu['a bare aiohttp relay']:.3f}x)"] for name, used in cpu.items()],
    )


if __name__ == "__main__":
    _allow_sockets()
    asyncio.run(_relay(sys.argv[1]) if sys.argv[1:] else _server())
