import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xxhash
from stores import HOSTILE, SAMPLE, Commands, files, nth, opened, sample, saved, spoil

from rl_checkpoint import Checkpointer, SaveConfig, config, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.cli.inspect import command as inspect_command
from rl_checkpoint.errors import StorageError
from rl_checkpoint.read import fetch, prefixes
from rl_checkpoint.store.reader import StoreReader


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(config, "HIDDEN_FILE_BACKOFF", config.HIDDEN_FILE_BACKOFF._replace(first=0))
    monkeypatch.chdir(tmp_path)
    return Commands(capsys)


EACH = [["ls"], ["show"], ["verify"], ["gc"], ["export", "--out", "out.jsonl"]]


def test_ls_reads_no_tokens(cli, tmp_path):
    store = sample(tmp_path)
    shutil.rmtree(store / "batches")
    steps = cli.json("ls", store)["steps"]
    assert [(row["step"], row["calls"], row["tokens"]) for row in steps] == [(1, 3, 5), (2, 3, 9)]
    assert "model, cursor" in cli("ls", store, "--step", 2).out
    assert "with --step: 1, 2" in cli("ls", store, "--step", 7, status=1).err


def test_show_gives_lengths_versions_and_staleness(cli):
    shown = cli.json("show", SAMPLE)
    assert (shown["step"], shown["policy_version"], shown["statuses"]) == (2, 4, {"saved": 3})
    rows = {row["call_id"]: (row["tokens"], row["generated"], row["staleness"]) for row in shown["calls"]}
    assert rows == {"g/0": (7, 5, 1), "g/1": (2, 2, 1), "unstarted \N{SNOWMAN}": (0, 0, None)}
    (call,) = cli.json("show", SAMPLE, "--step", 1, "g/0", "--policy-version", 10)["calls"]
    assert (call["token_ids"], call["staleness"]) == ([10, 11, 12, 13], 7)
    assert re.search(r"saved +4 +2 +2 +3-4 +1 +stop +g/1", cli("show", SAMPLE, "g/1").out)
    assert "no call 'nobody'" in cli("show", SAMPLE, "nobody", status=1).err


def test_stored_text_is_inert(cli, tmp_path):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({"hello": 1, HOSTILE: 2}, "hello")).save("tokenizer.json")
    store = saved(tmp_path / HOSTILE, steps=3, calls=[HOSTILE, "\ud800"])
    row = cli.json("show", store, "--tokenizer", tmp_path)["calls"][0]
    assert (row["call_id"], row["text"]) == (HOSTILE, f" hello {HOSTILE}<id 3>")
    assert r"text:  hello a\x1b[2J\x9b\u202e\r\n\x7f" in cli("show", store, HOSTILE, "--tokenizer", ".").out
    assert "cannot load" in cli("show", store, "--tokenizer", "./absent", status=1).err
    spoil(nth(store / "batches", 0))
    for command in EACH[1:3] + EACH[4:]:
        assert r"\x1b" in "".join(cli(*command, store, status=1))


@pytest.mark.parametrize("command", EACH, ids=lambda command: command[0])
def test_what_is_no_store_gives_2_and_nothing_is_created(cli, tmp_path, command):
    for folder in ("empty", "other/state", "other/batches"):
        Path(folder).mkdir(parents=True)
    for name in ("file", "other/manifests", "other/id", "other/state/2026-01"):
        Path(name).touch()
    before = files(tmp_path)
    for location in ("typo/deep", "empty", "other", "file", "file/below", "", "memory://"):
        assert cli(*command, location, status=2).err
    assert files(tmp_path) == before


@pytest.mark.parametrize("place", ["trl", "trl/rollouts"])
def test_a_folder_of_stores_names_them(cli, tmp_path, place):
    ranks = [saved(tmp_path / f"trl/rollouts/rank-{rank}", steps=1) for rank in range(2)]
    (tmp_path / "trl/checkpoint-1").mkdir()
    assert cli("ls", place, status=2).err.endswith(f"name one of those in it: {ranks[0]}, {ranks[1]}\n")


