import gc
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import weakref
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from waiting import until

from rl_checkpoint import Checkpointer, DamagedError, FormatVersionError
from rl_checkpoint.errors import InvalidTypeError
from rl_checkpoint.format import codec
from rl_checkpoint.store import state, state_file


def restored(store):
    with Checkpointer(store) as run:
        return run.restore().state


def round_trip(store, value):
    with Checkpointer(store) as run:
        run.save(1, state={"entry": value})
    return restored(store)["entry"]


def test_plain_values_keep_their_types_and_what_they_share(tmp_path):
    shared = [1]
    value = [None, True, 2**200, -0.0, 1j, "\ud800", b"b", bytearray(b"a"), (1,), {2}, frozenset({3})]
    value += [OrderedDict(a=1), {(1, 2): {3: float("inf")}}, bytes(3 << 20), shared, shared]
    back = round_trip(tmp_path, value)
    assert repr(back) == repr(value) and back[-1] is back[-2]


ARRAYS = [
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(9)[::-2],
    np.zeros((0, 3), np.float16),
    np.array(5),
    np.array(["é", "longer"]),
    np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", 2)]),
    np.array(["2026-01-01"], "M8[D]"),
]
SCALARS = [
    np.float64(0.1),
    np.float32(0.1),
    np.uint64(2**64 - 1),
    np.bool_(True),
    np.str_(""),
    np.bytes_(b"x"),
]


def test_numpy_arrays_and_scalars_come_back_as_they_were(tmp_path):
    arrays, scalars, keyed = round_trip(tmp_path, (ARRAYS, SCALARS, {np.int64(3): 1}))
    for back, array in zip(arrays, ARRAYS, strict=True):
        assert (back.dtype, back.shape, repr(back.tolist())) == (
            array.dtype,
            array.shape,
            repr(array.tolist()),
        )
        assert back.flags.writeable
    assert [(type(one), one) for one in scalars] == [(type(one), one) for one in SCALARS]
    assert [type(key) for key in keyed] == [np.int64]


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_a_numpy_generator_goes_on_where_it_was(tmp_path, kind):
    ours, legacy = np.random.Generator(kind(1)), np.random.RandomState(2)
    ours.random(3), legacy.normal()
    states = round_trip(tmp_path, [ours.bit_generator.state, legacy.get_state()])
    again, legacy_again = np.random.Generator(kind(0)), np.random.RandomState(0)
    again.bit_generator.state = states[0]
    legacy_again.set_state(states[1])
    assert (again.random(), legacy_again.normal()) == (ours.random(), legacy.normal())


def test_a_state_dict_keeps_its_ties_beside_arrays(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)).bfloat16()
    model[1].weight = model[0].weight
    others = [Counter(a=2), torch.float16, torch.Size([2]), np.float32(1)]
    value = {"model": model.state_dict(), "sparse": torch.eye(2).to_sparse(), "others": others}
    back = round_trip(tmp_path, value)
    torch.testing.assert_close(back["model"], value["model"], rtol=0, atol=0)
    assert back["model"]["0.weight"].data_ptr() == back["model"]["1.weight"].data_ptr()
    assert back["model"]._metadata == value["model"]._metadata
    assert back["sparse"].is_sparse and repr(back["others"]) == repr(others)


class Own:
    pass


@pytest.mark.parametrize(
    "value",
    [Own(), np.array([Own()]), np.random.default_rng(0), np.ma.masked_array([1], [True]), print, lambda: 1],
    ids=["object", "object array", "generator", "masked array", "function", "lambda"],
)
def test_what_would_not_load_again_is_refused_before_any_write(tmp_path, value):
    with Checkpointer(tmp_path) as run:
        with pytest.raises(InvalidTypeError, match=r"state\['bad'\]"):
            run.save(1, state={"good": 1, "bad": {"inside": value}})
        assert run.steps() == [] and not list((tmp_path / "state").iterdir())


def test_a_class_that_the_user_has_declared_safe_is_stored(tmp_path):
    with torch.serialization.safe_globals([Own]):
        assert type(round_trip(tmp_path, [Own()])[0]) is Own


