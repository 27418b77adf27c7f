"""A fleet under load, in which servers join, leave, hang, die and are updated. `make soak` runs ten minutes.

Every answer must be the one that its seed draws under the weights that its versions name. And no request may
wait while a server could take it: one that does for longer than the gateway needs to notice a fault fails.
"""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import suppress

import pytest
from fleet_server import DEADLY, FleetServer
from gateways import COMPLETIONS, TOKENS, RefusedError, eventually
from scripted_server import token_at, weights_of
from test_serve_command import serving

from rl_checkpoint.wire.vllm import ABORT_PATHS

pytestmark = [pytest.mark.anyio, pytest.mark.soak]

STALL = 2.0
PATIENCE = 2 * STALL + 4
"""For so long a request may be on no live server while there is one. It may meet two hung ones in a row."""
CLIENTS = 12
SERVERS = 4


class Soak:
    def __init__(self, world, gateway, first):
        self.world, self.gateway = world, gateway
        self.random = random.Random(0)
        self.servers = [first]
        self.sends_chunks = first.sends_chunks
        self.weights = 0
        self.weights_of_version = {0: 0}
        self.seeds = itertools.count(1)
        self.last_served = {}
        """For each open request's seed, when a live server last had it, or there was none to take it."""
        self.longest_wait = 0.0
        self.is_updating = self.is_over = False
        self.counts = Counter()

    @property
    def live(self):
        return [server for server in self.servers if server.is_up and not server.is_hung]

    async def ask(self):
        while not self.is_over:
            seed = next(self.seeds)
            prompt, limit = [1 + seed % 200, 7], self.random.randrange(1, 200)
            options = {"stream": self.random.random() < 0.5, "prompt": prompt, "limit": limit, "seed": seed}
            self.last_served[seed] = time.monotonic()
            sample = await self.gateway.sample(self.random.choice([COMPLETIONS, TOKENS]), **options)
            del self.last_served[seed]
            weights = weights_of(sample.logprobs)
            assert len(weights) == limit and weights == sorted(weights)
            assert sample.ids == [token_at(seed, at, drew) for at, drew in enumerate(weights, len(prompt))]
            for span in sample.note["versions"]:
                (drew,) = set(weights[span["start"] : span["end"]])
                assert self.weights_of_version.setdefault(span["version"], drew) == drew
            self.counts.update(answers=1, tokens=limit, across_updates=len(set(weights)) > 1)

    async def watch(self):
        while not self.is_over:
            await asyncio.sleep(0.05)
            now, usable = time.monotonic(), [server for server in self.live if server.weights == self.weights]
            running = {g.params.get("seed") for server in usable for g in server._generations}
            for seed, since in self.last_served.items():
                if seed in running or self.is_updating or not usable:
                    self.last_served[seed] = now
                self.longest_wait = max(self.longest_wait, now - since)
                assert now - since < PATIENCE, await self.gateway.status()

    async def join(self):
        server = await self.world.server(kind=FleetServer, pace=0.01, first_weights=self.weights)
        server.sends_chunks, server.abort_path = self.sends_chunks, ABORT_PATHS[0]
        await self.gateway.add(server)
        await self.gateway.tell("confirm", upstream=server.root)
        self.servers.append(server)

    async def leave(self, server):
        await self.gateway.remove(server)
        self.servers.remove(server)
        await server.kill()

    async def remove(self):
        await self.leave(max(self.servers, key=lambda server: server.running))

    async def drain(self):
        server = self.random.choice(self.live)
        await self.gateway.tell("drain", upstream=server.root)
        await eventually(lambda: not server.running)
        await self.leave(server)

    async def kill(self):
        await self.random.choice(self.live).kill()

    async def hang(self):
        """Every other time it stays hung for longer than any request may wait, and through an update."""
        server, is_long = max(self.live, key=lambda server: server.running), self.counts["hang"] % 2 == 0
        server.hang(wholly=self.random.random() < 0.3)
        await asyncio.sleep(PATIENCE + 1 if is_long else self.random.uniform(0, 2 * STALL))
        if is_long:
            await self.update()
        server.go_on()

    async def deadly(self):
        before = sum(server.deaths for server in self.servers)
        prompt = [DEADLY, self.random.choice([0, 20]), next(self.seeds) % 2**16]
        with pytest.raises(RefusedError, match="422"):
            # Tokens that die in a chunk cost a third server, as test_chunks.py shows.
            await self.gateway.sample(prompt=prompt, limit=40, stream=self.sends_chunks)
        assert sum(server.deaths for server in self.servers) == before + 2

    async def update(self):
        self.is_updating = True
        self.weights += 1
        if len(self.live) == len(self.servers) and self.random.random() < 0.5:
            addresses = [f"/workers/127.0.0.1-{server.port}" for server in self.servers]
            for path in ("/pause", "/update_weights", "/resume"):
                body = {"weights": self.weights}
                await asyncio.gather(*(self.gateway.post(address + path, body) for address in addresses))
        else:
            await self.gateway.update(self.weights)
        self.is_updating = False

    async def mend(self):
        """As an operator would: the dead and the outdated go, and new servers take their places."""
        for server in [
            server for server in self.servers if not server.is_up or server.weights != self.weights
        ]:
            await self.leave(server)
        while len(self.servers) < SERVERS:
            await self.join()

    async def disturb(self, seconds):
        faults = [self.remove, self.drain, self.kill, self.hang, self.deadly, self.update, self.update]
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for fault in self.random.sample(faults, len(faults)):
                await self.mend()
                # A request is blamed for two deaths with no progress between, so all get some first.
                await asyncio.sleep(self.random.uniform(0.7, 1.2))
                with suppress(TimeoutError):
                    await asyncio.wait_for(eventually(self.all_run), PATIENCE)
                await fault()
                self.counts[fault.__name__] += 1
        self.is_over = True

    def all_run(self):
        return sum(server.running for server in self.live) >= CLIENTS - 2


@pytest.mark.parametrize(("replicas", "sends_chunks"), [(1, False), (3, False), (2, True)])
async def test_a_fleet_under_faults(cluster, world, tmp_path, rounds, replicas, sends_chunks):
    first = await world.server(kind=FleetServer, pace=0.01)
    first.sends_chunks, first.abort_path = sends_chunks, ABORT_PATHS[0]
    flags = f"--replicas={replicas}", f"--stall-seconds={STALL}"
    async with serving(tmp_path / "store", first, *flags) as (_, gateway):
        soak = Soak(world, gateway, first)
        async with asyncio.TaskGroup() as tasks:
            for work in (soak.disturb(rounds(1, 600)), soak.watch(), *(soak.ask() for _ in range(CLIENTS))):
                tasks.create_task(work)
        counts = (await gateway.status())["counts"]
    print(dict(soak.counts), counts["faults"], counts["moves"], f"longest wait {soak.longest_wait:.1f} s")
    assert counts["faults"]["deadly_request"] == soak.counts["deadly"] and soak.counts["across_updates"]
    assert ("chunks" in counts) == sends_chunks
    assert counts["faults"]["stall"] and counts["moves"]["stalled"] and counts["moves"]["removed"]
