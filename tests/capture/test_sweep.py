import pytest
from workload import grow, lengths

from rl_checkpoint import Ack, Capture, Checkpointer, SaveConfig, open_sink, restore, sweep


def cut_of(capture, call_id, count):
    for old in set(capture.calls()) - {call_id}:
        capture.release(old)
    grow(capture, call_id, count)
    return capture.cut()


def test_it_deletes_what_the_kept_receipts_do_not_need(tmp_path):
    sink = open_sink(tmp_path)
    capture = Capture(sink)
    first, _, third = [cut_of(capture, call_id, 2) for call_id in "abc"]
    planned = sweep(sink, [first, third], dry_run=True)
    assert (len(planned), len(sink.keys())) == (1, 3)
    assert sweep(sink, [first, third]) == planned and len(sink.keys()) == 2
    assert [lengths(restore(sink, receipt).prefixes) for receipt in (first, third)] == [{"a": 2}, {"c": 2}]


def test_what_was_written_after_the_receipt_stays():
    sink = open_sink("memory://")
    capture = Capture(sink)
    old = cut_of(capture, "a", 2)
    new = cut_of(capture, "a", 2)
    assert sweep(sink, [old]) == []
    assert lengths(restore(sink, new).prefixes) == {"a": 4}


def test_a_receipt_for_some_calls_protects_the_others():
    sink = open_sink("memory://")
    capture = Capture(sink)
    cut_of(capture, "a", 2)
    grow(capture, "b", 1)
    sweep(sink, [capture.cut(calls=["b"])])
    assert lengths(restore(sink, capture.cut()).prefixes) == {"a": 2, "b": 1}


def test_other_captures_are_left_alone_unless_they_are_said_to_be_gone(tmp_path):
    sink = open_sink("memory://")
    with Checkpointer(tmp_path, sink=sink) as run:
        of_a_run = cut_of(run.capture("w"), "run", 1)
    cut_of(Capture(sink), "gone", 1)
    inherited = cut_of(Capture(sink), "a", 1)
    capture = Capture(sink)
    capture.resume(restore(sink, inherited).prefixes["a"])
    receipt = cut_of(capture, "a", 1)
    assert sweep(sink, [receipt]) == []
    assert len(sweep(sink, [receipt], others=True)) == 1
    assert [lengths(restore(sink, one).prefixes) for one in (receipt, of_a_run)] == [{"a": 2}, {"run": 1}]


def test_it_refuses_what_is_no_receipt():
    sink = open_sink("memory://")
    receipt = cut_of(Capture(sink), "a", 1)
    with pytest.raises(TypeError, match="Receipts"):
        sweep(sink, [receipt.to_bytes()], others=True)
    assert len(sink.keys()) == 1


def test_a_prefix_that_was_swept_before_it_was_resumed_is_written_again():
    sink = open_sink("memory://")
    prefix = restore(sink, cut_of(Capture(sink), "a", 3)).prefixes["a"]
    assert sweep(sink, [], others=True)
    capture = Capture(sink)
    capture.resume(prefix)
    assert lengths(restore(sink, capture.cut()).prefixes) == {"a": 3}


class UnlistableSink:
    """A sink whose listing fails, and whose puts fail while it is `down`."""

    def __init__(self, sink):
        self._sink = sink
        self.failed_listings = 0
        self.down = False

    def put(self, batch):
        if self.down:
            raise OSError("the sink is down")
        self._sink.put(batch)

    def get(self, key):
        return self._sink.get(key)

    def delete(self, keys):
        self._sink.delete(keys)

    def keys(self):
        self.failed_listings += 1
        raise OSError("the listing failed")


def test_a_swept_prefix_is_written_again_even_if_the_sink_cannot_be_listed():
    memory = open_sink("memory://")
    sink = UnlistableSink(memory)
    prefix = restore(sink, cut_of(Capture(sink), "a", 3)).prefixes["a"]
    assert sweep(memory, [], others=True)
    capture = Capture(sink)
    capture.resume(prefix)
    receipt = capture.cut()
    assert sink.failed_listings == 1 and receipt.complete
    assert restore(sink, receipt).prefixes == {"a": prefix}
    assert capture.cut().complete and (sink.failed_listings, len(memory.keys())) == (1, 1)


def test_a_resumed_prefix_keeps_its_old_records_while_the_sink_is_down():
    sink = UnlistableSink(open_sink("memory://"))
    prefix = restore(sink, cut_of(Capture(sink), "a", 3)).prefixes["a"]
    capture = Capture(sink, SaveConfig(retries=0))
    capture.resume(prefix)
    sink.down = True
    receipt = capture.cut()
    assert sink.failed_listings == 1 and receipt.acks == {"a": Ack("behind", 3, "sink_error")}
    assert restore(sink, receipt).prefixes == {"a": prefix}
    sink.down = False
    assert capture.cut().complete
