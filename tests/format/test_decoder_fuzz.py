"""Any bytes give a value or one of our errors, in memory that follows their length."""

import copy
import random
import struct
import tracemalloc
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from frames import digest, framed, opened, sealed, version_of

from rl_checkpoint import Batch, Capture, CheckpointError, DamagedError, Receipt, open_sink, restore
from rl_checkpoint.format.batch import contents_of, encode
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.testing import FaultySink, ManualClock

SAMPLE = Path(__file__).parent / "format1"
BATCHES = {path.name: path.read_bytes() for path in sorted((SAMPLE / "sink").iterdir())}
FIRST, SECOND = BATCHES
RECEIPT = (SAMPLE / "receipt").read_bytes()
MANIFEST = max((SAMPLE / "store/manifests").iterdir()).read_bytes()


def in_version_2(key):
    _, rows, records, _, ids, logprobs, save_pass = contents_of(Batch.from_bytes(BATCHES[key]))
    return encode(key, list(rows), records, b"".join([ids, logprobs]), save_pass).to_bytes()


SEEDS = {"batch": BATCHES[FIRST], "later batch": BATCHES[SECOND], "receipt": RECEIPT, "manifest": MANIFEST}
SEEDS |= {"batch 2": in_version_2(FIRST), "later batch 2": in_version_2(SECOND)}
each_kind = pytest.mark.parametrize("kind", SEEDS)

ODD_VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 8, 2**31, 2**32, 2**62, 2**63 - 1, 2**64 - 1, -(2**63)),
    *(1.0, float("nan"), "", "g/0", "|O", "<f8", "|b1", FIRST, SECOND, "../elsewhere"),
    *(b"", b"\x80", b"\xc1", b"\x81\x90\x00", b"\xdd\xff\xff\xff\xff", b"\xff" * 8),
    *([], [0], [[]], [0, 2**62], [2**62] * 16, {}, {"a": 1}, msgpack.ExtType(1, b"x"), msgpack.Timestamp(1)),
]


def in_memory_for(length, function, *arguments):
    """The result, within 1 MiB and 100 times `length`: an empty map takes 1 byte stored and 70 in Python.

    Python's table of interned strings is now and then rebuilt, at a cost of megabytes. That does not
    happen twice in a row, whereas what an input costs does.
    """
    for _ in range(2):
        tracemalloc.start()
        try:
            result, peak = function(*arguments), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        if peak < 2**20 + 100 * length:
            return result
    raise AssertionError(f"{peak:,} bytes of memory for {length:,} of input")


def use_receipt(receipt, batches=BATCHES):
    assert repr(receipt) and Receipt.from_bytes(receipt.to_bytes()) == receipt
    sink = SimpleNamespace(get=lambda key: Batch.from_bytes(batches[key]), put=id, delete=id, keys=id)
    for arguments in ({"policy_version": 4, "max_staleness": 0, "calls": receipt.acks}, {}):
        restored = restore(sink, receipt, clock=ManualClock(), **arguments)
        assert {*restored.prefixes, *restored.problems} == set(receipt.acks)
    for call_id, prefix in restored.prefixes.items():
        length = len(prefix.token_ids)
        assert length == len(prefix.logprobs) == len(prefix.loss_mask) == len(prefix.policy_versions)
        assert call_id in restored.problems or length == receipt.acks[call_id].tokens
        assert repr(prefix) and prefix == copy.copy(prefix) and isinstance(prefix.remaining, int | None)
        with suppress(CheckpointError):
            Capture(open_sink("memory://")).resume(prefix)
    return restored


def use_batch(key, data):
    """Restore through a receipt that vouches for these very bytes."""
    batch = Batch.from_bytes(data)
    assert sum(map(len, batch.records)) <= len(data) * len(batch.records)
    batches = BATCHES | {key: data}
    magic, header, _ = opened(RECEIPT)
    header["digests"] = np.array([digest(batches[key]) for key in header["keys"]], "<u8").tobytes()
    return use_receipt(Receipt.from_bytes(sealed(magic, header)), batches)


def outcome_of(kind, data):
    try:
        if kind == "receipt":
            use_receipt(Receipt.from_bytes(data))
        elif kind == "manifest":
            manifest = Manifest.from_bytes(data)
            assert Manifest.from_bytes(b"".join(manifest.to_parts())).steps == manifest.steps
        else:
            use_batch(SECOND if "later" in kind else FIRST, data)
    except CheckpointError:
        return "refused"
    return "read"


