"""The search of a sink for streamed records, above all for those that a rewrite has left."""

import threading

import pytest
from test_roll_forward import Job
from workload import grow, lengths, tokens_of

from rl_checkpoint import Capture, SaveConfig, open_sink
from rl_checkpoint.format import keys
from rl_checkpoint.format.receipt import ReceiptTable, table_of
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import StreamedQuery, find_streamed
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.testing import FaultySink, ManualClock

LONG = 50_000
"""So many tokens that a rewrite leaves their record alone."""


def chain(table, call_id="a"):
    row = table.rows[call_id]
    return [table.keys[at] for at in table.links[table.bounds[row] : table.bounds[row + 1]]]


def search(sink, **query):
    listed = keys.by_source(map(keys.parse, sink.keys()))
    found = find_streamed(Fetcher(sink, Deadline(Clock())), StreamedQuery(listed, **query))
    (table,) = found.tables.values()
    assert not found.problems
    return table


def begin_long(capture):
    """Give the call a long first record and five short ones."""
    capture.begin("a", [1, 2, 3], max_new_tokens=2 * LONG)
    for count in (LONG, 1, 1, 1, 1, 1):
        grow(capture, "a", count, policy_version=1)
        table = table_of(capture.cut())
    return table


def grow_until_rewritten(capture, before, version=1):
    """Returns the table in which one record has replaced all of the chain `before` but its first."""
    for _ in range(40):
        grow(capture, "a", 1, policy_version=version)
        capture.cut()
        if chain(table := table_of(capture.cut()))[:2] != chain(before)[:2]:
            assert chain(table)[:-1] == chain(before)[:1]
            return table
    raise AssertionError("the call was never rewritten")


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_record_that_builds_on_an_earlier_link_gives_the_captures_own_table(is_known, is_finished):
    sink = FaultySink()
    capture = Capture(sink)
    before = begin_long(capture)
    capture.append_context("a", tokens_of("a", 0, 3)[0])
    table = grow_until_rewritten(capture, before, version=2)
    if is_finished:
        capture.finish("a", "stop")
        table = table_of(capture.cut())
    found = search(sink, call_ids=["a"], known=before if is_known else ReceiptTable())
    assert chain(found) == chain(table) and found.context.tolist() == [3]
    for column in ("tokens", "context", "versions", "remaining"):
        assert getattr(found, column).tolist() == getattr(table, column).tolist(), column


@pytest.fixture
def job(tmp_path):
    return Job(
        tmp_path / "store", workers=2, sink=FaultySink(open_sink(tmp_path / "sink")), clock=ManualClock()
    )


@pytest.mark.parametrize("is_recovered", [True, False])
def test_such_a_record_rolls_forward_and_needs_no_link_that_it_replaced(job, is_recovered):
    before = begin_long(job.capture)
    job.save(1)
    grow_until_rewritten(job.capture, before)
    job.add("a", 2)
    prefix = job.capture.prefix("a")
    job.options["sink"].lost.update(chain(before)[1:])
    if is_recovered:
        assert job.run.recover("w0", job.captures[1:], calls=["a"]).prefixes["a"] == prefix
        job.add("a", 100)
    last = job.restart().last
    assert (last.prefixes["a"], last.problems) == (prefix, {})
    assert last.tokens_rolled_forward == len(prefix.token_ids) - before.tokens[0]


def test_such_a_record_does_not_count_in_a_pass_of_newer_weights(job):
    before = begin_long(job.capture)
    job.save(1)
    job.add("a", 2)
    grow_until_rewritten(job.capture, before, version=2)
    assert job.restart().found == ({"a": LONG + 7}, {}, 2)


def test_a_damaged_rewrite_leaves_the_chain_that_it_was_to_replace(job):
    before = begin_long(job.capture)
    job.save(1)
    table = grow_until_rewritten(job.capture, before)
    job.options["sink"].damaged.add(chain(table)[-1])
    moved = job.run.recover("w0", job.captures[1:], calls=["a"])
    assert lengths(moved.prefixes) == {"a": table.tokens[0]} and "damaged" in moved.problems["a"]
    assert lengths(job.restart().last.prefixes) == {"a": table.tokens[0]}


def test_the_parents_of_different_calls_are_read_at_the_same_time():
    class Meeting(FaultySink):
        """Each of the keys in `awaited` can be read only while all the others are."""

        awaited = ()

        def get(self, key):
            if key in self.awaited:
                meeting.wait(30)
            return super().get(key)

    sink, meeting, call_ids = Meeting(), threading.Barrier(4), list("abcd")
    capture = Capture(sink, config=SaveConfig(batch_size=1))
    for _ in range(6):
        for call_id in call_ids:
            grow(capture, call_id, 1)
        capture.cut()
    sink.awaited = {batch.key for batch in sink.puts[:4]}
    assert search(sink, call_ids=call_ids).tokens.tolist() == [6] * 4
    assert sorted(sink.gets) == sorted(sink.keys())
