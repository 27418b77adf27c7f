"""Measures `rl-checkpoint generate` on more and more prompts, against a scripted server that never waits."""

import json
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from race import scratch, table

TOKENS = 16
# A child's `ru_maxrss` starts at its parent's, so the command reports its own peak.
_COMMAND = """
import json, sys
from rl_checkpoint.cli.main import main
status = main()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"event": "peak", "MiB": int(peak.split()[1]) / 1024}))
sys.exit(status)
"""


def _serve(descriptor):
    from aiohttp import web

    async def complete(request):
        first = (await request.json())["prompt"][-1] + 1
        choice = {"text": "", "token_ids": [*range(first, first + TOKENS)], "finish_reason": "length"}
        choice["logprobs"] = {"token_logprobs": [-0.5] * TOKENS}
        text = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    web.run_app(app, sock=socket.socket(fileno=descriptor), print=None)


def _run(folder, url):
    line = f"generate p.jsonl --store store --out out.jsonl --model m --server {url} --json --batch-size 64"
    command = [sys.executable, "-c", _COMMAND, *line.split(), f"--max-new-tokens={TOKENS}", "--save-every=1"]
    saves, began = [], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        for event in map(json.loads, process.stdout):
            if event["event"] == "saved":
                saves.append(event["seconds"])
            elif event["event"] in ("started", "recovered"):
                ready = time.perf_counter() - began
    assert process.returncode == 0
    return event["MiB"], saves, ready, time.perf_counter() - began


def _measure(count, url):
    with scratch() as name:
        folder = Path(name)
        with (folder / "p.jsonl").open("w") as file:
            file.writelines(f'{{"prompt_ids": {[*range(at, at + 32)]}}}\n' for at in range(count))
        peak, saves, _, seconds = _run(folder, url)
        again, _, ready, _ = _run(folder, url)
        with (folder / "out.jsonl").open() as rows:
            for at, row in zip(range(count), map(json.loads, rows), strict=True):
                assert (row["id"], row["token_ids"]) == (at, [*range(at + 32, at + 32 + TOKENS)])
    return max(peak, again), 1000 * statistics.median(saves[1:-1][-20:]), count / seconds, ready


def many_prompts(rounds, counts=(10_000, 100_000, 1_000_000)):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = [sys.executable, __file__, str(listener.fileno())]
        with subprocess.Popen(serving, pass_fds=[listener.fileno()]) as server:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
                found = {count: _measure(count, url) for count in counts}
            finally:
                server.kill()
    memory, save, *_ = found[counts[0]]
    rows = [
        [
            f"{count:,}",
            f"{peak:.0f} ({peak / memory:.2f}x)",
            f"{ms:.0f} ({ms / save:.2f}x)",
            f"{rate:,.0f}",
            f"{ready:.1f}",
        ]
        for count, (peak, ms, rate, ready) in found.items()
    ]
    table(["prompts", "peak memory, MiB", "a late save, ms", "samples a second", "restart, s"], rows)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
