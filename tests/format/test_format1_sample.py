"""Every release must read the committed samples of each version of a batch. What they hold is spelled out."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from frames import digest, opened, sealed, version_of
from make_format1 import make

from rl_checkpoint import UNCHANGED, Checkpointer, FormatVersionError, Receipt, open_sink, restore
from rl_checkpoint.testing import ManualClock

SAMPLE = Path(__file__).parent / "format1"
UNSTARTED = "unstarted \N{SNOWMAN}"

BLANK = {
    "prompt": [101, 0, 4294967295, 7],
    "ids": [],
    "logprob_bits": [],
    "mask": [],
    "versions": [],
    "columns": {},
    "finish_reason": None,
    "remaining": None,
    "sampling": {},
    "metadata": {},
}
STEP_1 = {
    "g/0": BLANK
    | {
        "ids": [10, 11, 12, 13],
        "logprob_bits": [0xFF800000, 0x7FC00123, 0x80000000, 0x00000001],
        "mask": [1, 1, 1, 1],
        "versions": [3, 3, 3, 3],
        "columns": {"routes": ("int16", [[1, 2], [3, 4]])},
        "remaining": 12,
        "sampling": {"seed": 18446744073709551615, "temperature": 0.7, "stop": ["</a>"]},
        "metadata": {"group": "g", "turn": 1},
    },
    "g/1": BLANK | {"ids": [20], "logprob_bits": [0xBF000000], "mask": [1], "versions": [3], "remaining": 7},
    UNSTARTED: BLANK | {"prompt": [5], "metadata": {3: b"\x00\xff", "deep": {"a": [None, True]}}},
}
STEP_2 = STEP_1 | {
    "g/0": STEP_1["g/0"]
    | {
        "ids": [10, 11, 12, 13, 90, 91, 14],
        "logprob_bits": [0xFF800000, 0x7FC00123, 0x80000000, 0x00000001, 0, 0, 0xBFA00000],
        "mask": [1, 1, 1, 1, 0, 0, 1],
        "versions": [3, 3, 3, 3, 3, 3, 4],
        "columns": {"routes": ("int16", [[1, 2], [3, 4], [5, 6]])},
        "remaining": 11,
        "metadata": {"group": "g", "turn": 2},
    },
    "g/1": BLANK
    | {
        "ids": [20, 21],
        "logprob_bits": [0xBF000000, 0xC0000000],
        "mask": [1, 1],
        "versions": [3, 4],
        "columns": {"teacher": ("float16", [-0.25, float("-inf")]), "kept": ("bool", [True, False])},
        "finish_reason": "stop",
        "remaining": 6,
        "metadata": {"reward": 1.0},
    },
}


def plain(prefixes):
    return {
        call_id: {
            "prompt": prefix.prompt_ids.tolist(),
            "ids": prefix.token_ids.tolist(),
            "logprob_bits": prefix.logprobs.view(np.uint32).tolist(),
            "mask": prefix.loss_mask.tolist(),
            "versions": prefix.policy_versions.tolist(),
            "columns": {name: (rows.dtype.name, rows.tolist()) for name, rows in prefix.columns.items()},
            "finish_reason": prefix.finish_reason,
            "remaining": prefix.remaining,
            "sampling": prefix.sampling,
            "metadata": prefix.metadata,
        }
        for call_id, prefix in prefixes.items()
    }


def assert_holds(checkpoint, step, calls):
    assert (checkpoint.step, checkpoint.problems, plain(checkpoint.prefixes)) == (step, {}, calls)
    assert (checkpoint.state["model"]["w"].tolist(), checkpoint.state["cursor"]) == ([1.5, -2.0], 10 * step)


def files(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@pytest.fixture(params=["format1", "batch2"])
def copy(tmp_path, request):
    return shutil.copytree(SAMPLE.with_name(request.param), tmp_path / "copy")


def test_the_sample_opens_read_only_and_stays_as_it_is(copy):
    before = files(copy)
    run = Checkpointer(copy / "store", read_only=True)
    assert run.steps() == [1, 2]
    assert_holds(run.restore(), 2, STEP_2)
    assert_holds(run.restore(step=1), 1, STEP_1)
    assert files(copy) == before


@pytest.mark.parametrize(("step", "calls"), [(None, STEP_2), (1, STEP_1)])
def test_the_sample_takes_a_further_save(copy, step, calls):
    with Checkpointer(copy / "store", keep=1) as run:
        capture = run.capture("new")
        assert_holds(run.restore([capture], step), step or 2, calls)
        capture.append(UNSTARTED, [1], [-2.0], policy_version=5)
        run.save(3, [capture], state={"model": UNCHANGED, "cursor": 30})
    grown = calls[UNSTARTED] | {"ids": [1], "logprob_bits": [0xC0000000], "mask": [1], "versions": [5]}
    assert_holds(Checkpointer(copy / "store", read_only=True).restore(), 3, calls | {UNSTARTED: grown})


def test_the_bare_receipt_restores_from_its_sink(copy):
    receipt = Receipt.from_bytes((copy / "receipt").read_bytes())
    assert {call_id: (ack.status, ack.tokens, ack.reason) for call_id, ack in receipt.acks.items()} == {
        "g/0": ("saved", 7, None),
        "g/1": ("saved", 2, None),
        UNSTARTED: ("saved", 0, None),
        "never begun": ("failed", 0, "unknown_call"),
    }
    restored = restore(open_sink(copy / "sink"), receipt)
    assert (plain(restored.prefixes), list(restored.problems)) == (STEP_2, ["never begun"])


def test_the_script_still_makes_the_same_data(tmp_path):
    make(tmp_path / "new")
    assert_holds(Checkpointer(tmp_path / "new/store", read_only=True).restore(), 2, STEP_2)


def numbers_of(data, name):
    """A batch's `start` or `count` of each record."""
    _, header, _ = opened(data)
    if version_of(data) == 1:
        return header[f"{name}s"]
    width, values = header.get(name, [1, bytes(len(header["calls"]))])
    return np.frombuffer(values, f"<i{width}").tolist()


