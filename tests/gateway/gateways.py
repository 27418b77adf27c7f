"""A gateway on the test's own event loop, and a client's view of the four routes."""

import asyncio
import itertools
import json
import shutil
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import pytest
from fleet_server import FleetServer
from scripted_server import ScriptedServer, token_at
from waiting import STUCK_TIMEOUT

from rl_checkpoint import Checkpointer, CheckpointError, config
from rl_checkpoint.gateway.service import Service
from rl_checkpoint.gateway.settings import GatewaySettings

COMPLETIONS, CHAT, TOKENS, GENERATE = (
    "/v1/completions",
    "/v1/chat/completions",
    "/inference/v1/generate",
    "/generate",
)
ROUTES = [COMPLETIONS, CHAT, TOKENS, GENERATE]
PROMPT = list(b"Hi")


class RefusedError(Exception):
    def __init__(self, status, text):
        super().__init__(status, text)
        self.status, self.text = status, text


class Sample(NamedTuple):
    """One answer, whatever its route. A chat's ids are read from its text."""

    ids: list
    text: str | None
    logprobs: list
    reason: str
    note: dict


def drawn(seed, count, start=None, weights=0):
    start = len(PROMPT) if start is None else start
    return [token_at(seed, position, weights) for position in range(start, start + count)]


def body_for(route, limit=8, prompt=PROMPT, model="m", stream=False, **params):
    if route == GENERATE:
        params = {"sampling_seed" if name == "seed" else name: value for name, value in params.items()}
        body = {
            "input_ids": prompt,
            "return_logprob": True,
            "sampling_params": params | {"max_new_tokens": limit},
        }
    elif route == TOKENS:
        body = {
            "model": model,
            "token_ids": prompt,
            "sampling_params": params | {"max_tokens": limit, "logprobs": 0},
        }
    elif route == CHAT:
        messages = [{"role": "user", "content": bytes(prompt).decode()}]
        body = {"model": model, "messages": messages, "max_tokens": limit} | params
    else:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": limit,
            "logprobs": 0,
            "return_token_ids": True,
        } | params
    return body | {"stream": stream}


def samples_of(route, replies):
    """The answers in a reply, or in the events of a stream."""
    if route == GENERATE:
        lasts = {
            reply.get(
                "index", at if len(replies) > 1 and replies[0]["meta_info"]["finish_reason"] else 0
            ): reply
            for at, reply in enumerate(replies)
        }
        return [
            Sample(
                last["output_ids"],
                last["text"],
                [triple[0] for triple in last["meta_info"]["output_token_logprobs"]],
                last["meta_info"]["finish_reason"]["type"],
                last["rl_checkpoint"][0],
            )
            for _, last in sorted(lasts.items())
        ]
    notes = {note["index"]: note for reply in replies for note in reply.get("rl_checkpoint", ())}
    samples = []
    for index, note in sorted(notes.items()):
        parts = [choice for reply in replies for choice in reply["choices"] if choice["index"] == index]
        rows = [part.get("logprobs") or {} for part in parts]
        if route == CHAT:
            text = "".join(part.get("message", part.get("delta")).get("content", "") for part in parts)
            ids = list(text.encode())
        else:
            text = "".join(part["text"] for part in parts) if route == COMPLETIONS else None
            ids = [token for part in parts for token in part["token_ids"]]
        logprobs = [value for row in rows for value in row.get("token_logprobs", ())]
        logprobs += [entry["logprob"] for row in rows for entry in row.get("content", ())]
        samples.append(Sample(ids, text, logprobs, parts[-1]["finish_reason"], note))
    return samples


async def eventually(condition):
    async with asyncio.timeout(STUCK_TIMEOUT):
        while not (value := await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.003)
    return value


