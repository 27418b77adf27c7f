"""A derendered choice becomes the one that vLLM's chat route would give."""

import pytest

from rl_checkpoint.wire import vllm_chat


def choice_of(message, chat=None, *, call_id="a", stop=None, is_empty=False, keeps_stop=False):
    reply = {"choices": [{"message": {"role": "assistant"} | message, "finish_reason": "stop"}]}
    answer = {"token_ids": [1], "stop_reason": stop, "routed_experts": None}
    return vllm_chat.choice_of(reply, chat or {}, answer, call_id, is_empty=is_empty, keeps_stop=keeps_stop)


def test_the_ids_of_tool_calls_depend_only_on_the_call_and_their_place():
    def ids(call_id, given):
        choice = choice_of({"tool_calls": [{"id": given}, {"id": given}]}, call_id=call_id)
        return [call["id"] for call in choice["message"]["tool_calls"]]

    assert ids("a", "x") == ids("a", "y")
    assert len({*ids("a", "x"), *ids("b", "x")}) == 4


@pytest.mark.parametrize(
    ("chat", "calls", "reason"),
    [
        ({}, 2, "tool_calls"),
        ({"parallel_tool_calls": False}, 1, "tool_calls"),
        ({"tool_choice": {"type": "function"}}, 2, "stop"),
    ],
)
def test_tool_calls_follow_the_chats_options(chat, calls, reason):
    choice = choice_of({"tool_calls": [{}, {}]}, chat)
    _, rest = vllm_chat.streamed(choice, 0)
    assert [call["index"] for call in rest["delta"]["tool_calls"]] == list(range(calls))
    assert choice["finish_reason"] == rest["finish_reason"] == reason


def test_a_stop_string_is_cut_from_the_text_that_it_ended():
    message = choice_of({"content": "bEND", "reasoning": "aEND"}, stop="END")["message"]
    assert (message["content"], message["reasoning"]) == ("b", "aEND")
    assert choice_of({"content": None, "reasoning": "aEND"}, stop="END")["message"]["reasoning"] == "a"
    assert choice_of({"content": "bEND"}, stop="END", keeps_stop=True)["message"]["content"] == "bEND"


def test_an_answer_without_tokens_has_no_text():
    assert choice_of({"content": "the prompt's last token"}, is_empty=True)["message"]["content"] == ""
