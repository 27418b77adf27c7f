"""A restored call has its old tokens in a block and its new ones in pages, and must behave like any other."""

import gc
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from rl_checkpoint import Capture, Checkpointer, CheckpointError, SaveConfig, open_sink, restore
from rl_checkpoint.testing import FaultySink, ManualClock

MIB = 2**20


def contents(capture):
    return {call_id: capture.prefix(call_id) for call_id in capture.calls()}


def change(draw, call_ids, version):
    """A method's name and its arguments."""
    call_id, count = draw.choice(call_ids), draw.choice([1, 1, 1, 2, 63, 64, 65, 300])
    ids, logprobs = [draw.randrange(2**32) for _ in range(count)], [-draw.random() for _ in range(count)]
    stepped = draw.sample(call_ids, min(count, 5, len(call_ids)))
    rows = {"pairs": np.array(ids[: len(stepped)], np.uint32).repeat(8).reshape(-1, 4, 2)}
    step = stepped, ids[: len(stepped)], logprobs[: len(stepped)], version
    return draw.choice(
        [
            *[("append", (call_id, ids, logprobs, draw.choice([None, version, max(0, version - 1)])))] * 8,
            *[("append_step", step), ("append_step", (*step, rows))] * 2,
            ("append", (call_id, ids, logprobs, version, rows, None, {"turn": count})),
            ("append_context", (call_id, ids)),
            ("rewind", (call_id, count)),
            ("finish", (call_id, "stop")) if draw.random() < 0.3 else ("release", (call_id,)),
        ]
    )


def outcome(capture, method, arguments):
    try:
        getattr(capture, method)(*arguments)
    except CheckpointError as error:
        return str(error)
    return None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("batch_size", [1, 3, 4_096])
def test_a_capture_that_is_restarted_again_and_again_equals_one_that_never_is(seed, batch_size, tmp_path):
    """The reference capture is given arrays, so it also takes none of the fast paths for lists."""
    draw, other, begun = random.Random(seed), Capture(open_sink("memory://")), 0
    for life in range(5):
        with Checkpointer(tmp_path, keep=1, config=SaveConfig(batch_size=batch_size)) as run:
            capture = run.capture("w")
            last, before = run.restore([capture]), contents(other)
            assert contents(capture) == before and capture.calls() == other.calls()
            for turn in range(150):
                while len(other.calls()) < 8:
                    limit, begun = draw.choice([None, 70, 2_000]), begun + 1
                    for one in (capture, other):
                        one.begin(f"é{begun}", [begun // 2], max_new_tokens=limit, sampling={"seed": begun})
                method, arguments = change(draw, other.calls(), 3 * life + turn // 50)
                arrays = [np.array(one) if type(one) is list else one for one in arguments[1:]]
                assert outcome(capture, method, arguments) == outcome(other, method, [arguments[0], *arrays])
                if turn % 5 == 4:
                    capture.cut()
            assert contents(capture) == contents(other)
            assert last is None or (dict(last.prefixes.items()), last.problems) == (before, {})
            run.save(life, [capture])


def save_calls(store, calls, tokens):
    with Checkpointer(store) as run:
        capture = run.capture("w")
        for number in range(calls):
            capture.begin(str(number), [number // 8], max_new_tokens=2**20, sampling={"seed": number})
            capture.append(str(number), np.arange(tokens) + number, np.zeros(tokens, np.float32))
        run.save(1, [capture])


def test_a_restore_makes_no_object_for_each_call_that_the_collector_must_visit(tmp_path):
    save_calls(tmp_path, 10_000, 2)
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        gc.collect()
        before = len(gc.get_objects())
        last = run.restore([capture])
        gc.collect()
        assert len(gc.get_objects()) - before < 2_000
        assert last.prefixes["9999"].token_ids.tolist() == [9_999, 10_000]


def test_a_restore_holds_the_tokens_once_and_stragglers_do_not_keep_them(tmp_path):
    save_calls(tmp_path, 512, 8_192)  # 32 MiB
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        tracemalloc.start()
        try:
            prefixes = run.restore([capture]).prefixes
            assert tracemalloc.get_traced_memory()[0] < 36 * MIB
            assert not prefixes["0"].token_ids.flags.writeable
            del prefixes
            for number in range(512):
                if number % 64:
                    capture.release(str(number))
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 4 * MIB
        finally:
            tracemalloc.stop()
        assert all(prefix.token_ids[-1] == 8_191 + int(one) for one, prefix in contents(capture).items())


def test_changing_the_arrays_of_a_resumed_prefix_changes_no_call():
    source, capture = Capture(open_sink("memory://")), Capture(open_sink("memory://"))
    source.begin("a", [1], columns={"x": np.int8([1, 2])})
    source.append("a", [5, 6], [-1.0, -2.0])
    prefix, ids, rows = source.prefix("a"), np.uint32([5, 6]), np.int8([1, 2])
    capture.resume(replace(prefix, token_ids=ids, columns={"x": rows}))
    ids[:] = rows[:] = 0
    assert capture.prefix("a") == prefix


def test_by_default_bytes_close_a_batch_and_a_lost_one_costs_only_its_own_calls():
    capture = Capture(sink := FaultySink())
    for number in range(1_000):
        capture.begin(str(number), [1])
        capture.append(str(number), np.arange(3_000), np.zeros(3_000, np.float32))
    receipt, limit = capture.cut(), SaveConfig().batch_max_bytes
    sizes = sorted(batch.nbytes for batch in sink.puts)
    assert 0.95 * limit < sizes[1] <= sizes[-1] <= limit
    sink.delete([sink.puts[0].key])
    restored = restore(sink, receipt, clock=ManualClock())
    assert restored.problems.keys() == {record.call_id for record in sink.puts[0].records}
    assert restored.prefixes == {
        one: capture.prefix(one) for one in receipt.acks.keys() - restored.problems.keys()
    }


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("read", [lambda found: found["a"], lambda found: next(iter(found.values()))])
def test_torch_writing_into_a_restored_prefix_leaves_the_capture_alone(tmp_path, read):
    import torch

    with Checkpointer(tmp_path) as run:
        (capture := run.capture("worker")).begin("a", [1, 2])
        capture.append(
            "a", [5, 6], [-1.0, -30.0], columns={"routes": np.array([1, 2]), "none": np.zeros((2, 0))}
        )
        before = capture.prefix("a")
        run.save(1, [capture])
    with Checkpointer(tmp_path) as run:
        restored = read(run.restore([capture := run.capture("worker")]).prefixes)
        for prefix in (restored, capture.prefix("a")):
            for values in (prefix.prompt_ids, prefix.token_ids, prefix.logprobs, prefix.columns["routes"]):
                torch.from_numpy(values.view(np.uint8)).zero_()
            assert prefix != before
        assert capture.prefix("a") == before
