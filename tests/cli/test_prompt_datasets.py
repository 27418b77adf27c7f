"""Rows in the shapes of public data sets, and numbers as people save them. All the text is made up."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prompt_files import read_file, read_rows

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.file import PromptFile
from rl_checkpoint.generate.prompts.rows import ReadOptions

HI = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
GYM = "responses_create_params"


def write(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.fixture(params=["p.csv", "p.jsonl"])
def limit_of(request, tmp_path):
    def limit_of(text):
        content = json.dumps({"prompt": "a", "max_new_tokens": text})
        if request.param == "p.csv":
            content = f'Prompt,Max New Tokens\na,"{text}"\n'
        return read_file(write(tmp_path, request.param, content))[0][0].max_new_tokens

    return limit_of


@pytest.mark.parametrize(
    ("number", "spellings"),
    [
        (12, ["12", " 12 ", "+12", "012", "12.0", "12.00", "12,0", "12,00", "\uff11\uff12"]),
        (1200, ["1,200", "1.200", "1 200", "1\xa0200", "1\u202f200", "1'200", "1\u2019200", "1200.000"]),
        (1200, ["1,200.00", "1.200,00", "1 200,0", "1.20E+03", "1.200E+03", "1,2E+03"]),
        (1_000_000, ["1,000,000", "1.000.000", "10,00,000"]),
        (None, ["", " ", "NaN", "null"]),
    ],
)
def test_a_limit_is_read_however_it_is_spelt(limit_of, number, spellings):
    assert [limit_of(text) for text in spellings] == [number] * len(spellings)


@pytest.mark.parametrize("text", ["2,000", "2.000"])
def test_a_limit_with_two_meanings_is_refused(limit_of, text):
    with pytest.raises(
        InvalidValueError, match=rf"line \d: max_new_tokens {text} is ambiguous: write 2 or 2000"
    ):
        limit_of(text)


@pytest.mark.parametrize(
    "text", ["1,2", "12.5", "1,20", "1 2", "1,200,", "2k", "50%", "-3", "0", "n/a", "1e999"]
)
def test_a_limit_that_is_no_count_is_refused(limit_of, text):
    with pytest.raises(InvalidValueError, match=r"line \d: max_new_tokens must be an integer"):
        limit_of(text)


def test_other_numbers_and_switches_may_be_text_too(tmp_path):
    def digests(body, ids, switch):
        rows = [
            {"custom_id": "a", "body": {"prompt": "a"} | body},
            {"prompt_ids": ids},
            {"messages": [HI], "add_generation_prompt": switch},
        ]
        return [prompt.digest() for prompt in read_rows(tmp_path, rows)[0]]

    body = {"max_tokens": 9, "temperature": 0.5, "top_k": 3, "seed": 2**64 - 1, "n": 1}
    as_text = {key: str(value) for key, value in body.items()} | {"temperature": "0,5"}
    assert digests(as_text, ["1", "20"], "FALSE") == digests(body, [1, 20], False)
    assert digests(body | {"top_p": ""}, [1, 20], False) == digests(body, [1, 20], False)
    assert digests(body | {"top_k": 3.0}, [1.0, 20], False) == digests(body, [1, 20], False)
    with pytest.raises(InvalidValueError, match='add_generation_prompt must be true or false, not "no"'):
        digests(body, [1], "no")


TEMPLATED = {
    "ChatML": "<|im_start|>user\nWho lies?<|im_end|>\n<|im_start|>assistant\n<think>",
    "ChatML after plain text": "Be brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
    "Llama 3": "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>",
    "Llama 3's end": "Hi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "Mistral": "<s> [INST] Hi [/INST] Sure,",
    "Gemma": "<bos><start_of_turn>user\nHi<end_of_turn>\n",
    "DeepSeek": "<\uff5cUser\uff5c>Hi<\uff5cAssistant\uff5c>Well,",
    "DeepSeek's end": "Be brief.<\uff5cUser\uff5c>Hi<\uff5cAssistant\uff5c><think>\n",
    "Phi": "<|user|>\nHi<|end|>\n<|assistant|>\n",
    "Harmony": "<|start|>user<|message|>Hi<|end|><|start|>assistant",
    "GLM": "[gMASK]<sop><|user|>\nHi",
    "R1-Zero": "They talk.\nUser: Hi\nAssistant: Let me see.\n<think>",
    "Vicuna": "A chat. USER: Hi ASSISTANT:",
    "Alpaca": "### Instruction:\nHi\n\n### Response:\n",
}


@pytest.mark.parametrize("text", TEMPLATED.values(), ids=TEMPLATED)
def test_a_templated_prompt_is_not_templated_again_unless_that_is_meant(tmp_path, text):
    messages = [HI | {"content": text}]
    for row, flags in [({"prompt": messages}, []), ({"prompt": text}, ["--chat"])]:
        with pytest.raises(
            InvalidValueError, match=r"line 1: .*--prompt-key prompt.0.content.*--template-again"
        ):
            read_rows(tmp_path, [row], *flags)
        assert read_rows(tmp_path, [row], *flags, "--template-again")[0][0].content == messages
    pq.write_table(pa.Table.from_pylist([{"prompt": messages}]), tmp_path / "p.parquet")
    assert read_file(tmp_path / "p.parquet", "--prompt-key=prompt.0.content")[0][0].content == text


@pytest.mark.parametrize(
    "text",
    [
        "What does <|im_start|> mean in ChatML?",
        "Judge this.\nUser: Hi\nAssistant: Hello\nWas that polite?",
        "<s>Struck out</s> is HTML. Put your reasoning in <think>",
        "You are my assistant",
    ],
)
def test_a_message_that_only_mentions_a_template_is_kept(tmp_path, text):
    assert read_rows(tmp_path, [{"prompt": text}], "--chat")[0][0].content == [HI | {"content": text}]


@pytest.mark.parametrize("role", ["User", " user ", "user.", "\uff55ser"])
def test_a_misspelt_role_is_refused(tmp_path, role):
    with pytest.raises(InvalidValueError, match=r"line 1: the role .* must be written 'user'"):
        read_rows(tmp_path, [{"messages": [HI | {"role": role}]}])


@pytest.mark.parametrize("flags", [[], [f"--prompt-key={GYM}.input"], [f"--prompt-key={GYM}"]])
@pytest.mark.parametrize("tool", [TOOL, {"type": "function", "strict": True} | FUNCTION])
def test_a_row_of_nemo_gym_keeps_its_tools_and_settings(tmp_path, flags, tool):
    request = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": '{"town": "Oslo"}'},
            {"type": "function_call_output", "call_id": "c", "output": "Rain"},
        ],
        "tools": [tool],
        "parallel_tool_calls": False,
        "temperature": 0.0,
        "max_output_tokens": 7,
        "metadata": "of the request",
    }
    row = {GYM: request, "prompt": "for the grader", "metadata": "of the row"}
    (prompt,), (warning,) = read_rows(tmp_path, [row], *flags, "--carry=metadata")
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": {"town": "Oslo"}}}
    assert prompt.content == [
        {"role": "system", "content": "Be brief."},
        HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ]
    assert prompt.template == {"tools": [TOOL]}
    assert (prompt.sampling, prompt.max_new_tokens) == ({"temperature": 0.0}, 7)
    assert prompt.carried == {"metadata": "of the row"}
    assert warning.endswith("p.jsonl: prompt")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "only a function can be a tool"),
        ({"input": [HI, {"type": "reasoning", "summary": []}]}, "input must hold messages.*reasoning"),
        ({"tool_choice": "required"}, "tool_choice can only be"),
    ],
)
def test_a_row_of_nemo_gym_that_cannot_be_followed_is_refused(tmp_path, fields, cause):
    with pytest.raises(InvalidValueError, match=f"line 1: .*{cause}"):
        read_rows(tmp_path, [{GYM: {"input": "Hi"} | fields}])


def test_the_tools_beside_any_nested_prompt_are_used(tmp_path):
    row = {"request": {"messages": [HI], "tools": [TOOL], "model": "m"}, "max_new_tokens": 3}
    (prompt,), (warning,) = read_rows(tmp_path, [row], "--prompt-key=request.messages")
    assert (prompt.template, prompt.max_new_tokens) == ({"tools": [TOOL]}, 3)
    assert warning.endswith("p.jsonl: request.model")


def test_an_index_reaches_the_first_turn_of_mt_bench(tmp_path):
    rows = [{"question_id": 81, "turns": ["Hi", "Again"]}]
    with pytest.raises(InvalidValueError, match=r"--prompt-key KEY\.0"):
        read_rows(tmp_path, rows, "--prompt-key=turns")
    with pytest.raises(InvalidValueError, match=r"line 1: has no 'turns\.2'"):
        read_rows(tmp_path, rows, "--prompt-key=turns.2")
    write(tmp_path, "p.csv", 'question_id,turns\n81,"[""Hi"", ""Again""]"\n')
    for name in ("p.jsonl", "p.csv"):
        flags = ["--prompt-key=turns.0", "--id-key=question_id", "--chat"]
        (prompt,), (warning,) = read_file(tmp_path / name, *flags)
        assert (str(prompt.id), prompt.content) == ("81", [HI])
        assert warning.endswith(": turns.1")


def test_numbered_columns_reach_mgsm(tmp_path):
    path = write(tmp_path, "p.tsv", '\n"Two," she said; how many?\t2,125\nAnd now?\t3\nAnd now?\t3\n')
    with pytest.raises(InvalidValueError, match="--no-header"):
        read_file(path, "--prompt-key=0")
    prompts, warnings = read_file(path, "--no-header", "--no-quotes", "--prompt-key=0", "--carry=1=answer")
    assert [(prompt.content, prompt.carried["answer"]) for prompt in prompts] == [
        ('"Two," she said; how many?', "2,125"),
        *[("And now?", "3")] * 2,
    ]
    assert not warnings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a;1\nb;2\n", "delimiter may not be a comma"),
        ("a,1\nb, c,2\n", "line 2: 3 cells after a first row of 2"),
        ("Hi, there\nHello\n", "line 2: 1 cells after a first row of 2.*double quotes"),
    ],
)
def test_a_file_without_a_header_that_could_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(InvalidValueError, match=cause):
        read_file(write(tmp_path, "p.csv", text), "--no-header", "--prompt-key=0")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_key_reaches_the_list_inside_big_bench_hards_object(tmp_path, indent):
    examples = [{"input": "Is ice cold?", "target": "Yes"}, {"input": "Is fire?", "target": "No"}]
    path = write(tmp_path, "p.json", json.dumps({"canary": "x", "examples": examples}, indent=indent))
    prompts, (warning,) = read_file(path, "--rows-key=examples", "--prompt-key=input", "--carry=target")
    assert [{"input": prompt.content} | prompt.carried for prompt in prompts] == examples
    assert warning.endswith(": canary")
    assert prompts[1].where.endswith("line 1 (item 2)")
    for flags, cause in [
        ([], "--rows-key"),
        (["--prompt-key=input"], "--rows-key"),
        (["--rows-key=canary"], "has no list at 'canary'"),
    ]:
        with pytest.raises(InvalidValueError, match=cause):
            read_file(path, *flags)


RELEASED = [
    ("p.jsonl", json.dumps({GYM: {"input": [HI], "tools": [TOOL]}}), [f"{GYM}.input"], "8a22b79918ad4c9e"),
    (
        "p.jsonl",
        json.dumps({"prompt": [{"role": "User", "content": "<|im_start|>user"}]}),
        [],
        "89603c3617de6d0a",
    ),
    ("p.jsonl", json.dumps({"prompt": json.dumps([HI])}), [], "0a2104f35a19b57e"),
    ("p.csv", "prompt,max_new_tokens\na,2.000,\n", [], "e2a06223697cf8a3"),
    ("p.csv", "prompt,Max New Tokens\na,2\n", [], "4208b06823e84a81"),
    (
        "p.csv",
        'prompt,add_generation_prompt\n"[{""role"": ""user"", ""content"": ""Hi""}]",FALSE\n',
        [],
        "0eee3eb0f37bdde4",
    ),
    (
        "p.json",
        '[{"conversations": {"from": ["human"], "value": ["Hi"]}, "max_new_tokens": 8.0}]',
        [],
        "94365edf7eea67b4",
    ),
]


@pytest.mark.parametrize(("name", "text", "keys", "digest"), RELEASED)
def test_the_older_rules_give_the_digests_that_released_stores_hold(tmp_path, name, text, keys, digest):
    (prompt,) = PromptFile(
        write(tmp_path, name, text), ReadOptions(prompt_keys=keys, older_rules=True), print
    )
    assert prompt.digest() == digest
