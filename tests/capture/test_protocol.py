"""The races of the save loop, each as a list of events. There is no thread, clock or sink here."""

from rl_checkpoint import Ack, Receipt, SaveConfig
from rl_checkpoint.capture.call_table import CallTable
from rl_checkpoint.capture.inputs import Addition
from rl_checkpoint.capture.protocol import Round, RoundKind, SaveProtocol
from rl_checkpoint.format.prefix import StoredBatch
from rl_checkpoint.format.receipt import NO_LIMIT
from rl_checkpoint.format.records import CallHead


class Script:
    """Calls with two tokens each. `puts` has every put that was asked for, by sequence number."""

    def __init__(self, call_ids="a", **config):
        self.calls, self.puts, self.now = CallTable(), [], 0.0
        self.protocol = SaveProtocol(self.calls, SaveConfig(**{"retries": 0} | config), "", "0-0-0-0")
        for call_id in call_ids:
            self.calls.begin(call_id, CallHead(b"", NO_LIMIT, b"\x80", b"\x80"), {})
            self.grow(call_id, 2)

    def grow(self, call_id, count):
        self.calls.add(call_id, Addition(bytes(4 * count), bytes(4 * count)))

    def _note(self, puts):
        self.puts += puts
        return ["".join(put.records.call_ids) for put in puts]

    def begin(self, kind=RoundKind.CUT, timeout=10, **arguments):
        round_ = Round(kind, self.now + timeout, **arguments)
        self.started = self._note(self.protocol.request(round_, self.now))
        return round_

    def wait(self, seconds):
        self.now += seconds
        return self._note(self.protocol.tick(self.now))

    def land(self, sequence):
        put = self.puts[sequence]
        return self._note(
            self.protocol.landed(put, StoredBatch(put.key, 0, int(put.records.sizes.sum())), self.now)
        )

    def fail(self, sequence):
        return self._note(self.protocol.failed(self.puts[sequence], "refused", self.now))

    def play(self, round_, refused=""):
        """End each put of the round in turn, refusing those that hold one of these calls."""
        while not round_.over:
            put = min((put for put in self.protocol.running if put.round is round_), key=lambda put: put.key)
            is_bad = any(call_id in refused for call_id in put.records.call_ids)
            (self.fail if is_bad else self.land)(put.sequence)
        return acks(round_)

    def durable(self):
        return acks(self.begin(timeout=0))

    def ready_to_rewrite(self):
        """Leave call "a" alone in a batch that is otherwise dead, with one new token."""
        self.grow("b", 10_000)
        self.play(self.begin())
        self.calls.release("b")
        self.grow("a", 1)


def acks(round_):
    assert round_.over
    return {call_id: (ack.status, ack.tokens) for call_id, ack in Receipt(round_.receipt).acks.items()}


def test_a_second_cut_waits_for_its_turn_and_then_takes_its_snapshot():
    script = Script()
    first, second = script.begin(), script.begin()
    script.grow("a", 1)
    assert script.land(0) == ["a"] and acks(first) == {"a": ("saved", 2)} and not second.over
    assert script.play(second) == {"a": ("saved", 3)}


def test_a_cut_that_never_gets_its_turn_answers_at_its_own_deadline():
    script = Script()
    first, second = script.begin(), script.begin(timeout=1)
    assert script.wait(1) == [] and acks(second) == {"a": ("failed", 0)} and not first.over
    assert second.receipt.mark == 0  # So no sweep takes the first cut's batch.


def test_a_background_save_gives_way_to_a_cut_and_its_put_still_counts():
    script = Script()
    stream, cut = script.begin(RoundKind.STREAM), script.begin()
    assert stream.over and not stream.complete and script.started == ["a"]
    script.land(0)
    assert acks(cut) == {"a": ("saved", 2)} and cut.receipt.keys == [script.puts[0].key]


def test_a_cut_goes_before_a_background_save_that_was_waiting():
    script = Script()
    script.begin()
    stream, cut = script.begin(RoundKind.STREAM), script.begin()
    script.grow("a", 1)
    script.land(0)
    assert script.puts[1].round is cut and not stream.over


def test_a_put_that_lands_after_the_deadline_is_not_in_that_receipt_but_in_the_next():
    script = Script()
    cut = script.begin()
    script.now = 10
    script.land(0)
    assert (acks(cut), script.durable()) == ({"a": ("failed", 0)}, {"a": ("saved", 2)})


def test_a_cancelled_cut_starts_no_more_puts():
    script = Script("ab", batch_size=1, max_in_flight=1)
    cut = script.begin()
    assert script.protocol.cancel(cut, 0) == [] and cut.over and script.land(0) == []


def test_a_late_put_that_lands_after_a_newer_one_moves_no_mark():
    script = Script()
    script.begin()
    script.wait(10)
    script.grow("a", 1)
    cut = script.begin()
    script.land(1)
    assert not script.protocol.counts(script.puts[0]) and cut.receipt.mark == 2
    script.land(0)
    assert script.durable() == {"a": ("saved", 3)}


def test_a_newer_put_that_lands_after_a_late_one_replaces_it_in_the_chain():
    script = Script()
    script.begin()
    script.wait(10)
    script.grow("a", 1)
    cut = script.begin()
    script.land(0), script.land(1)
    assert acks(cut) == {"a": ("saved", 3)} and cut.receipt.keys == [script.puts[1].key]
    assert script.protocol.counters["tokens_saved"] == 3


def test_a_late_put_keeps_the_batch_that_it_builds_on_even_if_no_mark_names_that():
    script = Script()
    for sequence in range(3):
        script.begin()
        script.wait(10)
        script.grow("a", 1)
        if sequence == 1:
            script.land(0)  # So put 2 builds on put 0, and put 1 does not.
    script.land(1)
    receipt = script.begin(timeout=0).receipt
    assert (receipt.mark, receipt.keys) == (2, [put.key for put in script.puts[:2]])
    script.land(2)
    receipt = script.begin(timeout=0).receipt
    assert (receipt.tokens[0], receipt.keys) == (4, [put.key for put in script.puts[::2]])


