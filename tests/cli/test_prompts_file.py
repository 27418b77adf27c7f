import bz2
import gzip
import json
import lzma

import pytest
from prompt_files import read_file

from rl_checkpoint.errors import CheckpointError
from rl_checkpoint.generate.prompts.json_rows import json_rows
from rl_checkpoint.generate.prompts.values import MAX_ROW_CHARACTERS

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
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(json.dumps(RECORDS).encode()),
    "a line, and then indented objects": f"{LINES[0]}\n{json.dumps(RECORDS[1], indent=1)}{LINES[2]}".encode(),
    "NaN": TEXT.replace('{"prompt_ids"', '{"id": NaN, "prompt_ids"').encode(),
    "NaN in an array": json.dumps([{"id": float("nan")} | record for record in RECORDS]).encode(),
    "ctrl-z": f"{TEXT}\x1a".encode(),
    "a chat under prompt": TEXT.replace("messages", "prompt").encode(),
}


ENCODINGS = {"utf-16 without a bom": "utf-16-be", "utf-32": "utf-32"}
ENCODINGS |= dict.fromkeys(["utf-16", "indented array", "gzip"], "utf-16")


def read(tmp_path, data, *flags):
    path = tmp_path / "p.jsonl"
    path.write_bytes(data)
    return read_file(path, *flags)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_prompts(tmp_path, form):
    flags = ["--encoding", ENCODINGS[form]] if form in ENCODINGS else []
    prompts, ignored = read(tmp_path, FORMS[form], *flags)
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
        (b"just text", "not valid JSON: Expecting value at 'just text"),
        (b'"a"', "expected an object"),
        (b'{"text": "a"}', r'exactly one of .* it has \["text"\]'),
        (b'{"prompt": "a", "prompt_ids": [1]}', "exactly one of"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b'{"prompt": ""}', "prompt is empty"),
        (b'{"prompt": 3}', "must be a string or a list"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt_ids": [1, -1]}', "not -1"),
        (b'{"prompt_ids": [1.5]}', "not 1.5"),
        (b'{"prompt_ids": [true]}', "not true"),
        (b'{"messages": ["hi"]}', "with a role"),
        (b'{"messages": [{"content": "hi"}]}', "with a role"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        (b'{"prompt": "a", "max_new_tokens": 0}', "max_new_tokens"),
        (b'{"prompt": "a", "id": [1]}', "id must be"),
        (b'{"prompt": "a", "id": "0"}', "already used at .*line 1"),
        pytest.param(b'{"a":' * 100_000, "nested too deeply", id="deep"),
        pytest.param(b'{"prompt": "%s"}' % (b"a" * MAX_ROW_CHARACTERS), "the limit is", id="long"),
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
        (b'[{"prompt": "a"}', "not valid JSON: cut short"),
        (b'[\n{"prompt": "a"},\n{"prompt": "\\ud83d"}]', r"line 3 \(item 2\): .*half of a character"),
        (b'[{"prompt": "a", "prompt": "b"}]', "appears twice"),
        (b'[{"prompt": "a"},\n{"prompt" "b"}]', r"line 2 \(item 2\): not valid JSON"),
        pytest.param(b'[{"prompt": "%s"}]' % (b"a" * 9_000_000), "the limit is", id="long"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "cannot read .*ended before"),
        (b"PK\x03\x04\xff", "a workbook or a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PAR1\xff\x00", "damaged or cut short"),
        (b"prompt,id\na,b\n", "must end in .csv"),
        (b'[{"prompt": "a"}]\n{"prompt": "b"}', "line 2: not valid JSON: more follows"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, data, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(tmp_path, data)


@pytest.mark.parametrize("form", ENCODINGS)
def test_a_wide_encoding_is_named_and_never_guessed(tmp_path, form):
    with pytest.raises(CheckpointError, match=r"line 1: .*UTF-16.*Save it as UTF-8, or pass --encoding"):
        read(tmp_path, FORMS[form])


def test_other_keys_are_reported(tmp_path):
    (warning,) = read(tmp_path, b'{"prompt": "a", "max_tokens": 3, "answer": 1, "tools": []}')[1]
    assert warning.endswith("p.jsonl: answer, max_tokens, tools")


def test_an_array_keeps_large_integers_and_text_that_says_nan(tmp_path):
    (prompt,), _ = read(
        tmp_path, json.dumps([{"id": 2**64 - 1, "prompt": 'a " NaN \\', "x": 10**30}]).encode()
    )
    assert (prompt.id, prompt.content) == (2**64 - 1, 'a " NaN \\')


@pytest.mark.parametrize("indent", [None, 1])
def test_a_row_is_read_wherever_the_text_is_cut(indent):
    rows = [{"prompt": 'é😀 " ]', "x": [-float("inf"), 1.5e-7, True, None]}] * 3
    text = json.dumps(rows, indent=indent)
    whole = list(json_rows(iter([text])))
    assert [row for _, row in whole] == rows
    for cut in range(1, len(text)):
        assert list(json_rows(iter([text[:cut], text[cut:]]))) == whole
        with pytest.raises(CheckpointError, match="not valid JSON"):
            list(json_rows(iter([text[:cut]])))


def test_an_array_is_read_as_its_rows_are_needed():
    lines = iter(json.dumps([{"prompt": "a"}] * 1_000, indent=1).splitlines(keepends=True))
    assert next(json_rows(lines)) == ("line 2 (item 1)", {"prompt": "a"})
    assert len(list(lines)) > 2_990


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_bad_byte_far_into_the_file_is_named_by_its_line(tmp_path, end):
    with pytest.raises(CheckpointError, match="line 3001: not UTF-8"):
        read(tmp_path, (b'{"prompt": "a"}' + end) * 3_000 + b'{"prompt": "\xe9"}')