def scrambled(data, draw):
    at = draw.randrange(len(data) + 1)
    return data[:at] + draw.randbytes(draw.choice([0, 1, 1, 4])) + data[at + draw.choice([0, 1, 1, 4]) :]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(header, draw):
    parent, key = draw.choice(list(places(header)))
    value, choice = parent[key], draw.random()
    if choice < 0.1:
        del parent[key]
    elif choice < 0.2 and isinstance(parent, list):
        parent.insert(key, copy.deepcopy(value))
    elif choice < 0.6 and type(value) is int and 0 <= value < 2**63:
        parent[key] = value + draw.choice([-1, 1])
    elif choice < 0.6 and isinstance(value, bytes):
        parent[key] = scrambled(value, draw)
    else:
        parent[key] = copy.deepcopy(draw.choice(ODD_VALUES))


@each_kind
def test_every_flipped_bit_and_every_truncation_is_damage(kind):
    decode = {"receipt": Receipt, "manifest": Manifest}.get(kind, Batch).from_bytes
    data = SEEDS[kind]
    assert outcome_of(kind, data) == "read"
    for at, byte in enumerate(data):
        flips = [data[:at] + bytes([byte ^ 1 << bit]) + data[at + 1 :] for bit in range(8)]
        for damaged in (data[:at], *flips):
            with pytest.raises(DamagedError):
                decode(damaged)


@pytest.mark.soak
@each_kind
def test_raw_bytes_give_a_value_or_our_error(kind, rounds):
    draw, tally = random.Random(0), Counter()
    (magic, header, body), version = opened(SEEDS[kind]), version_of(SEEDS[kind])
    for _ in range(rounds(40, 1_000)):
        noise = draw.randbytes(draw.randrange(400))
        for data in (
            noise,
            framed(magic, noise, body, version),
            framed(magic, scrambled(msgpack.packb(header), draw), body, version),
            sealed(magic, header, scrambled(body, draw), version),
        ):
            tally[in_memory_for(len(data), outcome_of, kind, data)] += 1
    assert set(tally) == {"read", "refused"}


@pytest.mark.soak
@each_kind
def test_mutated_headers_under_a_valid_checksum_give_a_value_or_our_error(kind, rounds):
    draw, tally = random.Random(0), Counter()
    for _ in range(rounds(200, 10_000)):
        magic, header, body = opened(SEEDS[kind])
        for _ in range(draw.choice([1, 1, 2, 3])):
            mutate(header, draw)
        data = sealed(magic, header, body, version_of(SEEDS[kind]))
        tally[in_memory_for(len(data), outcome_of, kind, data)] += 1
    assert set(tally) == {"read", "refused"}


GREEDY = {
    "a long list": b"\xdd\xff\xff\xff\xff",
    "a long map": b"\xdf\xff\xff\xff\xff",
    "long bytes": b"\xc6\xff\xff\xff\xff",
    "nested claims that each fit": (b"\xdd" + struct.pack(">I", 50_000)) * 1_000 + bytes(50_000),
    "nested claims in few bytes": b"\xdc\x00\xf0" * 85,
    "deep lists": b"\x91" * 100_000 + b"\x00",
    "deep maps": b"\x81\x00" * 100_000 + b"\x00",
    "many empty maps": msgpack.packb([{}] * 50_000),
}


@pytest.mark.parametrize("claim", GREEDY)
def test_claimed_lengths_and_deep_nesting_cost_no_memory(claim):
    for kind, seed in SEEDS.items():
        data = framed(seed[:4], GREEDY[claim], version=version_of(seed))
        assert in_memory_for(len(GREEDY[claim]), outcome_of, kind, data) == "refused"
    magic, header, body = opened(BATCHES[FIRST])
    header["details"][0][1][3] = GREEDY[claim]  # The first call's metadata.
    restored = in_memory_for(3 * len(GREEDY[claim]), use_batch, FIRST, sealed(magic, header, body))
    assert "damaged" in restored.problems["g/0"] and "g/1" in restored.prefixes


@pytest.mark.parametrize("depth", [101, 600, 1_000])
@pytest.mark.parametrize("field", [2, 3], ids=["sampling", "metadata"])
def test_stored_maps_nested_past_the_limit_give_a_value_or_a_problem(field, depth):
    magic, header, body = opened(BATCHES[FIRST])
    header["details"][0][1][field] = b"\x81\x00" * depth + b"\x00"
    assert "g/1" in in_memory_for(2 * depth, use_batch, FIRST, sealed(magic, header, body)).prefixes