def test_looking_changes_nothing_and_fences_nobody(cli, tmp_path):
    run, capture = opened(saved(tmp_path / "store"))
    with run:
        run.restore([capture])
        before = files("store")
        for command in EACH:
            cli(*command, "store")
        assert files("store") == before
        assert run.save(3, [capture]).tokens == 4


def test_a_store_without_a_checkpoint_is_whole(cli):
    Checkpointer("store").close()
    assert cli.json("ls", "store")["steps"] == cli.json("verify", "store")["steps"] == []
    assert "no checkpoint yet" in cli("show", "store", status=1).err


def test_a_failed_call_is_no_damage(cli):
    run, capture = opened("store")
    with run:
        run.save(1, [capture], calls=["ghost"])
    assert cli.json("verify", "store")["whole"]
    assert cli.json("show", "store")["statuses"] == {"failed": 1}
    assert "unknown_call" in cli("show", "store", "ghost").out


def test_verify_names_each_damaged_file_of_the_sample(cli, tmp_path):
    store = sample(tmp_path)
    assert cli.json("verify", store)["whole"]
    for path in [path for path, data in files(store).items() if data and not data.startswith(b"OPEN")]:
        data = path.read_bytes()
        for harm in (spoil, lambda path: path.write_bytes(b""), Path.unlink):
            if harm is Path.unlink and path.name == "000000000004":
                continue  # The release that wrote the sample left no witness of its commits.
            harm(path)
            assert [file["path"] for file in cli.json("verify", store, status=1)["files"]] == [str(path)]
            path.write_bytes(data)


def test_verify_names_calls_and_the_steps_that_restore(cli, tmp_path):
    store = saved(tmp_path / "store", steps=3)
    bad = [str(spoil(nth(store / "batches", at))) for at in (2, 4)]
    steps = cli.json("verify", store, status=1)["steps"]
    assert [(step["whole"], step["files"]) for step in steps] == [(True, []), (False, bad[:1]), (False, bad)]
    assert [call["call_id"] for call in steps[2]["calls"]] == ["a"]
    assert cli("verify", store, status=1).out.endswith("still restore whole: 1\n")
    cli("verify", store, "--step", 1)
    assert cli.json("show", store, status=1)["statuses"] == {"damaged": 1, "saved": 1}


def test_a_damaged_newest_manifest_leaves_the_older_steps(cli, tmp_path):
    store = sample(tmp_path)
    spoil(nth(store / "manifests", -1))
    assert [(step["step"], step["whole"]) for step in cli.json("verify", store, status=1)["steps"]] == [
        (1, True)
    ]
    assert [row["step"] for row in cli.json("ls", store, status=1)["steps"]] == [1]
    assert "with --step: 1" in cli("show", store, status=1).err
    assert cli.json("show", store, "--step", 1)["step"] == 1


@pytest.mark.parametrize("folder", ["manifests", "batches", "state"])
def test_a_removed_folder_is_damage(cli, tmp_path, folder):
    shutil.rmtree(sample(tmp_path) / folder)
    assert cli.json("verify", "sample", status=1)["files"]


@pytest.mark.parametrize("folder", ["manifests", "batches", "state"])
def test_a_newer_format_is_neither_whole_nor_damaged(cli, tmp_path, folder):
    path = nth(sample(tmp_path) / folder, -1)
    data = path.read_bytes()
    data = data[:4] + b"\3" + data[5:-8]
    path.write_bytes(data + xxhash.xxh3_64_intdigest(data).to_bytes(8, "little"))
    assert "format version 3" in cli("verify", "sample", status=3).err


def test_storage_that_is_down_is_neither_whole_nor_damaged(cli, tmp_path):
    shutil.rmtree(sample(tmp_path) / "batches")
    Path("sample/batches").symlink_to(tmp_path / "not mounted")
    assert "could not read" in cli("verify", "sample", status=3).err


