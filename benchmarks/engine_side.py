"""What a capture costs the engine that feeds it."""

import statistics
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
from contenders import Cut, tokens
from race import scratch, table, timed

from rl_checkpoint import Capture, Checkpointer, SaveConfig, open_sink

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _begun(folder, names):
    capture = Capture(open_sink("memory://"))
    for call_id in names:
        capture.begin(call_id, [1], max_new_tokens=4_096)
    return nullcontext(capture)


@contextmanager
def _restored(folder, names, columns=None):
    """A capture onto which calls of 128 to 383 tokens have just been restored, with a column row for each."""
    with Checkpointer(folder) as run:
        capture = run.capture("worker")
        for call_id, (ids, logprobs) in zip(names, tokens(len(names), 256), strict=True):
            rows = {name: values[: len(ids)] for name, values in (columns or {}).items()}
            capture.begin(call_id, [1], max_new_tokens=4_096)
            capture.append(call_id, ids, logprobs, columns=rows)
        run.save(0, [capture])
    with Checkpointer(folder) as run:
        capture = run.capture("worker")
        run.restore([capture])
        yield capture


def _appending(calls=4_096, steps=128):
    """Nanoseconds a token, for each way to hand over `steps` tokens of each call, once begun or restored."""
    names = [f"call-{number}" for number in range(calls)]
    token, logprob, ids, logprobs = [50_000], [-0.5], np.arange(calls), -np.ones(calls, np.float32)
    small, routes = np.ones((calls, 2), np.int16), np.ones((calls, 48, 8), np.int16)
    pairs = {"pairs": np.ones((calls, 4, 2), np.int16)}

    def extend(pair, token_ids, logprobs):
        pair[0].extend(token_ids)
        pair[1].extend(logprobs)

    def plain(capture, step):
        for pair in lists:
            extend(pair, token, logprob)

    def append(capture, step):
        for name in names:
            capture.append(name, token, logprob)

    def stepping(every=steps, columns=None):
        return lambda capture, step: capture.append_step(names, ids, logprobs, step // every, columns)

    ways = {
        "a function that extends two lists": (_begun, plain),
        "`append`": (_begun, append),
        "`append`, just restored": (_restored, append),
        "`append_step`": (_begun, stepping()),
        "`append_step`, just restored": (_restored, stepping()),
        "with a new policy version every fourth step": (_begun, stepping(4)),
        "with a column of 4 bytes": (_begun, stepping(columns={"small": small})),
        "with a column of shape (4, 2)": (_begun, stepping(columns=pairs)),
        "with that column, just restored": (partial(_restored, columns=pairs), stepping(columns=pairs)),
        "with that column, just restored without it": (_restored, stepping(columns=pairs)),
        "with 768 bytes of routes": (_begun, stepping(columns={"routes": routes})),
        "a plain copy of those routes, which is kept": (_begun, lambda *_: lists.append(routes.copy())),
    }
    found = {}
    for name, (start, way) in ways.items():
        with scratch() as folder, start(folder, names) as capture:
            lists = [([], []) for _ in range(calls)]
            seconds, _ = timed(lambda: [way(capture, step) for step in range(steps)], 2**30)  # noqa: B023
        found[name] = seconds / steps / calls * 1e9
    return found


def appends(rounds):
    runs = [_appending() for _ in range(1 + rounds)][1:]
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    plain = next(iter(medians.values()))
    table(
        ["one token", "ns", "ratio"],
        [[name, f"{ns:.0f}", f"{ns / plain:.2f}x"] for name, ns in medians.items()],
    )


def _longest_step(contender, work):
    """The longest time between two steps of a thread that waits 1 ms for its device, and appends."""
    names, times, done = contender.capture.calls(), [], threading.Event()
    ids, logprobs = np.arange(len(names)), np.zeros(len(names), np.float32)

    def decode():
        while not done.is_set():
            time.sleep(0.001)
            contender.capture.append_step(names, ids, logprobs)
            times.append(time.perf_counter())

    thread = threading.Thread(target=decode)
    thread.start()
    while len(times) < 3:
        time.sleep(0.001)
    work()
    time.sleep(0.005)
    done.set()
    thread.join()
    return 1000 * np.diff(times).max()


def stalls(rounds):
    found = {"no cut, for 0.3 s": [], "first cut": [], "next cut": []}
    for _ in range(rounds):
        with scratch() as folder:
            contender = Cut(folder)
            contender.feed(tokens(4_096, 4_096))
            found["no cut, for 0.3 s"].append(_longest_step(contender, lambda: time.sleep(0.3)))
            found["first cut"].append(_longest_step(contender, contender.cut))
            contender.feed(tokens(4_096, 256))
            found["next cut"].append(_longest_step(contender, contender.cut))
    rows = [[name, f"{statistics.median(ms):.1f}", f"{max(ms):.1f}"] for name, ms in found.items()]
    table(["longest step of a decode thread, ms", "median round", "worst round"], rows)


class _NoCapture(Capture):
    def append_step(self, *arguments, **keywords):
        pass


def decoding(rounds):
    """Two engines take turns step by step, so that the machine's drift meets both. One keeps no tokens.

    The stream's own work would fall on both alike, so the CPU time of its threads is charged to the second.
    """
    import torch
    from transformers import AutoModelForCausalLM, logging

    from rl_checkpoint.engines.transformers import TransformersEngine

    logging.disable_progress_bar()
    torch.set_num_threads(1)
    model, ratios = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for _ in range(rounds):
        with scratch() as folder, Capture(open_sink(folder), SaveConfig(stream_every=1)) as real:
            seconds = {}
            for capture in (_NoCapture(open_sink("memory://")), real):
                engine = TransformersEngine(model, None, capture)
                for number in range(16):
                    capture.begin(str(number), [100, 200, 300], sampling={"ignore_eos": True})
                    engine.submit(str(number))
                engine.step()
                seconds[engine] = 0.0
            background = time.process_time() - time.thread_time()
            for step in range(40):
                for engine in list(seconds)[:: 1 if step % 2 else -1]:
                    started = time.perf_counter()
                    engine.step()
                    seconds[engine] += time.perf_counter() - started
            background = time.process_time() - time.thread_time() - background
            without, with_capture = seconds.values()
            assert real.metrics()["streams"] >= without
            ratios.append((with_capture + background / 2) / without)  # It streamed for both engines' time.
    error = statistics.stdev(ratios) / len(ratios) ** 0.5 if rounds > 1 else float("nan")
    table(
        ["decoding, streaming every second", "standard error"],
        [[f"{statistics.mean(ratios):.4f}x", f"{error:.4f}"]],
    )