def test_late_puts_are_repeated_one_record_first_and_after_the_other_calls():
    script = Script("abcdefg")
    script.begin(call_ids="abcdef")
    script.wait(10)
    script.begin()
    assert [script.started, *map(script.land, (1, 2, 3))] == [["g", "a"], [], ["bc"], ["def"]]


def test_late_puts_take_up_slots_but_never_the_last_one():
    script = Script("abcdef", batch_size=1, max_in_flight=2)
    script.begin()
    script.wait(10)
    script.begin()
    assert (script.started, script.land(2)) == (["c"], ["d", "e"])


def test_calls_that_a_round_had_no_time_for_go_first_in_the_next():
    script = Script("abc", batch_size=1, max_in_flight=1)
    script.begin()
    script.land(0)
    script.wait(10)
    script.land(1)
    script.grow("a", 1), script.grow("b", 1)
    script.begin()
    assert script.started == ["c"]


def test_a_status_abandons_late_puts():
    script = Script()
    script.begin(RoundKind.STREAM)
    status = script.begin(RoundKind.STATUS)
    script.land(0)
    assert status.receipt.mark == 1 and script.durable() == {"a": ("failed", 0)}


def test_a_retry_has_a_new_key_and_a_longer_pause_each_time():
    script = Script(retries=2)
    cut = script.begin()
    assert [script.fail(sequence) for sequence in range(3)] == [["a"], ["a"], []]
    assert len({put.key for put in script.puts}) == 3 and [put.pause for put in script.puts] == [
        0,
        0.02,
        0.04,
    ]
    assert Receipt(cut.receipt).acks == {"a": Ack("failed", 0, "sink_error")}


def test_a_late_put_that_fails_is_not_retried():
    script = Script(retries=2)
    script.begin()
    script.wait(10)
    assert script.fail(0) == [] and not script.protocol.running


def test_a_refused_record_is_isolated_in_the_third_round_and_then_costs_one_put():
    script = Script("abcde")
    rounds = [script.play(script.begin(), refused="b") for _ in range(3)]
    assert [sum(status == "saved" for status, _ in found.values()) for found in rounds] == [0, 0, 4]
    script.grow("a", 1)
    before = len(script.puts)
    assert script.play(script.begin(), refused="b")["a"] == ("saved", 3) and len(script.puts) - before == 2


def test_calls_beside_a_refused_one_are_saved_though_every_put_ends_after_its_round():
    script = Script(call_ids := "abcdefghijklmnop")
    for _ in range(20):
        script.begin()
        script.wait(10)
        for put in sorted(script.protocol.running, key=lambda put: put.key):
            is_bad = "c" in put.records.call_ids
            (script.fail if is_bad else script.land)(put.sequence)
        for call_id in call_ids:
            script.grow(call_id, 1)
    assert [call_id for call_id, (_, tokens) in script.durable().items() if tokens != 21] == ["c"]


def test_a_sink_that_is_down_costs_at_most_four_more_puts_a_round():
    script = Script("abcdefghijklmnop")
    for _ in range(20):
        before = len(script.puts)
        script.play(script.begin(), refused="abcdefghijklmnop")
        assert len(script.puts) - before <= 5
    assert set(script.play(script.begin()).values()) == {("saved", 2)}


def test_a_rewind_leaves_the_old_chain_until_the_new_one_is_durable():
    script = Script()
    script.play(script.begin())
    script.calls.rewind("a", 1, {}, b"\x80")
    assert script.play(script.begin(), refused="a") == {"a": ("behind", 2)}
    cut = script.begin()
    assert script.play(cut) == {"a": ("saved", 1)} and cut.receipt.keys == [script.puts[2].key]


def test_a_put_that_lands_after_its_call_was_rewound_twice_is_what_stands():
    script = Script()
    cut = script.begin()
    script.calls.rewind("a", 1, {}, b"\x80"), script.calls.rewind("a", 0, {}, b"\x80")
    assert (script.play(cut), script.durable()) == ({"a": ("saved", 2)}, {"a": ("behind", 2)})


def test_a_lost_batch_is_written_again_and_no_late_put_builds_on_it():
    script = Script()
    script.play(script.begin())
    script.grow("a", 1)
    script.begin()
    script.wait(10)
    cut = script.begin(lost=[script.puts[0].key])
    script.land(1)
    assert script.play(cut, refused="a") == {"a": ("failed", 0)} and cut.carried == ["a"]


def test_a_rewrite_gets_half_of_the_time_that_is_left_and_is_then_abandoned():
    script = Script("ab")
    script.ready_to_rewrite()
    cut = script.begin()
    assert script.land(1) == ["a"] and script.wait(4.9) == [] and not cut.over
    script.wait(0.1)
    assert acks(cut) == {"a": ("saved", 3)} and cut.complete and not script.protocol.counts(script.puts[2])


def test_a_rewrite_gives_way_to_the_next_cut():
    script = Script("ab")
    script.ready_to_rewrite()
    first = script.begin()
    script.land(1)
    assert acks(script.begin()) == acks(first) == {"a": ("saved", 3)}


def test_background_saves_leave_half_of_the_allowance_for_hanging_puts_to_cuts():
    script = Script(max_abandoned=4)
    started = []
    for kind in [RoundKind.STREAM] * 3 + [RoundKind.CUT] * 3:
        script.begin(kind)
        started.append(len(script.started))
        script.wait(10)
    assert started == [1, 1, 0, 1, 1, 0]
