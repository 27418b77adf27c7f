"""`restarts.py pool` and `restarts.py gateway` stop and restart an installed package on a scripted server.

The test copies this file out of the checkout, and runs it with the new environment's Python. It prints what
it has seen, as JSON.
"""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from scripted_server import ScriptedServer

REQUEST = {
    "model": "m",
    "prompt": [1, 2],
    "max_tokens": 8,
    "seed": 1,
    "stream": True,
    "return_token_ids": True,
}


@asynccontextmanager
async def started(*command):
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def restart_a_pool(server):
    async def run_job(*flags):
        before = server.generated
        async with started(sys.executable, "pool_job.py", server.root, *flags) as job:
            output, _ = await job.communicate()
        groups = [json.loads(line) for line in output.splitlines()]
        return {"status": job.returncode, "groups": groups, "generated": server.generated - before}

    return {"killed": await run_job("--die"), "restarted": await run_job()}


@asynccontextmanager
async def gateway(server, *flags):
    """Yields the gateway's address, and then stops it with SIGTERM."""
    command = [Path(sys.executable).with_name("rl-checkpoint"), "serve", "--store=store", "--port=0"]
    async with started(*command, f"--upstream={server.root}", *flags) as process:
        yield (await process.stdout.readline()).decode().split()[-1]
        process.terminate()
        await process.wait()


async def read_tokens(response, count):
    """Reads a stream until it has given that many tokens. Returns them, and the last event."""
    response.raise_for_status()
    tokens = []
    async for line in response.content:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            tokens += event["choices"][0]["token_ids"]
            if len(tokens) >= count:
                return tokens, event
    raise EOFError(f"the stream ended after {tokens}")


async def restart_a_gateway(server):
    async with aiohttp.ClientSession() as session:

        async def ask(url):
            return await session.post(f"{url}/v1/completions", json=REQUEST)

        direct, _ = await read_tokens(await ask(server.root), 8)
        server.hold_at(len(REQUEST["prompt"]) + 3)
        async with gateway(server) as url:
            open_stream = await ask(url)
            first_tokens, _ = await read_tokens(open_stream, 3)
        open_stream.close()
        before = server.generated
        async with gateway(server, "--replay") as url:
            server.hold_at(None)
            replayed, last_event = await read_tokens(await ask(url), 8)
    return {
        "direct": direct,
        "before_the_restart": first_tokens,
        "replayed": replayed,
        "reused_tokens": last_event["rl_checkpoint"][0]["reused_tokens"],
        "generated_after_the_restart": server.generated - before,
    }


async def main(scenario):
    server = await ScriptedServer().start()
    try:
        print(json.dumps(await asyncio.wait_for(scenario(server), 600)))
    finally:
        await server.kill()


os.chdir(Path(__file__).parent)
asyncio.run(main({"pool": restart_a_pool, "gateway": restart_a_gateway}[sys.argv[1]]))