class Client:
    def __init__(self, session, root):
        self.session, self.root = session, root

    async def post(self, path, body, headers=None):
        """The reply's JSON values: one, or a batch's, or a stream's."""
        async with self.session.post(self.root + path, json=body, headers=headers) as response:
            text = await response.text()
            if response.status != 200:
                raise RefusedError(response.status, text)
        if response.content_type != "text/event-stream":
            return value if isinstance(value := json.loads(text), list) else [value]
        *events, done = (
            line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")
        )
        assert done == "[DONE]"
        if error := json.loads(events[-1]).get("error"):
            raise RefusedError(error.get("code"), events[-1])
        return list(map(json.loads, events))

    async def samples(self, route=COMPLETIONS, headers=None, **options):
        return samples_of(route, await self.post(route, body_for(route, **options), headers))

    async def sample(self, route=COMPLETIONS, **options):
        (sample,) = await self.samples(route, **options)
        return sample

    def begin(self, route=COMPLETIONS, **options):
        task = asyncio.create_task(self.sample(route, **options))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Some are meant to break.
        return task

    async def tell(self, what, **body):
        return (await self.post(f"/rl-checkpoint/{what}", body))[0]

    async def update(self, weights):
        await self.post("/collective_rpc", {"method": "reload_weights", "weights": weights})

    async def status(self):
        async with self.session.get(f"{self.root}/rl-checkpoint/status") as response:
            assert response.status == 200
            return await response.json()

    async def count(self, name, kind):
        return (await self.status())["counts"].get(name, {}).get(kind, 0)

    async def states(self):
        return [upstream["state"] for upstream in (await self.status())["upstreams"]]

    async def until_states(self, *states):
        async def have_come():
            return await self.states() == list(states)

        await eventually(have_come)

    async def ask(self, method, path, **options):
        """The status and the text of any reply."""
        async with self.session.request(method, self.root + path, **options) as response:
            return response.status, await response.text()

    async def add(self, server):
        """Returns the path of the server's own address."""
        return (await self.post("/workers", {"url": server.root}))[0]["location"]

    async def remove(self, server):
        assert (await self.ask("DELETE", f"/workers/127.0.0.1-{server.port}"))[0] == 200

    async def until_generated(self, tokens):
        async def has_come():
            return await self.count("tokens", "generated") >= tokens

        await eventually(has_come)

    async def until_restorable(self):
        async def is_safe():
            return not (await self.status())["store"]["tokens_at_risk"]

        await eventually(is_safe)


class Gateway(Client):
    async def start(self, settings):
        self.settings, self.service = settings, Service(settings)
        self.root = f"http://127.0.0.1:{await self.service.start()}"
        self.running = asyncio.create_task(self.service.run())
        return self

    def entries(self):
        table = self.service.control.calls.table
        return {entry.call_id: entry for entry in map(table.entry, table.rows())}

    async def until_settled(self, running=0):
        replica = self.service._server._replica
        await eventually(lambda: replica._admitted_samples == running and not replica._settling)

    async def pack(self, running=0):
        """Moves all calls from memory into one pack, but for those that are `running` for the first time."""
        await self.until_settled(running)
        with pytest.MonkeyPatch.context() as patch:
            in_memory = (await self.status())["kept"]["bytes_in_memory"]
            patch.setattr(config, "PACK_BYTES", in_memory or config.PACK_BYTES)
            await self.service.control.packer.pack()
        assert not (await self.status())["kept"]["bytes_in_memory"], "calls are still in memory"
        await self.service.save()  # Until now, the batches have them too.

    async def until_state_is_saved(self):
        """News of the weights starts a save at once. This waits for that, and starts none."""

        def is_saved():
            with suppress(CheckpointError):  # The next save has swept what was being read.
                stored = Checkpointer(self.settings.store, read_only=True).restore().state["gateway"]
                return stored["weights"] == self.service.control._state.weights

        await eventually(is_saved)

    async def stop(self):
        if not self.running.cancelling():
            self.running.cancel()
            await self.service.stop()


class World:
    """It starts servers and gateways, and ends them with the test."""

    def __init__(self, folder, stack):
        self._stores, self._stack = (str(folder / f"store-{n}") for n in itertools.count()), stack
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        stack.push_async_callback(self.session.close)

    async def server(self, route=COMPLETIONS, kind=ScriptedServer, **options):
        server = await kind("sglang" if route == GENERATE else "vllm", **options).start()
        self._stack.push_async_callback(server.kill)
        return server

    async def fleet(self, count, route=COMPLETIONS, pace=0.0, **settings):
        """A gateway, and that many servers behind it which have the faults of a fleet."""
        servers = [await self.server(route, FleetServer, pace=pace) for _ in range(count)]
        return await self.gateway(*servers, **settings), servers

    async def gateway(self, *servers, **settings):
        settings = {"store": next(self._stores), "port": 0, "stream_every": 0.01} | settings
        settings.setdefault("keep_seconds", 1e12)  # The calls of the committed samples grow older every day.
        settings.setdefault("upstreams", tuple(server.root for server in servers))
        gateway = await Gateway(self.session, None).start(GatewaySettings(**settings))
        self._stack.push_async_callback(self._stop, gateway)
        return gateway

    async def _stop(self, gateway):
        with suppress(Exception):
            await gateway.stop()

    async def copy_of_store(self, gateway):
        """What a kill would leave of this gateway's store, once its tokens are restorable."""
        await gateway.until_restorable()
        if not (await gateway.status())["store"]["error"]:
            await gateway.until_state_is_saved()
        copy = next(self._stores)
        await eventually(lambda: _copied(gateway.settings.store, copy))
        return copy

    async def after_a_kill(self, gateway, **settings):
        copy = await self.copy_of_store(gateway)
        await self._stop(gateway)
        return await self.gateway(**vars(gateway.settings) | {"store": copy, "replay": False} | settings)


def _copied(store, copy):
    shutil.rmtree(copy, ignore_errors=True)
    with suppress(shutil.Error):  # A file was renamed meanwhile.
        return shutil.copytree(store, copy)
