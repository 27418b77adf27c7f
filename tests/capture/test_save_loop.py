import _thread
import asyncio
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from rl_checkpoint import Ack, Capture, Receipt, SaveConfig, restore
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.testing import FaultySink, ManualClock


class Rig:
    """Calls "0", "1", ... with a one-token prompt and the given numbers of generated tokens."""

    def __init__(self, *counts, clock=None, **config):
        self.sink = FaultySink(clock=clock)
        self.capture = Capture(
            self.sink, SaveConfig(**{"max_in_flight": 1, "retries": 0} | config), clock=clock
        )
        self.tokens = {}
        for call_id, count in enumerate(counts):
            self.begin(str(call_id), count)

    def begin(self, call_id, count):
        self.capture.begin(call_id, [9])
        self.tokens[call_id] = []
        self.grow(count, call_id)

    def grow(self, count, *call_ids):
        for call_id in call_ids or self.tokens:
            new = [100 * len(self.sink.puts) + len(self.tokens[call_id]) + at for at in range(count)]
            self.capture.append(call_id, new, [-0.5] * count)
            self.tokens[call_id] += new

    def cut(self, **arguments):
        """The puts of this cut as their records' lengths, and its statuses."""
        before = len(self.sink.puts)
        self.receipt = self.capture.cut(**arguments)
        puts = [[len(record) for record in batch.records] for batch in self.sink.puts[before:]]
        return puts, [ack.status for ack in self.receipt.acks.values()]

    def prefixes(self):
        return restore(self.sink, Receipt.from_bytes(self.receipt.to_bytes())).prefixes

    def restored(self):
        return {call_id: prefix.token_ids.tolist() for call_id, prefix in self.prefixes().items()}

    def blocked_cut(self):
        self.sink.inject("land_late")
        cut = spawn(self.cut)
        self.sink.wait_until_blocked()
        return cut


def test_batch_size_one_puts_a_row_each_and_a_repeat_puts_nothing():
    rig = Rig(2, 3, batch_size=1)
    assert rig.cut() == ([[3], [4]], ["saved", "saved"])
    assert rig.cut() == ([], ["saved", "saved"])
    rig.grow(1)
    assert rig.cut() == ([[1], [1]], ["saved", "saved"])
    assert [ack.tokens for ack in rig.receipt.acks.values()] == [3, 4]
    assert rig.restored() == rig.tokens


def test_the_same_rows_share_a_batch_at_the_default_size():
    rig = Rig(2, 3)
    assert rig.cut()[0] == [[3, 4]]
    rig.grow(1)
    assert rig.cut()[0] == [[1, 1]]
    assert rig.restored() == rig.tokens


def test_a_thousand_short_calls_go_in_one_batch():
    puts, statuses = Rig(*[2] * 1000).cut()
    assert [len(put) for put in puts] == [1000]
    assert statuses == ["saved"] * 1000


def test_the_token_limit_closes_a_batch_and_a_large_record_goes_alone():
    assert Rig(1, 2, 8, 1, batch_max_tokens=5).cut() == ([[2, 3], [9], [2]], ["saved"] * 4)


def test_the_byte_limit_counts_columns_and_metadata():
    rig = Rig(*[1] * 12, batch_max_bytes=10_000)
    for call_id in rig.tokens:
        rig.capture.update(
            call_id, columns={"routes": np.zeros((2, 768), np.uint8)}, metadata={"text": "é" * 500}
        )
    rig.cut()
    assert [len(batch.records) for batch in rig.sink.puts] == [3] * 4
    assert all(len(batch.to_bytes()) <= 10_000 for batch in rig.sink.puts)


def test_an_unstarted_call_is_saved():
    rig = Rig(2, 0, 3)
    assert rig.cut() == ([[3, 1, 4]], ["saved"] * 3)
    unstarted = rig.prefixes()["1"]
    assert (unstarted.prompt_ids.tolist(), len(unstarted.token_ids), unstarted.finish_reason) == (
        [9],
        0,
        None,
    )


def test_a_failed_put_stops_the_loop_and_the_next_cut_makes_up_for_it():
    rig = Rig(2, 2, 2, batch_size=1)
    rig.sink.inject(None, "raise_before")
    assert rig.cut() == ([[3], [3]], ["saved", "failed", "failed"])
    assert rig.sink.fired == ["raise_before"]
    assert [ack.reason for ack in rig.receipt.acks.values()] == [None, "sink_error", "sink_error"]
    assert "injected fault" in Receipt.from_bytes(rig.receipt.to_bytes()).error
    rig.grow(1)
    assert rig.cut() == ([[1], [4], [4]], ["saved"] * 3)
    assert rig.restored() == rig.tokens


