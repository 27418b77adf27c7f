"""What the tests on real vLLM and SGLang share: tiny models, a run that is killed, and a forward pass."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from json import dumps, loads
from pathlib import Path

import numpy as np
from waiting import until

from rl_checkpoint import Capture, Checkpointer, open_sink
from rl_checkpoint.engines import Sampling
from rl_checkpoint.rollouts import RolloutPool
from rl_checkpoint.store.reader import open_reader

VOCABULARY, LAYERS, EXPERTS_PER_TOKEN, CONTEXT = 256, 2, 2, 128
TOKENS = 24
VLLM_ON_THE_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The worker then shares the core's process.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def make_model(folder, seed, *, experts, context=CONTEXT):
    """A random Qwen3 with no tokenizer. The CPU kernels of vLLM need heads of 64."""
    import torch
    import transformers

    size = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": context,
        "initializer_range": 0.15,
        "eos_token_id": 2,
    }
    if experts:
        routing = {"num_experts": 8, "num_experts_per_tok": EXPERTS_PER_TOKEN, "moe_intermediate_size": 64}
        config = transformers.Qwen3MoeConfig(**size, **routing)
    else:
        config = transformers.Qwen3Config(**size)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def load_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
        False
    )


def forward(model, prefix, **options):
    import torch

    return model(torch.tensor([[*prefix.prompt_ids.tolist(), *prefix.token_ids.tolist()][:-1]]), **options)


def expected_logprobs(model, prefix):
    """All log-probs at each position of the response, from a forward pass and transformers' warpers."""
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    sampling = Sampling.from_dict(prefix.sampling)
    logits = forward(model, prefix).logits[0, len(prefix.prompt_ids) - 1 :].float()
    if sampling.logprobs_mode in ("tempered", "processed"):
        assert sampling.repetition_penalty == 1 and not sampling.min_tokens
        for token, bias in (sampling.logit_bias or {}).items():
            logits[:, token] += bias
        for position in range(len(logits)):
            counts = np.bincount(prefix.token_ids[:position], minlength=VOCABULARY)
            penalty = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
            logits[position] -= logits.new_tensor(penalty)
        logits /= sampling.temperature
    if sampling.logprobs_mode == "processed":
        logits = TopKLogitsWarper(sampling.top_k or VOCABULARY)(
            None, MinPLogitsWarper(sampling.min_p)(None, logits)
        )
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    return logits.log_softmax(1).numpy()


def assert_logprobs_are_of_their_versions(prefix, models, tolerance=2e-3):
    """Checks the log-probs, and whichever of the top log-probs and the masks the call asked for."""
    by_version = np.stack([expected_logprobs(model, prefix) for model in models])
    positions = np.arange(len(prefix.token_ids))
    expected = by_version[prefix.policy_versions, positions]
    drawn = expected[positions, prefix.token_ids] * prefix.loss_mask
    np.testing.assert_allclose(prefix.logprobs, drawn, atol=tolerance)
    sampling = Sampling.from_dict(prefix.sampling)
    if width := sampling.top_logprobs:
        best = np.argsort(-expected, axis=1)[:, :width]
        values = np.take_along_axis(expected, best, 1)
        np.testing.assert_allclose(prefix.columns["top_logprobs"], values, atol=tolerance)
        assert prefix.columns["top_token_ids"].tolist() == np.where(np.isfinite(values), best, -1).tolist()
    if sampling.sampling_mask:
        assert prefix.columns["sampling_mask_sizes"].tolist() == np.isfinite(expected).sum(1).tolist()
        assert prefix.columns["sampling_mask_ids"].tolist() == np.isfinite(expected).nonzero()[1].tolist()


def assert_routes_are_the_models(prefix, model):
    router = forward(model, prefix, output_router_logits=True).router_logits
    expected = np.stack([layer.topk(EXPERTS_PER_TOKEN).indices.numpy() for layer in router], axis=1)
    assert np.sort(prefix.columns["routes"]).tolist() == np.sort(expected).tolist()


def new_capture():
    return Capture(open_sink("memory://"))


def begin(capture, settings, count, limit=TOKENS):
    """Begins `count` calls for each of `settings`, a dict of name to sampling. Returns their ids."""
    call_ids = []
    for name, sampling in settings.items():
        for number in range(count):
            call_ids.append(f"{name}/{number}")
            prompt = [10 + (number * 7 + at * 3) % 200 for at in range(3 + number % 5)]
            capture.begin(
                call_ids[-1], prompt, max_new_tokens=limit, sampling={"ignore_eos": True} | sampling
            )
    return call_ids


