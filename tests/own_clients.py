"""A trainer's own rollout and weight-update clients, through the gateway, on two real servers.

Each log-prob is checked against a forward pass. A server takes long to start, so the tests of
`WithOwnClients` follow one story, in order.
"""

import asyncio
import json
import string
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import real_engines
from real_engines import Servers, count, status
from waiting import until

from rl_checkpoint import config
from rl_checkpoint.gateway import GatewayClient

TESTS = Path(__file__).parent
TOKENS, SAMPLES = 100, 6
VLLM = {
    "served-model-name": "tiny",
    "dtype": "float32",
    "max-model-len": real_engines.CONTEXT,
    "max-num-batched-tokens": 8192,
    "max-num-seqs": 64,
    "enforce-eager": True,
    "distributed-executor-backend": "uni",
    "disable-uvicorn-access-log": True,
}


class Answer(NamedTuple):
    prompt_ids: list
    token_ids: list
    logprobs: list
    routes: np.ndarray | None = None


def make_model(folder, seed, *, experts=False):
    """The tiny model, with a tokenizer of one character a token."""
    import tokenizers
    import transformers

    characters = [*string.printable, *map(chr, range(0x100, 0x200))]
    names = ["<pad>", "<start>", "<end>", *characters][: real_engines.VOCABULARY]
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({name: at for at, name in enumerate(names)}, []))
    plain.decoder = tokenizers.decoders.Fuse()
    plain.add_special_tokens(names[:3])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.chat_template = (
        "{% for message in messages %}<start>{{ message.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return real_engines.make_model(folder, seed, experts=experts)


def vllm_with_stand_ins(folder, *, routes=False):
    """The vLLM tests' server, whichever environment this process has. Expert routes need the V2 runner."""
    settings = VLLM | {"model": folder, "enable-scale-out": True, "middleware": "trainer_routes.StandIns"}
    variables = real_engines.VLLM_ON_THE_CPU | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_V2_MODEL_RUNNER": "0"}
    if routes:
        settings["enable-return-routed-experts"] = True
        variables |= {"VLLM_USE_V2_MODEL_RUNNER": "1", "PYTHONPATH": f"{TESTS}/vllm_env/v2/on_cpu:{TESTS}"}
    run = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    command = [TESTS.parent / ".venv-vllm/bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    return real_engines.server("-c", run, *command, *real_engines.flags(settings), **variables)


def own_addresses(gateway):
    with urllib.request.urlopen(f"{gateway}/workers") as response:
        return [f"{gateway}/workers/{worker['id']}" for worker in json.load(response)["workers"]]


def steps_of(answer, models):
    """For each token, which of the models gives it its log-prob."""
    ids = {name: np.array(getattr(answer, name)) for name in ("prompt_ids", "token_ids")}
    call, at = SimpleNamespace(**ids, sampling={}), np.arange(len(answer.token_ids))
    expected = [real_engines.expected_logprobs(model, call)[at, call.token_ids] for model in models]
    errors = np.abs(np.stack(expected) - answer.logprobs)
    assert errors.min(0).max() < 2e-3
    return errors.argmin(0).tolist()


def assert_routes_are_the_models(answer, model):
    ids = {name: np.array(getattr(answer, name)) for name in ("prompt_ids", "token_ids")}
    real_engines.assert_routes_are_the_models(
        SimpleNamespace(**ids, columns={"routes": answer.routes}), model
    )


@contextmanager
def event_loop():
    """Yields a function that starts a coroutine on a loop in another thread, and returns its future."""

    async def cancel_all():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop)
    finally:
        asyncio.run_coroutine_threadsafe(cancel_all(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


def until_in_mid_answer(gateway, futures):
    """Call it just after the requests are sent."""
    target = count(gateway, "tokens", "generated") + 3 * len(futures)

    def is_there():
        assert not all(future.done() for future in futures), [future.result() for future in futures]
        return count(gateway, "tokens", "generated") >= target

    until(is_there, lambda: time.sleep(0.005))


def until_restorable(gateway):
    until(lambda: not status(gateway)["store"]["tokens_at_risk"], lambda: time.sleep(0.01))


class Job:
    """Servers, a gateway and the trainer's clients. `folders` has the weights of each step."""

    def __init__(self, tests, folder, submit):
        self.submit = submit
        self.tests, self.store, self.running = tests, folder / "store", ExitStack()
        self.folders = [make_model(folder / f"step-{step}", step) for step in range(3)]
        self.models = list(map(real_engines.load_model, self.folders))

    def start(self, servers):
        enter = self.running.enter_context
        self.servers = enter(Servers(lambda: self.tests.serve(self.folders[0])))
        self.servers.start(*[{}] * servers)
        self.gateway_process = enter(ExitStack())
        self.gateway = self.gateway_process.enter_context(
            real_engines.gateway(self.store, self.servers.roots)
        )
        self.reports = GatewayClient(self.gateway)
        self.clients = self.connect(self.gateway, own_addresses(self.gateway))

    def connect(self, root, addresses):
        clients = self.tests.Clients(self.folders[0], root, addresses)
        self.submit(clients.open()).result()
        self.running.callback(lambda: self.submit(clients.close()).result())
        return clients

    def begin(self, prompt, clients=None):
        return [self.submit((clients or self.clients).generate(prompt)) for _ in range(SAMPLES)]

    def generate(self, prompt, clients=None):
        return sorted(future.result()[:3] for future in self.begin(prompt, clients))

    def update(self, step):
        self.submit(self.clients.update(self.folders[step], step)).result()

    def steps_of(self, answers):
        return {step for answer in answers for step in steps_of(Answer(*answer), self.models)}


class WithOwnClients:
    """A subclass says how to `serve` a folder, and has `Clients`, which can `generate` and `update`."""

    updates_from_disk = False

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        with event_loop() as submit, (job := Job(cls, tmp_path_factory.mktemp("job"), submit)).running:
            job.start(servers=2)
            job.reports.restored(0, checkpoint="first")
            yield job

    def test_its_default_requests_are_continued(self, job):
        assert job.steps_of(job.generate("Hello")) == {0}
        assert status(job.gateway)["counts"]["requests"] == {"continued": SAMPLES}

    def test_its_update_in_mid_answer_reaches_every_server_and_counts_once(self, job):
        before = status(job.gateway)["version"]
        until_in_mid_answer(job.gateway, futures := job.begin("Update"))
        job.update(1)
        self.check_across_an_update(job, [future.result() for future in futures])
        now = status(job.gateway)
        assert now["version"] == before + 1
        assert [(one["state"], one["version"]) for one in now["upstreams"]] == [("serving", before + 1)] * 2
        for root in job.servers.roots:
            assert job.steps_of(job.generate("Direct", job.connect(root, [root]))) == {1}

    def check_across_an_update(self, job, answers):
        steps = [steps_of(answer, job.models) for answer in answers]
        assert any(set(of_one) == {0, 1} for of_one in steps), "no answer has met the update"

    def test_its_answers_outlive_a_killed_server(self, job):
        before = count(job.gateway, "continuations", "")
        until_in_mid_answer(job.gateway, futures := job.begin("Killed"))
        job.servers.kill(max(status(job.gateway)["upstreams"], key=lambda one: one["requests"])["url"])
        assert job.steps_of(future.result() for future in futures) == {1}
        until(lambda: count(job.gateway, "continuations", "") > before, lambda: time.sleep(0.05))

    def test_after_a_kill_of_everything_its_calls_come_back(self, job):
        job.clients = job.connect(job.gateway, self.addresses_that_serve(job))
        job.reports.serving(1)
        job.reports.saved(1, checkpoint="saved")
        of_the_saved_step = job.generate("Saved")
        job.update(2)
        job.reports.serving(2)
        of_the_lost_step = job.generate("Lost")
        until_in_mid_answer(job.gateway, cut := job.begin("Cut"))
        self.hold_still(*job.servers.roots)
        time.sleep(3 * config.LABEL_CHECK_EVERY)  # A token is stored once a check has shown its weights.
        until_restorable(job.gateway)
        job.gateway_process.close()
        assert not all(future.done() and not future.exception() for future in cut), "no answer was cut"
        for future in cut:
            future.cancel()
        job.running.close()

        job.start(servers=1)
        job.update(1)
        assert job.reports.restored(1, checkpoint="saved")["catch_up_steps_left"] == 1
        assert job.generate("Saved") == of_the_saved_step
        job.update(2)
        job.reports.serving(2)
        assert job.generate("Lost") == of_the_lost_step
        assert count(job.gateway, "tokens", "generated") == 0
        reused = count(job.gateway, "tokens", "reused")
        assert job.steps_of(job.generate("Cut")) == {2}
        assert count(job.gateway, "tokens", "reused") > reused and count(job.gateway, "tokens", "generated")

    def hold_still(self, root):
        """Stops the decoding and ends no request, since a fast machine would finish the answers first."""
        real_engines.post(f"{root}/pause?mode=keep", {})

    def addresses_that_serve(self, job):
        """One server is dead by now."""
        if self.updates_from_disk:
            return [job.gateway]
        ports = [root.rpartition(":")[2] for root in job.servers.roots]
        return [address for address in own_addresses(job.gateway) if address.endswith(tuple(ports))]