def test_a_saved_call_whose_put_fails_is_behind():
    rig = Rig(2)
    rig.cut()
    rig.grow(3)
    rig.sink.inject("raise_before")
    rig.cut()
    assert rig.sink.fired == ["raise_before"]
    assert rig.receipt.acks == {"0": Ack("behind", 2, "sink_error")}
    assert rig.restored() == {"0": rig.tokens["0"][:2]}


def test_a_put_that_stores_and_raises_is_retried_under_a_new_key():
    rig = Rig(2, retries=1)
    rig.sink.inject("raise_after")
    assert rig.cut() == ([[3], [3]], ["saved"])
    assert rig.sink.fired == ["raise_after"]
    assert len(rig.sink.keys()) == 2
    assert rig.restored() == rig.tokens


@pytest.mark.parametrize("clock", [None, ManualClock()], ids=["real clock", "manual clock"])
def test_a_hanging_put_holds_up_neither_this_cut_nor_the_next(clock):
    rig = Rig(2, 3, 4, batch_size=2, clock=clock)
    rig.sink.inject(None, "land_late")
    assert rig.cut(timeout=0.2 if clock else 1.0) == ([[3, 4], [5]], ["saved", "saved", "failed"])
    assert rig.sink.fired == ["land_late"]
    assert rig.receipt.acks["2"].reason == "deadline"
    assert rig.cut() == ([[5]], ["saved"] * 3)
    rig.sink.release()
    assert len(rig.sink.keys()) == 3
    assert rig.cut() == ([], ["saved"] * 3)
    assert rig.restored() == rig.tokens
    assert rig.sink.puts[1].key not in rig.sink.gets


def test_a_put_that_returns_after_the_deadline_does_not_count():
    clock = ManualClock()
    rig = Rig(2, 2, batch_size=1, clock=clock)
    put = rig.sink.put
    rig.sink.put = lambda batch: (put(batch), clock.advance(5))
    assert rig.cut(timeout=5) == ([[3]], ["failed", "failed"])
    assert len(rig.sink.keys()) == 1


def test_timeout_zero_puts_nothing():
    rig = Rig(2, 2)
    rig.cut()
    rig.grow(1, "1")
    rig.begin("2", 1)
    assert rig.cut(timeout=0) == ([], ["saved", "behind", "failed"])
    assert [ack.reason for ack in rig.receipt.acks.values()] == [None, "deadline", "deadline"]


def test_a_token_that_arrives_during_its_put_is_in_the_next_cut():
    rig = Rig(2)
    cut = rig.blocked_cut()
    rig.grow(1)
    rig.sink.release()
    assert cut.result() == ([[3]], ["saved"])
    assert rig.restored() == {"0": rig.tokens["0"][:2]}
    assert rig.cut() == ([[1]], ["saved"])
    assert rig.restored() == rig.tokens


def test_an_id_begun_again_during_its_put_never_shows_the_old_tokens():
    rig = Rig(3)
    old = list(rig.tokens["0"])
    cut = rig.blocked_cut()
    rig.capture.release("0")
    rig.begin("0", 1)
    rig.sink.release()
    assert cut.result()[1] == ["saved"]
    assert rig.restored() == {"0": old}
    assert rig.cut() == ([[2]], ["saved"])
    assert rig.restored() == rig.tokens != {"0": old[:1]}


def test_finishing_without_a_token_writes_an_empty_record():
    rig = Rig(2)
    rig.cut()
    rig.capture.finish("0", "stop")
    assert rig.cut() == ([[0]], ["saved"])
    assert rig.prefixes()["0"].finish_reason == "stop"


def test_a_cut_is_one_instant_across_its_batches():
    rig = Rig(2, 2, batch_size=1)
    before = rig.capture.prefix("1")
    cut = rig.blocked_cut()
    rig.capture.append("1", [1, 2, 3], [0, 0, 0], 5, {"routes": [1]}, "stop", {"reward": 1})
    rig.sink.release()
    assert cut.result() == ([[3], [3]], ["saved", "saved"])
    assert rig.prefixes()["1"] == before


def test_the_inventory_is_answered_exactly():
    rig = Rig(2, 3)
    assert rig.cut(calls=["0", "ghost", "0"])[0] == [[3]]
    assert rig.receipt.acks == {"0": Ack("saved", 2, None), "ghost": Ack("failed", 0, "unknown_call")}
    assert rig.cut() == ([[4]], ["saved", "saved"])


