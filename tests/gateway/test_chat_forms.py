"""The parts of a chat's reply that we work out ourselves. The differential tests hold them to real vLLM."""

import json

import pytest

from rl_checkpoint.wire import vllm_chat
from rl_checkpoint.wire.vllm_chat import Grammar


def test_the_ids_of_tool_calls_depend_only_on_the_call_and_their_place():
    def ids(call_id, given):
        vllm_chat.name_tool_calls(calls := [{"id": given}, {"id": given}], call_id)
        return [call["id"] for call in calls]

    assert ids("a", "chatcmpl-tool-1") == ids("a", "0123456789abcdef")
    assert len({*ids("a", "chatcmpl-tool-1"), *ids("b", "chatcmpl-tool-1")}) == 4
    for of_the_models_own in ("functions.weather:0", "aB3dE6gH9"):
        assert ids("a", of_the_models_own) == [of_the_models_own] * 2


@pytest.mark.parametrize(("derendered", "expected"), [("stop", "tool_calls"), ("tool_calls", "length")])
def test_a_tool_call_at_the_limit_ends_as_that_release_ends_it(derendered, expected):
    """Derender says `tool_calls` only since the release in which the limit stays visible."""
    choice = {"message": {"tool_calls": [{}]}, "finish_reason": derendered}
    assert vllm_chat.whole_finish_reason("length", {}, choice) == expected


@pytest.mark.parametrize(
    ("names", "reasoning", "span"),
    [
        (["<think>", "\n", "in", "k", "\n", "</think>", "ink"], "ink", range(1, 5)),
        (["<think>", "", "", "€", "</think>"], "€", range(1, 4)),
        (["<think>", "</think>", "a"], None, range(0)),
    ],
)
def test_the_reasoning_is_found_among_the_tokens(names, reasoning, span):
    assert vllm_chat.reasoning_span(names, reasoning) == span


def grammar(reasoning_ended, **form):
    outputs = {"structural_tag": json.dumps({"format": form})} if form else {"json": {}}
    return Grammar.of(
        {"sampling_params": {"structured_outputs": outputs}, "reasoning_ended": reasoning_ended}
    )


TOOLS = {"type": "triggered_tags", "triggers": ["<call>"]}


@pytest.mark.parametrize(
    ("rules", "names", "reasoning", "free"),
    [
        (grammar(None, **TOOLS), ["a", "b"], range(0), 2),
        (grammar(None, **TOOLS), ["a", "b<", "ca"], range(0), 1),
        (grammar(None, **TOOLS), ["a", "<call>", "{", "}"], range(0), 1),
        (grammar(None, **TOOLS), ["a", "", ""], range(0), 1),
        (grammar(False, **TOOLS), ["<call>", "?", "</think>", "a"], range(2), 4),
        (grammar(False), ["a", "b"], range(2), 2),
        (grammar(False), ["a", "</think>", "{"], range(1), 1),
    ],
)
def test_a_call_goes_back_to_where_its_grammar_began_to_bind(rules, names, reasoning, free):
    assert rules.free_tokens(names, reasoning) == free


def test_a_grammar_that_leaves_no_text_free_binds_at_once():
    assert grammar(True).binds_at_once and grammar(None, **TOOLS, at_least_one=True).binds_at_once
    assert not grammar(False).binds_at_once and not grammar(True, **TOOLS).binds_at_once
