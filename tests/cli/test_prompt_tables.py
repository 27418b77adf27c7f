"""Prompts in CSV, Parquet and saved datasets, under the keys that public data has."""

import csv
import datetime
import gzip
import io
import json
import sys

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from prompt_files import read_file, read_rows

from rl_checkpoint.cli.main import main
from rl_checkpoint.errors import InvalidValueError

ROWS = [
    {"task": "t1", "question": "2+2?", "answer": "4"},
    {"task": "007", "question": 'Café, "crème";\n\n 1\t2 ', "answer": "=1,50"},
]
FLAGS = ["--prompt-key", "question", "--id-key", "task", "--carry", "answer"]
EXPECTED = [(row["task"], row["question"], {"answer": row["answer"]}) for row in ROWS]
CHAT = [{"role": "user", "content": "Hi"}]


def as_csv(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def meaning(path, *flags):
    return [(one.id, one.content, one.carried) for one in read_file(path, *FLAGS, *flags)[0]]


JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS).encode()
FILES = {
    "p.jsonl": JSONL,
    "p.jsonl.gz": gzip.compress(JSONL),
    "p.jsonl.zst": pa.compress(JSONL, "zstd", asbytes=True),
    "p.csv": as_csv().encode(),
    "p.csv.gz": gzip.compress(as_csv().encode()),
    "excel.CSV": as_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": as_csv().replace("\n", "\r").encode(),
    "semicolons.csv": f"sep=;\n{as_csv(delimiter=';')};;\n;;\n".encode(),
    "unicode text.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "quoted.csv.txt": as_csv(quoting=csv.QUOTE_ALL).encode(),
    "capitals.csv": as_csv().replace("task,question,", "Task,Question ,").encode(),
    "title.csv": f"Maths,,\n\n{as_csv()}".encode(),
    "joined.csv": as_csv(ROWS[:1]).encode("utf-8-sig") + as_csv(ROWS[1:]).encode("utf-8-sig"),
    "pandas.csv": as_csv([{"": at} | row for at, row in enumerate(ROWS)]).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_file_gives_the_same_prompts(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    flags = ["--encoding=utf-16"] if name == "unicode text.tsv" else []
    assert meaning(tmp_path / name, *flags) == EXPECTED


@pytest.mark.parametrize("write", [pq.write_table, pyarrow.feather.write_feather])
def test_a_table_is_known_by_its_bytes(tmp_path, write):
    write(pa.Table.from_pylist(ROWS), tmp_path / "data")
    assert meaning(tmp_path / "data") == EXPECTED


def test_a_table_without_pyarrow_names_the_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.Table.from_pylist(ROWS), "data")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert main(["generate", "data", "--model=./absent", "--store=store", "--out=out.jsonl"]) == 1
    assert "the extra [parquet]" in capsys.readouterr().err


def test_a_saved_dataset_is_read_shard_by_shard(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "one", num_shards={"train": 2})
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "two")
    assert meaning(tmp_path / "one") == meaning(tmp_path / "two/test") == EXPECTED
    with pytest.raises(InvalidValueError, match=r"name one of its splits: .*two/train, .*two/test"):
        meaning(tmp_path / "two")
    mixed = [{"messages": [*CHAT, {"role": "user", "content": [{"type": "text", "text": "a"}]}]}]
    datasets.Dataset.from_list(mixed, on_mixed_types="use_json").save_to_disk(tmp_path / "mixed")
    assert read_file(tmp_path / "mixed")[0][0].content == [*CHAT, {"role": "user", "content": "a"}]


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv"])
def test_without_the_flag_the_error_lists_the_keys(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    with pytest.raises(InvalidValueError, match=r'--prompt-key .* \["task", "question", "answer"\]'):
        read_file(tmp_path / name)


def test_a_code_page_is_named_and_never_guessed(tmp_path):
    (tmp_path / "p.csv").write_bytes(as_csv().encode("cp1252"))
    with pytest.raises(InvalidValueError, match=r"line 3: not UTF-8 text.*--encoding cp1252"):
        meaning(tmp_path / "p.csv")
    assert meaning(tmp_path / "p.csv", "--encoding", "cp1252") == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt\nHello, world\n", "line 2: 2 cells under a header of 1"),
        ("prompt\nHello,\n", "line 2: 2 cells under a header of 1.*double quotes"),
        ("prompt,answer\nHello, world,\n", "line 2: 3 cells under a header of 2"),
        ('prompt,id\n"a,1\nb,2\n', "line 2: not valid CSV"),
        ("prompt,prompt\na,b\n", "the column 'prompt' twice"),
        ("prompt,id\n,1\n", "line 2: prompt is empty"),
        ("prompt,max_new_tokens\na,many\n", "max_new_tokens must be"),
        ("prompt\n\"[{'role': 'user', 'content': 'Hi'}]\"\n", "Python's notation"),
        ("text,type\nHello,greeting\nA poem,prompt\nBye,farewell\n", r'no header .* \["text", "type"\]'),
        ("prompt\n", "holds no prompts"),
    ],
)
def test_a_csv_file_that_could_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InvalidValueError, match=cause):
        read_file(tmp_path / "p.csv")


