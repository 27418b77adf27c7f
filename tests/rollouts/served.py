"""A pool's workers on scripted servers, which run in a thread of their own since a pool blocks its caller."""

import asyncio
from contextlib import ExitStack
from functools import partial

import aiohttp
from waiting import STUCK_TIMEOUT
from witness import left_by_a_kill

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.sglang import SGLangEngine
from rl_checkpoint.rollouts import RolloutPool, RolloutWorker
from rl_checkpoint.runtime.threads import spawn


class UpdateFailedError(Exception):
    pass


async def post(server, path, body):
    async with aiohttp.ClientSession() as session, session.post(server.root + path, json=body) as response:
        if response.status != 200:
            raise UpdateFailedError(await response.text())


def update_route(server):
    return "/collective_rpc" if server.kind == "vllm" else "/update_weights_from_disk"


class ServedWorker(RolloutWorker):
    """Its weights are the body of an update. It retries for so long that a slow machine cannot matter."""

    def __init__(self, spec, server, engine_class):
        super().__init__(spec)
        self.server, self.engine_class = server, engine_class

    def open_engine(self):
        options = {"retries": 1_000, "concurrency": 1_000}
        if self.engine_class is SGLangEngine:
            return SGLangEngine(self.server.root, self.capture, **options)
        return OpenAIEngine(f"{self.server.root}/v1", "m", self.capture, **options)

    async def load_weights(self, weights):
        await post(self.server, update_route(self.server), weights)


class ServerThread(ExitStack):
    """The event loop of the servers. Leaving the `with` block ends them."""

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        spawn(self._serve)
        self.callback(self.loop.call_soon_threadsafe, self.loop.stop)

    def _serve(self):
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()

    def begin(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine):
        return self.begin(coroutine).result(STUCK_TIMEOUT)

    def call(self, function, *arguments):
        async def call():
            return function(*arguments)

        return self.run(call())

    def start(self, server):
        self.run(server.start())
        self.callback(lambda: self.run(server.kill()))
        return server


class Job(ExitStack):
    """A pool with one worker for each of `servers`, which can be killed and started again."""

    def __init__(self, store, servers, engine_class, play, tasks, **options):
        super().__init__()
        self._store, self._play, self._tasks, self.options = store, play, tasks, options
        self._servers, self._engine_class = servers, engine_class

    def start(self):
        run = self.enter_context(Checkpointer(self._store, config=SaveConfig(stream_every=0.01)))
        self._workers = []
        makers = [partial(self._make_worker, server) for server in self._servers]
        self.pool = RolloutPool(run, makers, self._play, self._tasks, **self.options)
        self.callback(self.pool.close)

    def _make_worker(self, server, spec):
        self._workers.append(ServedWorker(spec, server, self._engine_class))
        return self._workers[-1]

    def kill(self):
        self._store = left_by_a_kill(self._store)
        self.close()

    def stream_now(self):
        """Writes the newest tokens to the store, as the workers would in a moment."""
        for worker in self._workers:
            worker.capture.cut()