@each_kind
@pytest.mark.parametrize("frame", [{"length": 2**64 - 1}, {"length": 2**20}, {"version": 0}])
def test_an_impossible_frame_is_refused(kind, frame):
    magic, header, body = opened(SEEDS[kind])
    data = framed(magic, msgpack.packb(header), body, **{"version": version_of(SEEDS[kind])} | frame)
    assert in_memory_for(0, outcome_of, kind, data) == "refused"


@pytest.mark.parametrize("shape", [[0], [0, 2**62], [2**62] * 15 + [0]])
@pytest.mark.parametrize("length", [2**40, 2**63 - 1])
def test_a_column_of_no_width_and_a_huge_length_costs_no_memory(shape, length):
    magic, header, body = opened(BATCHES[FIRST])
    header["details"][0][5].append(["void", "<f8", shape, 0, length])
    restored = in_memory_for(0, use_batch, FIRST, sealed(magic, header, body))
    assert "g/0" in restored.problems or restored.prefixes["g/0"].columns["void"].shape == (length, *shape)


def test_a_loss_mask_that_is_a_float_is_refused():
    magic, header, body = opened(BATCHES[FIRST])
    header["details"][0][2][2] = 1.0
    with pytest.raises(DamagedError, match="impossible span"):
        Batch.from_bytes(sealed(magic, header, body))


def vector(*values):
    return [8, np.array(values, "<i8").tobytes()]


@pytest.mark.parametrize(
    "fields",
    [
        {"count": vector(4, 1)},
        {"count": vector(6, -1, 0)},
        {"count": vector(2**62 + 4, 1, 0)},
        {"start": vector(1, 0, 0)},
        {"context": vector(6, 0, 0)},
        {"parent": vector(1, 0, 0)},
        {"parent": vector(1, 0, 0), "parent_keys": [SECOND]},
        {"prompt": vector(1, 0, 2)},
        {"prompt": vector(1, 3, 2)},
        {"spans": vector(0, 1, 0)},
        {"spans": vector(1, 1, 1)},
        {"span_lists": [[1, 3, 1]]},
        {"span_lists": [[0, 3, 2]]},
        {"span_lists": [[0, -1, 1]]},
        {"span_lists": [[0, 3]]},
        {"span_lists": [[0, 3, 1, 0, 4, 1]]},
        {"span_lists": [[0, 3, 1, 2, 4, 1]]},
        {"finish_reason": vector(1, 0, 0)},
        {"metadata": vector(99, 0, 0)},
        {"calls": ["g/0", "g/0", "other"]},
    ],
    ids=str,
)
def test_columns_that_contradict_each_other_are_refused(fields):
    magic, header, body = opened(SEEDS["batch 2"])
    assert Batch.from_bytes(sealed(magic, header, body, version=2)).records
    with pytest.raises(DamagedError):
        Batch.from_bytes(sealed(magic, header | fields, body, version=2))


def test_both_versions_of_a_batch_give_the_same_calls():
    expected = use_receipt(Receipt.from_bytes(RECEIPT))
    assert use_batch(FIRST, SEEDS["batch 2"]) == use_batch(SECOND, SEEDS["later batch 2"]) == expected


def test_a_batch_that_a_receipt_lists_many_times_is_read_once():
    sink = FaultySink()
    capture = Capture(sink)
    capture.begin("a", range(10_000))
    magic, header, _ = opened(capture.cut().to_bytes())
    header["keys"] *= 100
    header["digests"] *= 100
    header |= {"depths": [1, bytes([100])], "links": [1, bytes(range(100))]}
    receipt = Receipt.from_bytes(sealed(magic, header))
    assert (list(restore(sink, receipt).problems), len(sink.gets)) == (["a"], 1)
    in_memory_for(0, restore, sink, receipt)


def test_the_receipt_of_a_call_resumed_in_its_own_capture_reads_back():
    """The capture then knows one batch both as written and as inherited."""
    sink = FaultySink()
    capture = Capture(sink)
    for call_id in "ab":
        capture.begin(call_id, [1])
    prefixes = restore(sink, capture.cut()).prefixes
    capture.release("a")
    capture.resume(prefixes["a"])
    receipt = capture.cut()
    assert Receipt.from_bytes(receipt.to_bytes()) == receipt
    assert restore(sink, Receipt.from_bytes(receipt.to_bytes())).prefixes == prefixes