def test_a_reader_written_from_the_docs_finds_the_tokens(copy):
    _, manifest, body = opened(max((copy / "store/manifests").iterdir()).read_bytes())
    _, receipt, _ = opened(body)
    depths, links = (
        np.frombuffer(data, f"<i{width}").tolist() for width, data in map(receipt.get, ("depths", "links"))
    )
    found = {}
    for call_id, depth in zip(receipt["calls"], depths, strict=True):
        chain, links, found[call_id] = links[:depth], links[depth:], []
        for link in chain:
            data = (copy / "store/batches" / receipt["keys"][link]).read_bytes()
            assert digest(data) == np.frombuffer(receipt["digests"], "<u8")[link]
            _, batch, body = opened(data)
            row = batch["calls"].index(call_id)
            starts, counts = numbers_of(data, "start"), numbers_of(data, "count")
            assert starts[row] == len(found[call_id])
            ids = np.frombuffer(body, "<u4", counts[row], 4 * sum(counts[:row]))
            found[call_id] += ids.tolist()
    assert (manifest["step"], max(depths)) == (2, 2)
    assert found == {call_id: call["ids"] for call_id, call in STEP_2.items()}


def make_newer(path):
    magic, _, _ = opened(path.read_bytes())
    path.write_bytes(sealed(magic, ["a layout", "not known yet"], b"?", version=3))


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("kind", ["batch", "state file", "manifest", "epoch manifest"])
def test_a_newer_format_in_a_store_is_refused_by_name(copy, kind, read_only):
    store = copy / "store"
    if kind == "epoch manifest":
        Checkpointer(store).close()
    folder = {"batch": "batches", "state file": "state"}.get(kind)
    for path in (store / folder).iterdir() if folder else [max((store / "manifests").iterdir())]:
        make_newer(path)
    before = files(store)
    with (
        pytest.raises(FormatVersionError, match=f"this {kind} has format version 3.*upgrade"),
        Checkpointer(store, read_only=read_only, clock=ManualClock()) as run,
    ):
        run.restore([] if read_only else [run.capture("new")])
    assert before.items() <= files(store).items()


def test_a_newer_receipt_is_refused_by_name(copy):
    make_newer(copy / "receipt")
    with pytest.raises(FormatVersionError, match="this receipt has format version 3"):
        Receipt.from_bytes((copy / "receipt").read_bytes())
