import asyncio
import json
from contextlib import contextmanager

import pytest
import real_engines
from manual import function_in_the_manual
from vllm_setup import ENGINE, MODEL, PROCESSOR, SETTINGS, assert_same

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.cli.main import main
from rl_checkpoint.engines.openai import OpenAIEngine

KEY = "a-key-for-this-test"


@contextmanager
def serve(*extra):
    command = ["-m", "vllm.entrypoints.openai.api_server", *real_engines.flags(ENGINE), *extra]
    with real_engines.server(*command, VLLM_API_KEY=KEY) as root, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        yield f"{root}/v1"


def generate_all(url, capture, tokenizer=None):
    async def scenario():
        async with OpenAIEngine(url, MODEL, capture, tokenizer=tokenizer) as engine:
            await asyncio.gather(*map(engine.generate, capture.calls()))
        return engine.tokens_generated

    return asyncio.run(scenario())


@pytest.fixture
def capture():
    return Capture(open_sink("memory://"))


class TestWithTheProcessor:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, killed):
        with serve(f"--logits-processors={PROCESSOR}") as url:
            yield url

    @pytest.fixture(scope="class")
    @classmethod
    def resumed(cls, killed, url, tokenizer):
        with killed.reopen("served") as run:
            capture = run.capture("worker")
            run.restore([capture])
            assert generate_all(url, capture, tokenizer) == killed.tokens_left
            yield capture

    @pytest.mark.parametrize("setting", SETTINGS)
    def test_16_of_16_equal_the_uninterrupted_run_after_a_kill(self, killed, resumed, setting):
        assert killed.check(resumed, setting) == 16


class TestWithoutIt:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, killed):
        with serve() as url:
            yield url

    def test_the_example_in_the_manual(self, url, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (prefix,) = asyncio.run(function_in_the_manual("roll_out")(url, MODEL, {"a": [6403, 1980]}))
        assert prefix.finish_reason and len(prefix.token_ids)

    def test_only_penalties_start_over(self, killed, url, capture):
        for call_id in ("greedy/tea", "seeded/tea", "penalties/tea"):
            capture.resume(killed.saved[call_id])
        generate_all(url, capture)
        assert_same(capture.prefix("greedy/tea"), killed.whole["greedy/tea"])
        seeded = capture.prefix("seeded/tea")
        assert seeded.token_ids.tobytes().startswith(killed.saved["seeded/tea"].token_ids.tobytes())
        assert seeded.metadata == {}
        assert "penalties" in capture.prefix("penalties/tea").metadata["engine_restarts"][0]["reason"]

    def test_it_is_not_taken_for_v2_so_a_continuation_does_not_repeat_draws(self, url, capture):
        async def scenario():
            async with OpenAIEngine(url, MODEL, capture) as engine:
                driver = await engine.driver()
                return await driver.keys_noise(), await driver.has_processor()

        assert asyncio.run(scenario()) == (False, False)

    def test_the_servers_context_limits_a_call(self, url, capture):
        capture.begin("a", [30] * 505, max_new_tokens=100, sampling={"ignore_eos": True})
        capture.append("a", [30] * 4, [0.0] * 4)
        assert generate_all(url, capture) == 3 and capture.prefix("a").finish_reason == "length"

    def test_a_cut_grammar_starts_over(self, url, capture, tokenizer):
        grammar = {"structured_outputs": {"choice": ["red wine", "blue sky"]}}
        capture.begin("a", [30], max_new_tokens=16, sampling=grammar)
        capture.append("a", tokenizer.encode("red"), [0.0])
        generate_all(url, capture)
        prefix = capture.prefix("a")
        assert tokenizer.decode(prefix.token_ids.tolist(), skip_special_tokens=True) in (
            "red wine",
            "blue sky",
        )
        assert prefix.finish_reason == "stop" and "grammar" in prefix.metadata["engine_restarts"][0]["reason"]

    def test_generate_gives_samples_that_differ(self, url, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "p.jsonl").write_text('{"prompt": "Once upon a time"}')
        files = ["p.jsonl", "--store=store", "--out=out.jsonl", "--server", url, "--model", MODEL]
        assert main(["generate", *files, "--samples=4", "--max-new-tokens=8", "--temperature=1.5"]) == 0
        assert (
            len({json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()}) == 4
        )
