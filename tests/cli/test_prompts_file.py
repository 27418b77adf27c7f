import json

import pytest

from rl_checkpoint.cli.generate.prompts import MAX_RECORD_CHARACTERS, read_prompts
from rl_checkpoint.errors import CheckpointError

CHAT = [{"role": "user", "content": "Hi"}]
RECORDS = [
    {"prompt": " é😀\u2028one\r\ntwo "},
    {"id": "chat", "messages": CHAT, "max_new_tokens": 8},
    {"prompt_ids": [1, 2]},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
TEXT = "\n".join(LINES) + "\n"
FORMS = {
    "plain": TEXT.encode(),
    "no last newline": TEXT.strip().encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n \t\n" + TEXT.replace("\n", " \n\n")).encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "array": json.dumps(RECORDS).encode(),
    "indented array": json.dumps(RECORDS, indent=2, sort_keys=True).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "nulls and floats": TEXT.replace('{"prompt_ids"', '{"prompt": null, "prompt_ids"')
    .replace("8", "8.0")
    .encode(),
    "a chat under prompt": TEXT.replace("messages", "prompt").encode(),
}


def read(tmp_path, data):
    path = tmp_path / "p.jsonl"
    path.write_bytes(data)
    return read_prompts(path)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_prompts(tmp_path, form):
    prompts, ignored = read(tmp_path, FORMS[form])
    assert [(p.id, list(p.content), p.max_new_tokens) for p in prompts] == [
        (0, list(RECORDS[0]["prompt"]), None),
        ("chat", CHAT, 8),
        (2, [1, 2], None),
    ]
    assert [p.digest() for p in prompts] == [p.digest() for p in read(tmp_path, FORMS["plain"])[0]]
    assert not ignored


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"just text", "not valid JSON"),
        (b'"a"', "expected an object"),
        (b'{"text": "a"}', r'exactly one of .* it has \["text"\]'),
        (b'{"prompt": "a", "prompt_ids": [1]}', "exactly one of"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b'{"prompt": ""}', "prompt is empty"),
        (b'{"prompt": 3}', "must be a string"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt_ids": [1, -1]}', "not -1"),
        (b'{"prompt_ids": [1.5]}', "not 1.5"),
        (b'{"prompt_ids": [true]}', "not true"),
        (b'{"messages": ["hi"]}', "with a role"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        (b'{"prompt": "a", "max_new_tokens": 0}', "max_new_tokens"),
        (b'{"prompt": "a", "id": [1]}', "id must be"),
        (b'{"prompt": "a", "id": "0"}', "already used at .*line 1"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b'{"prompt": "%s"}' % (b"a" * MAX_RECORD_CHARACTERS), "the limit is", id="long"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(CheckpointError, match=f"p.jsonl, line 3: .*{cause}"):
        read(tmp_path, b'\xef\xbb\xbf{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "z"}')


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no prompts"),
        (b" [ ]\n", "holds no prompts"),
        (b'[{"prompt": "a"}, {}]', r"line 1 \(item 2\)"),
        (b'[{"prompt": "a"}', "expected ',' or ']'"),
        (b'[{"prompt": "a"}]\n{"prompt": "b"}', "line 2: there is more"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, data, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(tmp_path, data)


def test_other_keys_are_reported(tmp_path):
    assert read(tmp_path, b'{"prompt": "a", "max_tokens": 3, "answer": 1}')[1] == ["answer", "max_tokens"]