async def generate_all(engine, call_ids, **options):
    return await asyncio.gather(*(engine.generate(call_id, **options) for call_id in call_ids))


def lengths(capture, call_ids):
    return [len(capture.prefix(call_id).token_ids) for call_id in call_ids]


async def until_longer(capture, call_ids, more, running):
    """Waits until each call has gained `more` tokens."""
    targets = np.array(lengths(capture, call_ids)) + more
    while (lengths(capture, call_ids) < targets).any():
        assert not running.done(), running.result()
        await asyncio.sleep(0.002)


async def update_in_mid_call(engine, call_ids, change_weights, version=1):
    """Generates the calls to their ends, with a weight update after a few tokens."""
    running = asyncio.ensure_future(generate_all(engine, call_ids))
    await until_longer(engine.capture, call_ids, 2, running)
    async with engine.weight_update(version):
        await change_weights()
    await running
    for call_id in call_ids:
        assert set(engine.capture.prefix(call_id).policy_versions.tolist()) == {version - 1, version}


def assert_a_pool_goes_on_across_an_update_and_a_restart(store, worker, weights, models):
    """Episodes of two turns. `weights` are for `load_weights`, and `models` the same for a forward pass."""
    tools, may_end = [], threading.Event()

    async def play(episode, task):
        turn = await episode.generate([10 + task, 20], max_tokens=4)
        result = await episode.step(lambda ids: tools.append(episode.id) or [ids[0], 7], turn.token_ids)
        await episode.generate(result, max_tokens=4 if task == 0 else 40)
        if task:
            await episode.step(may_end.wait, pure=True)

    @contextmanager
    def open_pool():
        options = {"samples": 2, "ahead": 2, "sampling": {"ignore_eos": True}}
        with Checkpointer(store) as run, RolloutPool(run, [worker], play, range(2), **options) as pool:
            yield pool

    def restorable():
        return dict(Checkpointer(store, read_only=True).restore().prefixes)

    def has_rolled_forward():
        return all(prefix.policy_versions.any() for prefix in restorable().values())

    with open_pool() as pool:
        pool.take(1)
        pool.save(1)
        pool.update_weights(1, weights[1])
        until(has_rolled_forward, lambda: time.sleep(0.1))
    before = restorable()
    may_end.set()
    with open_pool() as pool:
        pool.update_weights(1, weights[1])
        (group,) = pool.take(1)
        pool.update_weights(2, weights[0])  # Other tests may need the first weights.
        assert pool.take(1) == []
    (*_, unsaved) = open_reader(str(store)).retrying(lambda kept: kept.newest).forward.steps.entries
    assert unsaved.version == 2 and len(unsaved.fingerprint.logprobs) > 100
    assert sorted(tools) == ["0/0", "0/1", "1/0", "1/1"]
    for prefix in group.prefixes:
        assert prefix.loss_mask.tolist() == [1] * 4 + [0] * 2 + [1] * 40
        assert prefix.token_ids.tobytes().startswith(before[prefix.call_id].token_ids.tobytes())
        assert set(prefix.policy_versions.tolist()) == {0, 1}
        assert_logprobs_are_of_their_versions(prefix, models)


async def run_whole_and_die(folder, open_engine, settings, count):
    """Generates the calls to their ends, and then again until this process group kills itself.

    `open_engine(capture)` is an asynchronous context manager. In the second run the calls start one after
    another, so that they are cut at different lengths.
    """
    with Checkpointer(f"{folder}/whole") as run:
        capture = run.capture("worker")
        async with open_engine(capture) as engine:
            await generate_all(engine, begin(capture, settings, count))
        run.save(0, [capture])
    run = Checkpointer(f"{folder}/killed")
    capture = run.capture("worker")
    call_ids = begin(capture, settings, count)
    async with open_engine(capture) as engine:
        waves = []
        for wave in (call_ids[::3], call_ids[1::3], call_ids[2::3]):
            waves.append(asyncio.ensure_future(generate_all(engine, wave)))
            await until_longer(capture, wave, 2, waves[-1])
        run.save(0, [capture])
        os.killpg(os.getpid(), signal.SIGKILL)


