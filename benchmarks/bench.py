"""Times the public save path beside the disk's limit, TransferQueue and straw. Prints Markdown tables."""

import argparse
import os
import platform
import secrets
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import decoding
import engine_side
import growth
from contenders import Cut, Queue, Save, Straw, floor, tokens
from gateway_side import gateway, paced
from generate_side import many_prompts
from kept_turns import million_turns, one_key, replicas
from race import PHASES, race, report, scratch, table
from restarts import log_of_steps, restarts
from state_side import large_state

from rl_checkpoint import Capture, SaveConfig, open_sink
from rl_checkpoint.cluster import RaySink, local_cluster

OURS = {"floor": floor(), "`Capture.cut`": Cut, "`Checkpointer.save`": Save}


def ours(rounds):
    """For tuning. `peers` includes it."""
    straw = partial(Straw, calls_per_record=256, writers=2)
    report(race(OURS | {"straw, packed by hand, 2 writers": straw}, rounds), "floor")


def peers(rounds, plot=None):
    import transfer_queue

    makers = OURS | {
        "straw, a call a record": partial(Straw, calls_per_record=1, writers=1),
        "straw, packed by hand, 1 writer": partial(Straw, calls_per_record=256, writers=1),
        "straw, packed by hand, 2 writers": partial(Straw, calls_per_record=256, writers=2),
        "TransferQueue, trainers' rows": partial(Queue, wide=True),
        "TransferQueue, narrow rows": partial(Queue, wide=False),
    }
    with local_cluster():
        transfer_queue.init()
        results = race(makers, rounds)
        transfer_queue.close()
    report(results, "floor")
    if plot:
        _plot(results, plot)


def _plot(results, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), sharey=True, layout="constrained")
    names = [name.replace("`", "") for name in results]
    colours = ["#999999" if name == "floor" else "#0072b2" if name in OURS else "#e69f00" for name in results]
    for panel, phase in zip(panels, PHASES, strict=True):
        ms = [1000 * found[phase] for found in results.values()]
        panel.bar_label(panel.barh(names, ms, color=colours), fmt="{:,.0f}", padding=3)
        panel.set(title=f"{phase}, ms", xlim=(0, 1.2 * max(ms)), xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def batch_sizes(rounds):
    sizes = {
        f"{size:,}": partial(Cut, config=SaveConfig(batch_size=size))
        for size in (1, 4, 16, 64, 256, 1_024, 4_096)
    }
    report(race({"floor": floor()} | sizes, min(rounds, 3)), "floor", "batch size")


def routes(rounds):
    makers = {"floor": floor(token_bytes=776), "`Capture.cut`": partial(Cut, route_bytes=768)}
    report(race(makers, min(rounds, 3), calls=256), "floor", "256 calls with 768 bytes of routes a token")


def cold(rounds):
    results = race({"floor": floor(), "`Checkpointer.restore`": Save}, rounds, cold=True)
    best = results["floor"]["restart"]
    rows = [
        [name, f"{1000 * one['restart']:,.0f} ({one['restart'] / best:.2f}x)"]
        for name, one in results.items()
    ]
    table(["from a cold page cache", "ms"], rows)


def _memory(calls, mean):
    """A capture's memory over its tokens' bytes, and the MiB that a first cut adds."""
    first = tokens(calls, mean)
    with scratch() as folder:
        tracemalloc.start()
        contender = Cut(folder)
        for part in range(8):  # Buffers that have grown hold spare room.
            contender.feed([(ids[part::8], logprobs[part::8]) for ids, logprobs in first])
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        contender.cut()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return f"{held / sum(8 * len(ids) for ids, _ in first):.2f}x", f"{(peak - held) / 2**20:.0f}"


def scale(rounds):
    rows = []
    for calls, mean in ((4_096, 4_096), (4_096, 40_960), (40_960, 4_096), (8_192, 16_384)):
        best, found = race({"floor": floor(), "save": Save}, min(rounds, 3), calls, mean).values()
        cells = [f"{1000 * found[phase]:,.0f} ({found[phase] / best[phase]:.2f}x)" for phase in PHASES]
        rows.append([f"{calls:,} x {mean:,}", *cells, *_memory(calls, mean)])
    table(["calls x tokens", *PHASES, "memory / tokens' bytes", "a cut adds, MiB"], rows)


def shared_prompts(rounds):
    with scratch() as folder:
        capture = Capture(open_sink(folder))
        for group, (prompt, _) in enumerate(tokens(256, 1_024)):
            for sample in range(16):
                capture.begin(f"{group}/{sample}", prompt)
        capture.cut()
        once = sum(4 * len(prompt) for prompt, _ in tokens(256, 1_024))
        stored = sum(path.stat().st_size for path in Path(folder).iterdir())
    table(
        ["256 prompts of 16 calls each: bytes stored / the prompts' bytes, once"], [[f"{stored / once:.2f}x"]]
    )


def sinks(rounds):
    import transfer_queue

    from rl_checkpoint.sinks import TransferQueueSink

    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from minio_server import BUCKET, minio_server

    with ExitStack() as stack:
        stack.enter_context(local_cluster())
        transfer_queue.init()
        stack.callback(transfer_queue.close)
        units = stack.enter_context(RaySink(stack.enter_context(scratch())))
        server = stack.enter_context(minio_server(Path(stack.enter_context(scratch())).absolute()))
        os.environ.update(server.environment)
        others = {
            "`RaySink`, 2 units on a directory": units,
            "`TransferQueueSink` (memory)": TransferQueueSink(),
            "S3, MinIO on loopback": open_sink(f"s3://{BUCKET}/{secrets.token_hex(4)}"),
        }

        class Emptied(Cut):
            def close(self):
                self.sink.delete(self.sink.keys())

        makers = {name: partial(Emptied, sink=sink) for name, sink in others.items()}
        report(race({"floor": floor(), "directory": Cut} | makers, min(rounds, 5)), "floor", "sink")


def driver(rounds):
    import driver_side

    with local_cluster():
        driver_side.driver(rounds)


PARTS = [
    peers,
    engine_side.appends,
    engine_side.decoding,
    decoding.generate,
    engine_side.stalls,
    scale,
    shared_prompts,
]
PARTS += [
    growth.long_call,
    growth.many_calls,
    growth.many_turns,
    growth.long_episode,
    batch_sizes,
    routes,
    cold,
    sinks,
    driver,
    restarts,
    log_of_steps,
    gateway,
    paced,
    million_turns,
    one_key,
    replicas,
    many_prompts,
    large_state,
]

if __name__ == "__main__":
    parts = {part.__name__: part for part in (*PARTS, ours)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", help="where `peers` or `restarts` draws its plot")
    args = parser.parse_args()
    parts |= {part.__name__: partial(part, plot=args.plot) for part in (peers, restarts)}
    print(f"\n{os.cpu_count()} cores, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}")
    if len(args.parts) == 1:
        parts[args.parts[0]](args.rounds)
    else:  # Each in a new process: memory that an earlier part has touched makes later reads look cheap.
        flags = [f"--rounds={args.rounds}", *[f"--plot={args.plot}"] * bool(args.plot)]
        for name in args.parts or [part.__name__ for part in PARTS]:
            subprocess.run([sys.executable, __file__, name, *flags], check=True)