def test_tokens_outside_the_store(cli, tmp_path):
    saved("store", sink=open_sink("sink"))
    Path("unmounted").mkdir()
    assert cli.json("ls", "store")["steps"][0]["external"]
    assert "--sink" in cli("verify", "store", status=3).err
    for wrong in ("typo", "unmounted"):
        assert wrong in cli("verify", "store", "--sink", wrong, status=3).err
    assert not Path("typo").exists()
    cli("verify", "store", "--sink", "sink")
    bad = spoil(nth(tmp_path / "sink", 0))
    assert str(bad) in cli("verify", "store", "--sink", "sink", status=1).out


@pytest.mark.parametrize("command", [*EACH[1:3], EACH[4], [*EACH[4], "--salvage"]], ids=" ".join)
def test_a_checkpoint_that_is_swept_while_it_is_read_is_no_damage(cli, monkeypatch, command):
    run, capture = opened("store", keep=1)
    capture.begin("old", [1])
    run.save(1, [capture])
    tokens_of = StoreReader.tokens_of

    def overtake(reader, manifest):
        if manifest.step == 1:
            capture.release("old")
            capture.begin("new", [2])
            run.save(2, [capture])
            wait_for_sweep(run)
            assert manifest.table.keys[0] not in os.listdir("store/batches")
        return tokens_of(reader, manifest)

    monkeypatch.setattr(StoreReader, "tokens_of", overtake)
    with run:
        output = cli(*command, "store")
    assert "step 2" in output.out and "old" not in output.out and not output.err


def test_memory_does_not_follow_the_checkpoint(cli, monkeypatch):
    """Every batch holds a piece of every call, as after streaming."""
    with Checkpointer("store", keep=1, config=SaveConfig(stream_every=None)) as run:
        capture, calls = run.capture("worker"), list(map(str, range(8)))
        for call_id in calls:
            capture.begin(call_id, [1])
        for turn in range(32):
            for call_id in calls:
                capture.update(call_id, columns={"routes": np.full((1, 2**15), turn, np.uint8)})
            capture.cut()
        run.save(1, [capture])
    monkeypatch.setattr(prefixes, "_WINDOW_BYTES", 2**20)
    monkeypatch.setattr(fetch, "_AT_ONCE", 2)
    tracemalloc.start()
    try:
        cli("verify", "store")
        assert tracemalloc.get_traced_memory()[1] < 8 * 32 * 2**15 * 0.75
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", ["verify", "show"])
def test_metadata_that_calls_share_is_not_copied_for_all_of_them_at_once(cli, command):
    calls, size = 1_000, 100_000
    with Checkpointer("store") as run:
        capture = run.capture("worker")
        for call_id in map(str, range(calls)):
            capture.begin(call_id, [1], metadata={"notes": "x" * size})
        run.save(1, [capture])
    tracemalloc.start()
    try:
        cli(command, "store")
        assert tracemalloc.get_traced_memory()[1] < calls * size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (MemoryError(), "error: out of memory\n"),
        (ModuleNotFoundError("No module named 'ray'"), "with the extra"),
        (StorageError(HOSTILE), r"a\x1b"),
        (KeyError("odd"), "KeyError: 'odd'"),
    ],
)
def test_any_error_is_one_line(cli, monkeypatch, error, line):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(inspect_command, "verify_store", fail)
    assert line in cli("verify", SAMPLE, status=3).err


def test_a_closed_pipe_is_silent_and_torch_stays_unloaded():
    script = (
        "import sys; from rl_checkpoint.cli.main import main\n"
        "assert main(['verify', sys.argv[1]]) == 141\n"
        "assert not {'torch', 'pyarrow', 'tokenizers'} & set(sys.modules)"
    )
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-E", "-c", script, SAMPLE], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
