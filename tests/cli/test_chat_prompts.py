"""What reaches the model of a row with messages."""

import pytest
import tokenizers
import transformers
from prompt_files import read_rows
from tiny_llama import A, sentencepiece_tokenizer

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate import pretrained

TEMPLATE = (
    "{% if tools %}tools {{ tools | tojson }};{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ 'quick' if enable_thinking is false }}{% endif %}"
)
HI = {"role": "user", "content": "Hi"}
SURE = {"role": "assistant", "content": "Sure"}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model, chat_template=TEMPLATE)


@pytest.fixture
def seen(tmp_path, tokenizer):
    def run(row, *flags):
        (prompt,), warnings = read_rows(tmp_path, [row], *flags)
        return tokenizer.decode(list(pretrained.encode(tokenizer, prompt, warnings.append))), warnings

    return run


def calling(arguments):
    call = {"type": "function", "id": None, "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}, HI]}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("row", "flags", "text"),
    [
        (
            {"messages": [HI], "tools": [{"default": None}]},
            [],
            'tools [{"default": null}];user:Hi;assistant:',
        ),
        ({"messages": [HI], "tools": '[{"a": 1}]'}, [], 'tools [{"a": 1}];user:Hi;assistant:'),
        (
            {"messages": [HI], "chat_template_kwargs": {"enable_thinking": False}},
            [],
            "user:Hi;assistant:quick",
        ),
        (calling('{"town": "Oslo"}'), [], 'assistant:{"town": "Oslo"};user:Hi;assistant:'),
        (calling({"town": None}), [], 'assistant:{"town": null};user:Hi;assistant:'),
        (
            {"messages": [HI | {"content": [{"type": "text", "text": "Hi"}] * 2}]},
            [],
            "user:Hi\nHi;assistant:",
        ),
        ({"prompt": "Hi", "system": "Be brief"}, ["--chat"], "system:Be brief;user:Hi;assistant:"),
        ({"messages": [HI, SURE]}, ["--continue-final-message"], "user:Hi;assistant:Sure"),
        ({"messages": [HI, SURE], "continue_final_message": True}, [], "user:Hi;assistant:Sure"),
        (
            {"conversations": sharegpt(("human", "Hi"), ("gpt", "Sure"))},
            ["--drop-final-message"],
            "user:Hi;assistant:",
        ),
        (
            {
                "conversations": sharegpt(
                    ("function_call", '{"name": "f", "arguments": {}}'), ("observation", "1")
                )
            },
            [],
            "assistant:{};tool:1;assistant:",
        ),
    ],
)
def test_a_row_is_rendered_as_a_chat_server_would(seen, row, flags, text):
    assert seen(row, *flags) == (text, [])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [HI, HI | {"role": "human"}]}, "leaves out message 2, of role 'human'"),
        (
            {"messages": [HI | {"content": [{"type": "image_url", "image_url": "x"}]}]},
            "a part that is not text",
        ),
        (calling("town=Oslo"), "arguments is text that is not valid JSON"),
    ],
)
def test_a_row_that_would_lose_a_part_is_refused(seen, row, cause):
    with pytest.raises(InvalidValueError, match=cause):
        seen(row)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": [HI, SURE]}, "--continue-final-message"),
        (
            {"messages": [HI], "chat_template_kwargs": {"enable_thinkin": False}},
            "no use for 'enable_thinkin'",
        ),
        ({"messages": [HI | {"reasoning_content": "Hm"}]}, "no use for 'reasoning_content'"),
        ({"messages": [{"role": "system", "content": "a"}, HI], "system": "b"}, "p.jsonl: system"),
        ({"prompt": "Hi", "system": "b"}, "p.jsonl: system"),
    ],
)
def test_whatever_else_goes_unused_is_warned_of(seen, row, said):
    (warning,) = seen(row)[1]
    assert said in warning


@pytest.mark.parametrize("text", ["a", "<s>a"])
def test_a_prompt_has_one_bos(tmp_path, text):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    adding = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.backend_tokenizer.post_processor = adding
    (prompt,), _ = read_rows(tmp_path, [{"prompt": text}])
    assert list(pretrained.encode(tokenizer, prompt, print)) == [tokenizer.bos_token_id, A]


def request(**body):
    return {
        "custom_id": "r1",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"messages": [HI]} | body,
    }


def test_a_batch_request_keeps_its_settings(tmp_path):
    row = request(
        model="m", max_tokens=5, temperature=0, stop="x", n=1, response_format={"type": "json_object"}
    )
    (prompt,), (warning,) = read_rows(tmp_path, [row])
    assert (prompt.id, prompt.content, prompt.max_new_tokens) == ("r1", [HI], 5)
    assert prompt.sampling == {"temperature": 0, "stop": "x", "structured_outputs": {"json_object": True}}
    assert warning.endswith(": model")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (request(n=4), "--samples"),
        (request(tool_choice="required"), "tool_choice can only be"),
        (request() | {"url": "/v1/embeddings"}, "not /v1/embeddings"),
    ],
)
def test_a_batch_request_that_cannot_be_followed_is_refused(tmp_path, row, cause):
    with pytest.raises(InvalidValueError, match=cause):
        read_rows(tmp_path, [row])