class Killed:
    """What `run_whole_and_die` left."""

    def __init__(self, folder):
        self._folder, self._copies = folder, 0
        self.whole, self.saved = (self._read(name) for name in ("whole", "killed"))
        cuts = {len(prefix.token_ids) for prefix in self.saved.values()}
        assert len(cuts) > 1 and min(cuts) > 0 and max(cuts) < TOKENS - 4, cuts

    def _read(self, name):
        with Checkpointer(self._folder / name, read_only=True) as run:
            return dict(run.restore().prefixes)

    @contextmanager
    def restored(self):
        """A capture with the calls of the killed run, from a copy of its store."""
        self._copies += 1
        with Checkpointer(shutil.copytree(self._folder / "killed", self._folder / str(self._copies))) as run:
            capture = run.capture("worker")
            run.restore([capture])
            yield capture

    def calls(self, name):
        return [call_id for call_id in self.saved if call_id.startswith(f"{name}/")]

    def count_identical(self, capture, name):
        """How many calls kept their saved tokens and then ended as the uninterrupted run did."""
        count = 0
        for call_id in self.calls(name):
            prefix, whole = capture.prefix(call_id), self.whole[call_id]
            assert prefix.logprobs.tobytes().startswith(self.saved[call_id].logprobs.tobytes())
            assert prefix.metadata == {} and prefix.finish_reason == whole.finish_reason
            if prefix.token_ids.tolist() == whole.token_ids.tolist():
                np.testing.assert_allclose(prefix.logprobs, whole.logprobs, atol=1e-3)
                count += 1
        return count


@contextmanager
def python(*arguments, interpreter=sys.executable, **variables):
    """Runs Python in a process group of its own, and kills the group at the end."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    process = subprocess.Popen([interpreter, *map(str, arguments)], env=environment, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def killed_run(script, folder, *arguments, **variables):
    with python(script, folder, *arguments, **variables) as process:
        assert process.wait() == -signal.SIGKILL
    return Killed(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def server(*arguments, port=None, health="/health", **variables):
    """Starts a server on the loopback address, and yields its root once it is healthy. The end is SIGKILL."""
    port = port or free_port()
    with python(*arguments, "--host=127.0.0.1", f"--port={port}", **variables) as process:
        while not _is_healthy(f"http://127.0.0.1:{port}{health}"):
            assert process.poll() is None
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"


def _is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=30):
        return True
    return False


class Servers:
    """Servers that a test can kill. `serve(**settings)` is a context manager that yields a root."""

    def __init__(self, serve):
        self._serve, self._stacks = serve, {}

    @property
    def roots(self):
        return list(self._stacks)

    def start(self, *settings):
        """Starts a server for each dict of settings, all at once."""
        stacks = [ExitStack() for _ in settings]
        with ThreadPoolExecutor() as pool:
            roots = list(
                pool.map(lambda stack, one: stack.enter_context(self._serve(**one)), stacks, settings)
            )
        self._stacks.update(zip(roots, stacks, strict=True))
        return roots

    def kill(self, *roots):
        for root in roots:
            self._stacks.pop(root).close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*self.roots)


def gateway(store, upstreams, *extra, **options):
    command = ["-m", "rl_checkpoint.cli", "serve", f"--store={store}", "--stream-every=0.05", *extra]
    command += [f"--upstream={root}" for root in upstreams]
    return server(*command, health="/rl-checkpoint/status", **options)


def status(gateway):
    with urllib.request.urlopen(f"{gateway}/rl-checkpoint/status") as response:
        return loads(response.read())


def count(gateway, name, kind):
    return status(gateway)["counts"].get(name, {}).get(kind, 0)


def until_generated(gateway, more):
    target = count(gateway, "tokens", "generated") + more
    until(lambda: count(gateway, "tokens", "generated") >= target, lambda: time.sleep(0.01))


def assert_alike(got, expected, path="", ignoring=()):
    """A gateway's reply has every value of the server's own. It may leave out those that are null."""
    if isinstance(expected, dict) and isinstance(got, dict):
        for name in (expected.keys() | got.keys()) - {
            "id",
            "created",
            "request_id",
            "rl_checkpoint",
            *ignoring,
        }:
            assert_alike(got.get(name), expected.get(name), f"{path}.{name}", ignoring)
    elif isinstance(expected, list) and isinstance(got, list):
        assert len(got) == len(expected), (path, got, expected)
        for at, pair in enumerate(zip(got, expected, strict=True)):
            assert_alike(*pair, f"{path}[{at}]", ignoring)
    elif isinstance(expected, float):
        assert abs(got - expected) < 2e-3, (path, got, expected)
    else:
        assert got == expected, (path, got, expected)


def flags(settings):
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in settings.items()
        if value is not None
    ]


def post(url, body, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with urllib.request.urlopen(urllib.request.Request(url, dumps(body).encode(), headers)) as response:
        return response.read()
