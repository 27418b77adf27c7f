"""A column without rows says nothing about its type, and a call's first rows belong to its prompt."""

import numpy as np
import pytest

from rl_checkpoint import Capture, Checkpointer, open_sink, restore

ROUTES = np.arange(12, dtype=np.int16).reshape(6, 2)

WAYS = {
    "append": lambda capture, columns: capture.append("a", [5], [-0.5], columns=columns),
    "append_context": lambda capture, columns: capture.append_context("a", [5], columns=columns),
    "update": lambda capture, columns: capture.update("a", columns=columns),
}
EMPTIES = {
    "list": [],
    "tuple": (),
    "array": np.array([]),
    "other shape": np.zeros((0, 7), np.float32),
    "same type": ROUTES[:0],
}
ways = pytest.mark.parametrize("give", WAYS.values(), ids=WAYS)
empties = pytest.mark.parametrize("empty", EMPTIES.values(), ids=EMPTIES)


def assert_routes(prefix, rows):
    routes = prefix.columns["routes"]
    assert routes.dtype == rows.dtype and np.array_equal(routes, rows)


@ways
@pytest.mark.parametrize("empty", [[], ()], ids=["list", "tuple"])
def test_an_empty_list_makes_no_column_and_changes_nothing(give, empty):
    sink = open_sink("memory://")
    capture = Capture(sink)
    capture.begin("a", [1], columns={"routes": empty})
    give(capture, {"routes": empty})
    assert restore(sink, capture.cut()).prefixes["a"].columns == capture.prefix("a").columns == {}
    stored = sink.keys()
    capture.update("a", columns={"routes": empty})
    assert capture.cut().complete and sink.keys() == stored


@ways
@empties
@pytest.mark.parametrize("between", ["nothing", "a cut", "a restart"])
def test_no_rows_before_real_ones_leave_the_type_open(give, empty, between):
    sink = open_sink("memory://")
    capture = Capture(sink)
    capture.begin("a", [1], columns={"routes": empty})
    give(capture, {"routes": empty})
    if between != "nothing":
        receipt = capture.cut()
    if between == "a restart":
        capture = Capture(sink)
        capture.resume(restore(sink, receipt).prefixes["a"])
    give(capture, {"routes": ROUTES})
    restored = restore(sink, capture.cut())
    assert not restored.problems and restored.prefixes["a"] == capture.prefix("a")
    assert_routes(restored.prefixes["a"], ROUTES)


@ways
@empties
def test_no_rows_after_real_ones_have_no_effect(give, empty):
    sink = open_sink("memory://")
    capture = Capture(sink)
    capture.begin("a", [1], columns={"routes": ROUTES[:2]})
    capture.cut()
    give(capture, {"routes": empty})
    capture.cut()
    give(capture, {"routes": ROUTES[2:]})
    assert_routes(restore(sink, capture.cut()).prefixes["a"], ROUTES)
    with pytest.raises(ValueError, match="routes"):
        give(capture, {"routes": ROUTES.astype(np.float32)})


def begun_with_routes(capture):
    capture.begin("a", [1, 2], metadata={"group": 7}, columns={"routes": ROUTES[:2]})


def generate(capture):
    columns = {"routes": ROUTES[2:3], "teacher": np.float32([-1])}
    capture.append("a", [5], [-0.5], policy_version=3, columns=columns, metadata={"turn": 1})


def assert_as_begun(restored):
    prefix = restored.prefixes["a"]
    assert "sent back" in restored.problems["a"] and not len(prefix.token_ids)
    assert prefix.metadata == {"group": 7} and prefix.columns.keys() == {"routes"}
    assert_routes(prefix, ROUTES[:2])


def cut_before_generating(sink, capture):
    capture.cut()
    generate(capture)
    return capture


def cut_only_after_generating(sink, capture):
    generate(capture)
    return capture


def rewritten(sink, capture):
    for _ in range(40):
        generate(capture)
        capture.cut()
    assert capture.metrics()["calls_rewritten"]
    return capture


def rewound(sink, capture):
    generate(capture), generate(capture)
    capture.rewind("a", 1, rows={"routes": 3})
    return capture


def moved_in_memory(sink, capture):
    generate(capture)
    other = Capture(sink)
    other.resume(capture.prefix("a"))
    return other


def restored_and_rewritten(sink, capture):
    generate(capture)
    other = Capture(sink)
    other.resume(restore(sink, capture.cut()).prefixes["a"])
    return rewritten(sink, other)


def sent_back_once_already(sink, capture):
    generate(capture)
    other = Capture(sink)
    other.resume(restore(sink, capture.cut(), policy_version=2).prefixes["a"])
    generate(other)
    return other


@pytest.mark.parametrize(
    "history",
    [
        cut_before_generating,
        cut_only_after_generating,
        rewritten,
        rewound,
        moved_in_memory,
        restored_and_rewritten,
        sent_back_once_already,
    ],
)
def test_a_call_sent_back_to_its_prompt_keeps_the_rows_that_it_began_with(history):
    sink = open_sink("memory://")
    capture = Capture(sink)
    begun_with_routes(capture)
    receipt = history(sink, capture).cut()
    assert_as_begun(restore(sink, receipt, policy_version=2))
    assert_as_begun(restore(sink, receipt, policy_version=9, max_staleness=1))


def test_a_call_that_a_restart_sends_back_is_saved_with_those_rows(tmp_path):
    with Checkpointer(tmp_path) as run:
        capture = run.capture("w")
        begun_with_routes(capture), generate(capture)
        run.save(1, [capture])
    with Checkpointer(tmp_path, keep=1) as run:
        capture = run.capture("w")
        assert_as_begun(run.restore([capture], policy_version=2))
        run.save(2, [capture])
    assert_routes(Checkpointer(tmp_path, read_only=True).restore().prefixes["a"], ROUTES[:2])


def test_rows_that_a_rewind_took_from_the_prompt_do_not_come_back():
    sink = open_sink("memory://")
    capture = Capture(sink)
    begun_with_routes(capture)
    capture.rewind("a", 0, rows={"routes": 1})
    generate(capture)
    assert_routes(restore(sink, capture.cut(), policy_version=2).prefixes["a"], ROUTES[:1])
