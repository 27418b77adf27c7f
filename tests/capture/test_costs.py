"""Long calls must write a bounded number of bytes and batches."""

from workload import lengths, tokens_of

from rl_checkpoint import Capture, restore
from rl_checkpoint.testing import FaultySink

TOKEN_BYTES = 8
BATCH_BYTES = 400
"""An upper bound on a batch's bytes beyond its tokens and metadata."""


def cut_each_turn(turns, tokens, metadata=lambda turn: None):
    """The bytes written after each turn, the restored prefix, and how many batches it was read from."""
    sink = FaultySink()
    capture, written = Capture(sink), []
    capture.begin("a", [1, 2, 3])
    for turn in range(turns):
        capture.append("a", *tokens_of("a", turn * tokens, (turn + 1) * tokens), metadata=metadata(turn))
        receipt = capture.cut()
        written.append(capture.metrics()["bytes_saved"])
    sink.gets.clear()
    prefixes = restore(sink, receipt).prefixes
    assert lengths(prefixes) == {"a": turns * tokens} and prefixes["a"] == capture.prefix("a")
    return written, prefixes["a"], len(sink.gets)


def test_a_long_call_that_is_cut_often_writes_a_bounded_multiple_of_its_bytes():
    written, _, batches = cut_each_turn(250, 200)
    assert written[-1] < 4 * 250 * (TOKEN_BYTES * 200 + BATCH_BYTES)
    assert batches < 40


def test_a_new_metadata_entry_each_turn_writes_bytes_in_proportion_to_the_turns():
    written, prefix, _ = cut_each_turn(200, 1, lambda turn: {turn: "x" * 1_000})
    assert written[-1] < 4 * 200 * (1_000 + BATCH_BYTES)
    assert list(prefix.metadata) == list(range(200))


def test_metadata_that_is_given_whole_each_turn_writes_only_its_new_entries():
    written, prefix, _ = cut_each_turn(50, 1, lambda turn: dict.fromkeys(range(turn + 1), "x" * 1_000))
    assert written[-1] < 4 * 50 * (1_000 + BATCH_BYTES)
    assert len(prefix.metadata) == 50


def test_a_small_entry_that_changes_does_not_write_a_large_one_again():
    written, prefix, _ = cut_each_turn(50, 1, lambda turn: {"turn": turn, "task": "x" * 200_000})
    assert written[-1] - written[0] < 200_000
    assert prefix.metadata["turn"] == 49


def test_an_entry_that_is_replaced_each_turn_leaves_few_dead_copies_to_read():
    written, prefix, batches = cut_each_turn(50, 1, lambda turn: {"state": str(turn).zfill(10_000)})
    assert written[-1] < 2 * 50 * (10_000 + BATCH_BYTES)
    assert batches <= 3 and int(prefix.metadata["state"].lstrip("0")) == 49
