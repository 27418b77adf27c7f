"""The differential test on real vLLM. Each server has other parsers and defaults of its own."""

import json

import pytest
import real_engines
import reciter
import reciting_vllm
from differential import Case, assert_same_replies
from reciting_vllm import REASONING, TOOLS
from vllm_cases import TOWN, WEATHER, VLLMDraws

CHAT = "/v1/chat/completions"
SCHEMA, STRICT = {"name": "town", "schema": TOWN}, WEATHER | {"strict": True}
DETAILED = REASONING | {"enable-request-id-headers": True, "enable-prompt-tokens-details": True}
CAPPED = {"override-generation-config": '{"max_new_tokens": 20}', "enable-force-include-usage": True}


@pytest.fixture(scope="module")
def tokenizer():
    return reciter.make_tokenizer()


def compare(folder, settings, cases, *, runner=1, **generation_config):
    model = reciter.make_model(folder / "model", **generation_config)
    with reciting_vllm.serve(model, settings, runner=runner) as server:
        return assert_same_replies(server, folder / "store", cases)


@pytest.mark.parametrize("seeds", [range(400), range(400, 1200)], ids=["quick", "rest"])
def test_with_parsers_for_reasoning_and_tools(tokenizer, tmp_path, seeds):
    seen = compare(tmp_path, DETAILED, [VLLMDraws(seed, tokenizer, reasons=True).case() for seed in seeds])
    assert seen["continuations"] > len(seeds) / 5 and seen["continued"] > seen["whole"] > 0


def test_with_a_limit_of_the_servers_own(tokenizer, tmp_path):
    cases = [VLLMDraws(seed, tokenizer).case() for seed in range(2000, 2600)]
    assert compare(tmp_path, TOOLS | CAPPED, cases, max_new_tokens=30)["continuations"] > 100


@pytest.mark.parametrize("penalty", [0, 0.3])
def test_without_render(tokenizer, tmp_path, penalty):
    """A penalty in the model's generation config shows only in what the server draws."""
    draws = [VLLMDraws(seed, tokenizer) for seed in range(3000, 3120)]
    cases = [draw.case(draw.completion) for draw in draws]
    seen = compare(
        tmp_path, {"override-generation-config": '{"max_new_tokens": 20}'}, cases, presence_penalty=penalty
    )
    assert seen["continued"] == 0 if penalty else seen["continuations"] > 30


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    with reciting_vllm.serve(
        reciter.make_model(tmp_path_factory.mktemp("model")), DETAILED, runner=2
    ) as server:
        yield server


def test_on_the_v2_runner_with_answers_that_are_left_to_chance(v2, tokenizer, tmp_path):
    draws = [VLLMDraws(seed, tokenizer, keys_noise=True, reasons=True) for seed in range(4000, 4060)]
    seen = assert_same_replies(
        v2, tmp_path, [draw.case(draw.chat if at % 4 else None) for at, draw in enumerate(draws)]
    )
    assert seen["continuations"] > 15 and seen["continued"] > 2 * seen["whole"]


@pytest.mark.parametrize("grammar", ["a schema", "strict tools"])
def test_a_reasoning_chat_with_a_grammar_goes_on_after_a_cut_at_any_token(v2, tokenizer, tmp_path, grammar):
    """The script names a town that the grammar forbids, so the answer shows that the grammar has bound."""
    if grammar == "a schema":
        script, body = '{"town": "Lima"}', {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}
    else:
        script, body = "€" + reciter.CALL % "Lima", {"tools": [{"type": "function", "function": STRICT}]}
    script = f"<think>{reciter.ANY * 4}</think>{script}{reciter.END}"
    body |= {"messages": [{"role": "user", "content": reciter.for_chat(tokenizer, script)}], "max_tokens": 40}
    cases = [Case(CHAT, body | {"seed": cut, "stream": bool(cut % 2)}, {}, [cut]) for cut in range(3, 15)]
    (choice,) = json.loads(real_engines.post(v2 + CHAT, cases[1].body))["choices"]
    assert len(choice["message"]["reasoning"]) == 4 and "town" in str(choice) and "Lima" not in str(choice)
    seen = assert_same_replies(v2, tmp_path, cases)
    assert seen["whole"] == 0 and seen["continuations"] == seen["were cut"] > 8
