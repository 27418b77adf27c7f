"""Versions and fingerprints on real vLLM, when its weights change without our being told, or do not."""

import asyncio
import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import real_engines
from real_engines import count, new_capture, status, until_generated
from real_weights import OnARealServer
from vllm_setup import ENGINE

from rl_checkpoint import config
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.format.fingerprint import Fingerprint


def serve(settings, port=None):
    command = ["-m", "vllm.entrypoints.openai.api_server", *real_engines.flags(ENGINE | settings)]
    return real_engines.server(*command, port=port, VLLM_SERVER_DEV_MODE="1")


def tiny(folder):
    names = {"model": folder, "served_model_name": "tiny"}
    return names | {"max_model_len": real_engines.CONTEXT, "skip_tokenizer_init": True}


class TestOnVLLM(OnARealServer):
    tokens, context = 1_000, 1_024

    @classmethod
    def serve(cls, folder, port):
        return serve(tiny(folder) | {"max_model_len": cls.context}, port)

    @staticmethod
    def update(root, folder, label):
        real_engines.post(
            f"{root}/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        )
        real_engines.post(f"{root}/reset_prefix_cache?reset_running_requests=true", {})
        real_engines.post(f"{root}/update_weight_version", {"new_version": label})

    @contextmanager
    def pause(self, root):
        real_engines.post(f"{root}/pause?mode=keep", {})
        yield
        real_engines.post(f"{root}/resume", {})

    @staticmethod
    def ask(root, prompt, tokens):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = json.loads(real_engines.post(f"{root}/v1/completions", body))
        (choice,) = reply["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], reply["rl_checkpoint"][0]


@contextmanager
def relay(root):
    """Yields a root that leads to the server, and a function that cuts the last stream that is no probe."""
    streams, probes = [], set()

    def copy(source, target):
        with suppress(OSError), target:
            while data := source.recv(2**16):
                if b'"prompt":[0]' in data:
                    probes.add(source)
                elif b'"prompt":[' in data:
                    probes.discard(source)
                if b"text/event-stream" in data and target not in probes:
                    streams.append(target)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(root.rpartition(":")[2])))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", lambda: streams[-1].shutdown(socket.SHUT_RDWR)


@pytest.mark.soak
class TestInBfloat16:
    """A CPU may be very slow in bfloat16, so only the long version has a trained model."""

    @pytest.fixture(scope="class")
    @classmethod
    def root(cls, request, tmp_path_factory):
        settings = {"dtype": "bfloat16", "served_model_name": "tiny"}
        if not request.config.getoption("soak"):
            settings |= tiny(real_engines.make_model(tmp_path_factory.mktemp("model"), 0, experts=False))
        with serve(settings) as root:
            yield root

    def test_the_same_weights_are_never_taken_for_others_beside_other_requests(self, root):
        async def keep_busy(engine, name):
            for number in itertools.count():
                call_id, prompt = f"{name}/{number}", [100 + name + at for at in range(3 + 7 * (number % 9))]
                engine.capture.begin(
                    call_id, prompt, max_new_tokens=10 + 5 * name, sampling={"ignore_eos": True}
                )
                await engine.generate(call_id)

        async def scenario():
            async with OpenAIEngine(f"{root}/v1", "tiny", new_capture()) as engine:
                first = await engine.fingerprint()
                others = [asyncio.create_task(keep_busy(engine, name)) for name in range(4)]
                distances = []
                for _ in range(100):
                    await engine.fingerprint(first)  # It raises if they differ.
                    distances.append(Fingerprint.from_stored(first).distance(found[-1]))
                assert not any(task.done() for task in others) and engine.tokens_generated > 100
            return first, distances

        found, retaken = [], Fingerprint.retaken

        async def note(self, score):
            found.append(await retaken(self, score))
            return found[-1]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Fingerprint, "retaken", note)
            patch.setattr(config, "FINGERPRINT_TIMEOUT", 600)  # A busy CPU is slow in bfloat16.
            first, distances = asyncio.run(scenario())
        print(f"noise {first['noise']:.4f}, distances {min(distances):.4f} to {max(distances):.4f}")
        assert len(found) > 100 and max(distances) < float("inf")

    def test_one_broken_stream_does_not_take_the_server_out_after_an_update(self, root, tmp_path):
        with relay(root) as (near, cut), real_engines.gateway(tmp_path, [near]) as gateway:
            TestOnVLLM.ask(gateway, [10], 2)
            real_engines.post(f"{gateway}/update_weight_version", {"new_version": "one"})
            with ThreadPoolExecutor() as threads:
                asking = threads.submit(TestOnVLLM.ask, gateway, [10], 120)
                until_generated(gateway, 3)
                cut()
                ids, _, note = asking.result(timeout=120)
            assert len(ids) == 120 and note["versions"] == [{"version": 1, "start": 0, "end": 120}]
            assert count(gateway, "continuations", "") == 1
            assert status(gateway)["upstreams"][0]["state"] == "serving"