def test_a_stored_pickle_runs_nothing(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def forged(entry, value, real=state.PreparedEntry):
        frozen = real(entry, value)
        frozen._plain[:] = [pickle.dumps(Trap())]
        frozen.header["plain"] = len(frozen._plain[0])
        return frozen

    monkeypatch.setattr(state, "PreparedEntry", forged)
    with pytest.raises(DamagedError, match="mkdir, which is not plain data"):
        round_trip(tmp_path / "store", 1)
    assert not (tmp_path / "ran").exists()


def test_plain_and_numpy_state_needs_no_torch(tmp_path):
    with Checkpointer(tmp_path / "tensors") as run:
        run.save(1, state={"model": torch.ones(1)})
    script = """
import sys, numpy, pytest, rl_checkpoint
sys.modules["torch"] = None
with rl_checkpoint.Checkpointer("plain") as run:
    run.save(1, state={"cursor": 8, "order": numpy.arange(2)})
    assert run.restore().state["cursor"] == 8
    with pytest.raises(TypeError, match="holds a builtins.range"):
        run.save(2, state={"cursor": range(3)})
with rl_checkpoint.Checkpointer("tensors") as run, pytest.raises(Exception, match="extra .torch"):
    run.restore()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_save_lets_go_of_the_state(tmp_path):
    tensor, array = torch.ones(3), np.ones(3)
    references = [weakref.ref(tensor), weakref.ref(array)]
    gc.disable()
    try:
        with Checkpointer(tmp_path) as run:
            run.save(1, state={"entry": [tensor, array]})
            del tensor, array
            until(lambda: not any(reference() is not None for reference in references))
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [torch.from_numpy, np.asarray, bytes], ids=["tensor", "array", "bytes"])
def test_no_copy_of_a_large_value_is_held(tmp_path, make):
    """tracemalloc sees every copy that Python or NumPy makes, but not a tensor's own memory."""
    size = 96 << 20
    value = make(np.ones(size, np.uint8))
    tracemalloc.start()
    try:
        with Checkpointer(tmp_path) as run:
            run.save(1, state={"entry": value})
            assert tracemalloc.get_traced_memory()[1] < size / 4
            back = run.restore().state["entry"]
            kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - kept < size / 4 and len(back) == size and back[-1] == 1


@pytest.mark.parametrize("version", [1, 2])
def test_damage_to_any_block_is_found_before_it_is_used(tmp_path, monkeypatch, version):
    monkeypatch.setattr(state_file, "BLOCK_BYTES", 64)
    body, file = bytes(range(200)), io.BytesIO()
    if version == 1:
        frame = codec.encode_frame(state.STATE._replace(version=1), {}, body)
        data, digest = frame.to_bytes(), frame.digest
    else:
        digest = state_file.write(file, lambda to: to.write(body), {})
        data = file.getvalue()

    def read(data):
        opened = state_file.StateFileReader(io.BytesIO(data))
        with opened.body(0, opened.body_bytes) as source:
            return opened.digest, source.read()

    assert read(data) == (digest, body) and codec.verify(state.STATE, [data]) == digest
    for at in range(len(data)):
        for damaged in (
            data[:at],
            *(data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :] for bits in (1, 3)),
        ):
            try:
                assert read(damaged)[0] != digest and at >= len(data) - 8  # The manifest has the digest.
            except DamagedError:
                continue


def test_damage_inside_a_large_tensor_is_named(tmp_path):
    round_trip(tmp_path, torch.ones(1 << 20))
    with open(next((tmp_path / "state").iterdir()), "r+b") as file:
        file.seek(5 << 19)
        file.write(b"\xff")
    with pytest.raises(DamagedError, match="checksum"):
        restored(tmp_path)


def test_a_newer_state_file_is_not_taken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as newer, Checkpointer(tmp_path) as run:
        newer.setattr(state_file, "STATE", state.STATE._replace(version=3))
        run.save(1, state={"cursor": 1})
    with pytest.raises(FormatVersionError, match="version 3"):
        restored(tmp_path)


@pytest.mark.parametrize(
    "value", [np.void(b""), np.zeros(2, "i4,f8")[["f1", "f0"]], np.rec.array([(1, 2)]), np.array([None])]
)
def test_an_array_that_cannot_be_stored_is_named_by_its_kind(tmp_path, value):
    with pytest.raises(InvalidTypeError, match=r"holds a \w+ of dtype"):
        round_trip(tmp_path, value)


def test_a_memory_map_comes_back_as_an_array(tmp_path):
    mapped = np.memmap(tmp_path / "mapped", "i4", "w+", shape=3)
    mapped[:] = [1, 2, 3]
    assert round_trip(tmp_path / "store", mapped).tolist() == [1, 2, 3]


def test_tensors_that_torch_cannot_save_together_are_named(tmp_path):
    with pytest.raises(InvalidTypeError, match="torch cannot save state"):
        round_trip(tmp_path, [tensor := torch.zeros(2), tensor.view(torch.int32)])
