import base64
import sys
from pathlib import Path

import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
from stores import SAMPLE, Commands, files, nth, opened, sample, saved, spoil, strict

from rl_checkpoint import Checkpointer
from rl_checkpoint.cli.inspect import parquet
from rl_checkpoint.store import state

ODD = {
    "floats": [float("-inf"), float("nan"), -0.0, 2**64 - 1],
    b"\xff": {1: "\ud800", None: True, 1.5: b""},
    "lookalikes": [{"$bytes": "AA=="}, "$text:AA==", {"\udc80": 1}],
    "extensions": [msgpack.ExtType(5, b"x"), msgpack.Timestamp(1, 2)],
}


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Commands(capsys)


def original(value):
    """The manual's rule, backwards."""
    match value:
        case str() if value.startswith("$text:"):
            return base64.b64decode(value[6:]).decode("utf-8", "surrogatepass")
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$ext": [-1, text]}:
            return msgpack.Timestamp.from_bytes(base64.b64decode(text))
        case {"$ext": [code, text]}:
            return msgpack.ExtType(code, base64.b64decode(text))
        case {"$map": pairs}:
            return {original(key): original(item) for key, item in pairs}
        case dict():
            return {original(key): original(item) for key, item in value.items()}
        case list():
            return list(map(original, value))
    return value


def lines(name):
    return [strict(line) for line in Path(name).read_text("ascii").splitlines()]


def test_the_sample_as_jsonl(cli):
    assert cli.json("export", SAMPLE, "--out", "out.jsonl")["calls"] == 3
    first, second, third = lines("out.jsonl")
    assert first["token_ids"] == [10, 11, 12, 13, 90, 91, 14]
    assert repr(first["logprobs"]) == repr(["-Infinity", "NaN", -0.0, 2.0**-149, 0.0, 0.0, -1.25])
    assert first["loss_mask"] == [True] * 4 + [False] * 2 + [True]
    assert first["columns"]["routes"] == {
        "dtype": "int16",
        "shape": [3, 2],
        "values": [[1, 2], [3, 4], [5, 6]],
    }
    assert second["columns"]["teacher"]["values"] == [-0.25, "-Infinity"]
    assert original(third["metadata"]) == {3: b"\x00\xff", "deep": {"a": [None, True]}}


def test_the_sample_as_parquet_is_bit_for_bit(cli, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 4_000)
    monkeypatch.setattr(state, "load", lambda *arguments: {})  # It would load torch.
    cli("export", SAMPLE, "--out", "out", "--format", "parquet")
    table, prefixes = pq.read_table("out"), Checkpointer(SAMPLE, read_only=True).restore().prefixes
    assert pq.ParquetFile("out").num_row_groups == 2
    assert table["call_id"].to_pylist() == list(prefixes)
    for at, prefix in enumerate(prefixes.values()):
        for name in ("prompt_ids", "token_ids", "logprobs", "loss_mask", "policy_versions"):
            array = table[name][at].values.to_numpy(zero_copy_only=False)
            assert array.tobytes() == getattr(prefix, name).tobytes()
        assert original(strict(table["sampling"][at].as_py())) == prefix.sampling
        assert [tuple(column.values()) for column in table["columns"][at].as_py()] == [
            (name, rows.dtype.name, list(rows.shape), rows.tobytes()) for name, rows in prefix.columns.items()
        ]


def test_odd_values_come_back_from_both_formats(cli):
    run, capture = opened("store")
    with run:
        capture.begin("\ud800", [1], metadata=ODD, columns={"\udfff": np.array([complex(1, np.inf)])})
        capture.finish("\ud800", "\udc00")
        run.save(1, [capture], calls=["\ud800", "ghost"])
    for name in ("out.jsonl", "out.parquet"):
        assert cli.json("export", "store", "--out", name)["statuses"] == {"saved": 1, "failed": 1}
    table = pq.read_table("out.parquet").to_pylist()
    table[0]["metadata"] = strict(table[0]["metadata"])
    for row, ghost in (lines("out.jsonl"), table):
        assert original([row["call_id"], row["finish_reason"]]) == ["\ud800", "\udc00"]
        assert repr(original(row["metadata"])) == repr(ODD)
        assert (ghost["status"], ghost["reason"], ghost["token_ids"]) == ("failed", "unknown_call", None)
    assert original(lines("out.jsonl")[0]["columns"])["\udfff"]["values"] == [[1.0, "Infinity"]]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_damage_leaves_the_old_file(cli, tmp_path, name):
    spoil(nth(saved(tmp_path / "store") / "batches", -1))
    Path(name).write_text("old")
    before = files(tmp_path)
    assert "call 'b' of step 2 is damaged" in cli("export", "store", "--out", name, status=1).err
    assert files(tmp_path) == before


def test_salvage_marks_the_damage(cli, tmp_path):
    spoil(nth(saved(tmp_path / "store") / "batches", -1))
    assert "damaged: 1" in cli("export", "store", "--out", "out.jsonl", "--salvage").err
    assert [(row["status"], row["token_ids"]) for row in lines("out.jsonl")] == [
        ("saved", [1, 2]),
        ("damaged", [1]),
    ]


def test_bad_targets_are_refused(cli, tmp_path):
    manifest = nth(sample(tmp_path) / "manifests", -1)
    Path("link").symlink_to(manifest)
    Path("sample/state").rename("moved")
    Path("sample/state").symlink_to(tmp_path / "moved")
    before = files(tmp_path)
    for out in (manifest, "link", "sample/new", nth(tmp_path / "moved", 0), "typo/out", "moved", "."):
        assert "cannot write" in cli("export", "sample", "--out", out, "--format", "jsonl", status=1).err
    assert "--format" in cli("export", "sample", "--out", "out.csv", status=1).err
    assert files(tmp_path) == before


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "[parquet]" in cli("export", SAMPLE, "--out", "out.parquet", status=1).err