def test_ctrl_c_propagates_and_the_next_cut_saves_everything():
    rig = Rig(2, 3, 4, batch_size=1)
    rig.sink.inject(None, "hang")
    spawn(lambda: (rig.sink.wait_until_blocked(), _thread.interrupt_main()))
    with pytest.raises(KeyboardInterrupt):
        rig.cut(timeout=None)
    assert rig.cut() == ([[5], [4]], ["saved"] * 3)  # The call whose put still hangs goes last.
    assert rig.restored() == rig.tokens
    rig.sink.release()


def test_an_interrupt_raised_by_the_sink_propagates():
    def interrupted(batch):
        raise KeyboardInterrupt

    rig = Rig(2, retries=3)
    rig.sink.put = interrupted
    with pytest.raises(KeyboardInterrupt):
        rig.cut()
    del rig.sink.put
    assert rig.cut() == ([[3]], ["saved"])


def test_no_more_than_max_in_flight_puts_run_at_once():
    rig = Rig(*[1] * 5, batch_size=1, max_in_flight=3)
    rig.sink.inject(*["land_late"] * 3)
    cut = spawn(rig.cut)
    rig.sink.wait_until_blocked(3)
    time.sleep(0.05)
    assert len(rig.sink.puts) == 3
    rig.sink.release()
    assert cut.result()[1] == ["saved"] * 5


def test_abandoned_puts_have_a_cap():
    rig = Rig(2, max_abandoned=2)
    rig.sink.inject("hang", "hang")
    for blocked in (1, 2):
        while len(rig.sink.puts) < blocked:
            rig.cut(timeout=0.05)
    assert rig.cut(timeout=0.05) == ([], ["failed"])
    rig.sink.release()
    assert rig.cut() == ([[3]], ["saved"])


def test_a_cut_behind_another_keeps_its_own_deadline():
    rig = Rig(2)
    first = rig.blocked_cut()
    assert rig.capture.cut(timeout=0.01).acks == {"0": Ack("failed", 0, "deadline")}
    rig.sink.release()
    assert first.result() == ([[3]], ["saved"])


def test_a_hanging_put_does_not_hold_up_the_exit():
    program = """
import threading, rl_checkpoint as rl
sink, started = rl.open_sink("memory://"), threading.Event()
sink.put = lambda batch: (started.set(), threading.Event().wait())
capture = rl.Capture(sink, rl.SaveConfig(stream_every=0.01))
capture.begin("a", [1])
started.wait()
print(capture.cut(timeout=0.05).acks["a"].reason)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "deadline\n"


def test_acut_leaves_the_event_loop_free_and_cancelling_it_rolls_back():
    rig = Rig(2)
    rig.sink.inject("hang")

    async def main():
        cut = asyncio.create_task(rig.capture.acut(timeout=None))
        await asyncio.to_thread(rig.sink.wait_until_blocked)
        cut.cancel()
        return await rig.capture.acut()

    assert asyncio.run(main()).acks == {"0": Ack("saved", 2, None)}
    assert rig.sink.fired == ["hang"]
    rig.sink.release()


def test_a_cut_that_is_not_whole_warns_once_with_counts(caplog):
    rig = Rig(2, 2, 2, batch_size=1)
    rig.sink.inject(None, "raise_before")
    rig.cut()
    (warning,) = caplog.messages
    assert "1 saved, 0 behind, 2 failed (sink_error: 2)" in warning
    metrics = rig.capture.metrics()
    assert [metrics[name] for name in ("failures/sink_error", "tokens_saved", "unsaved_tokens")] == [2, 2, 4]


def test_threads_that_append_during_cuts_lose_and_double_nothing():
    rig = Rig(batch_size=2, max_in_flight=3)
    stop = threading.Event()

    def decode(call_id):
        rig.capture.begin(call_id, [1])
        token = 0
        while not stop.is_set() and token < 200_000:
            rig.capture.append(call_id, [token], [-token])
            rig.capture.append_step([call_id], [token + 1], [-token - 1])
            rig.capture.append_step([call_id], [token + 2], [-token - 2])
            rig.capture.append(call_id, [token + 3], [-token - 3], columns={"seen": [token + 4]})
            token += 4

    decoders = [spawn(decode, call_id) for call_id in "abc"]
    for _ in range(15):
        rig.cut()
        for prefix in rig.prefixes().values():
            count = len(prefix.token_ids)
            assert prefix.token_ids.tolist() == (-prefix.logprobs).tolist() == list(range(count))
            assert list(prefix.columns.get("seen", [])) == list(range(4, count + 1, 4))
    stop.set()
    assert [decoder.result() for decoder in decoders] == [None] * 3