def test_cells_may_hold_json(tmp_path):
    rows = [{"prompt": json.dumps(CHAT), "prompt_ids": "", "max_new_tokens": "8"}, {"prompt_ids": "[1, 2]"}]
    (tmp_path / "p.csv").write_text(as_csv(rows))
    prompts, _ = read_file(tmp_path / "p.csv")
    assert [(list(one.content), one.max_new_tokens) for one in prompts] == [(CHAT, 8), ([1, 2], None)]


def test_verls_parquet_runs_as_it_is(tmp_path):
    extra = {"index": 5, "day": datetime.date(2026, 1, 2), "score": float("nan")}
    row = {"prompt": CHAT, "reward_model": {"ground_truth": "4"}, "extra_info": extra}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "p.parquet")
    assert read_file(tmp_path / "p.parquet")[0][0].content == CHAT
    flags = ["--id-key=extra_info.index", "--carry=reward_model.ground_truth=gold", "--carry=extra_info"]
    (prompt,), _ = read_file(tmp_path / "p.parquet", *flags)
    assert prompt.id == 5
    assert prompt.carried == {"gold": "4", "extra_info": {"index": 5, "day": "2026-01-02", "score": None}}


def test_a_table_does_not_lend_one_rows_arguments_to_another(tmp_path):
    calls = [[{"function": {"name": "f", "arguments": given}}] for given in ({"a": 1}, {"b": 2})]
    rows = [{"messages": [{"role": "assistant", "tool_calls": one}, *CHAT]} for one in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    prompts, warnings = read_file(tmp_path / "p.parquet")
    assert [one.content for one in prompts] == [row["messages"] for row in rows]
    assert "a null in arguments counts as absent" in warnings[0]


def test_alpacas_two_fields_are_joined(tmp_path):
    rows = [{"instruction": "Sum.", "input": "1 2"}, {"instruction": "Sing.", "input": ""}]
    prompts, warnings = read_rows(tmp_path, rows, "--prompt-key=instruction", "--prompt-key=input")
    assert ([one.content for one in prompts], warnings) == (["Sum.\n\n1 2", "Sing."], [])
    assert read_rows(tmp_path, rows, "--prompt-key=instruction")[1][0].endswith(": input")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--carry=anser", "no row .* 'anser'"),
        ("--prompt-key=anser", "'anser' of --prompt-key"),
        ("--carry=text", "text=NAME"),
        ("--id-key=n", "no 'n'.*--id-key"),
    ],
)
def test_a_wrong_key_is_refused(tmp_path, flag, cause):
    with pytest.raises(InvalidValueError, match=cause):
        read_rows(tmp_path, ROWS, "--prompt-key=question", flag)


@pytest.mark.parametrize(
    ("name", "text", "flags", "prompts", "said"),
    [
        ("p.csv", 'id,prompt,"a, b","a, b"\n1,  return x,a,b\n', [], ["  return x"], "ignoring these keys"),
        ("p.csv", 'id, prompt\n1, "a, b"\n', [], ["a, b"], ""),
        ("p.tsv", 'id\tprompt\n1\t"To be"\n', [], ["To be"], "--no-quotes"),
        ("p.tsv", 'id\tprompt\n1\t"To be\n2\t5"\n', ["--no-quotes"], ['"To be', '5"'], ""),
        ("p.jsonl", json.dumps({"prompt": json.dumps(CHAT)}), [], [CHAT], ""),
        (
            "p.jsonl",
            json.dumps({"prompt": f"{json.dumps(CHAT)} or [1]"}),
            [],
            [f"{json.dumps(CHAT)} or [1]"],
            "",
        ),
        ("p.csv.json", '[\n{"prompt": "a", "id": NaN}]', [], ["a"], ""),
        ("p.jsonl", '{"conversations": {"from": ["human"], "value": ["Hi"]}}', [], [CHAT], ""),
    ],
)
def test_text_stays_as_it_is_or_the_doubt_is_named(tmp_path, name, text, flags, prompts, said):
    (tmp_path / name).write_text(text)
    found, warnings = read_file(tmp_path / name, *flags)
    assert [one.content for one in found] == prompts
    assert said in "".join(warnings) if said else not warnings


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_an_infinity_is_a_value_and_not_a_gap(tmp_path, form):
    path, bounds = tmp_path / "p.json", {"minimum": -float("inf"), "maximum": float("inf"), "step": 0.1}
    row = {"messages": CHAT, "tools": [bounds], "best": -float("inf"), "note": "Infinity"}
    path.write_text(form.format(json.dumps(row)))
    (prompt,), _ = read_file(path, "--carry=best", "--carry=note")
    assert prompt.template == {"tools": [bounds]}
    assert prompt.carried == {"best": "-Infinity", "note": "Infinity"}
    for key in ("id", "max_new_tokens"):
        path.write_text(form.format(json.dumps(row | {key: float("inf")})))
        with pytest.raises(InvalidValueError, match=f"{key} must be .*, not Infinity"):
            read_file(path)
