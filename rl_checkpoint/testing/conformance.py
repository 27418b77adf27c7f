"""`SinkConformance`: the pytest suite that every sink must pass, the library's own and a user's alike.

The suite checks the contract of `Sink`. It cannot tell whether a put would survive a power cut.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from rl_checkpoint import Batch, Capture, SaveConfig, Sink, restore
from rl_checkpoint.testing.faults import FaultySink
from rl_checkpoint.testing.machine import run_state_machine


def sample_batches(count: int, tokens: int = 3) -> list[Batch]:
    """Returns `count` real batches with different keys. Each holds one call with that many `tokens`."""
    recorder = FaultySink()
    capture = Capture(recorder, SaveConfig(batch_size=1))
    rng = np.random.default_rng(0)
    for number in range(count):  # The ids are ones that a sink could mistake for paths.
        capture.begin(f"é/../{number}", [number])
        capture.append(f"é/../{number}", rng.integers(0, 2**32, tokens), rng.random(tokens))
    capture.cut(timeout=None)
    return recorder.puts


def _is_absent(sink: Sink, key: str) -> bool:
    try:
        sink.get(key)
    except KeyError:
        return True
    return False


def _sorted_keys(sink: Sink) -> list[str]:
    return sorted(sink.keys())


class SinkConformance:
    """The tests of a sink. Derive a class whose name starts with `Test`, and define `make_sink`."""

    machine_runs = 10
    """How many random jobs `test_the_state_machine` plays. A subclass may change this."""

    def make_sink(self, tmp_path: Path) -> Sink:
        """Makes the sink under test. Each test calls this at least once.

        Args:
            tmp_path: An empty directory, in case the sink needs one.

        Returns:
            A new, empty sink.

        Raises:
            NotImplementedError: The subclass has not defined this method.
        """
        raise NotImplementedError("define make_sink(self, tmp_path)")

    def test_a_new_sink_is_empty(self, tmp_path: Path) -> None:
        """A new sink lists no keys, and `get` raises `KeyError`."""
        sink = self.make_sink(tmp_path)
        assert _sorted_keys(sink) == [], "a new sink must list no keys"
        assert _is_absent(sink, sample_batches(1)[0].key), "get of an absent key must raise KeyError"

    def test_a_batch_comes_back_bit_for_bit(self, tmp_path: Path) -> None:
        """`get` returns what was put, more than once, for batches from no tokens up to 12 MB."""
        sink = self.make_sink(tmp_path)
        for batch in (*sample_batches(2, tokens=0), *sample_batches(2), *sample_batches(1, tokens=1_500_000)):
            sink.put(batch)
            for _ in range(2):
                found = sink.get(batch.key)
                assert isinstance(found, Batch), "get must return a Batch: see Batch.from_bytes"
                assert found.to_bytes() == batch.to_bytes(), "get must return what was put, each time"

    def test_keys_lists_each_batch_once(self, tmp_path: Path) -> None:
        """`keys` lists every key that was put, with no repeats."""
        sink = self.make_sink(tmp_path)
        batches = sample_batches(20)
        for batch in batches:
            sink.put(batch)
        assert _sorted_keys(sink) == sorted(batch.key for batch in batches), (
            "keys must list just what was put"
        )

    def test_delete_removes_just_its_keys(self, tmp_path: Path) -> None:
        """`delete` leaves other keys alone, and accepts keys that are absent."""
        sink = self.make_sink(tmp_path)
        (kept, gone, also_gone, never_put) = sample_batches(4)
        for batch in (kept, gone, also_gone):
            sink.put(batch)
        sink.delete([])
        sink.delete([gone.key, never_put.key, also_gone.key])
        sink.delete([gone.key])
        assert _sorted_keys(sink) == [kept.key], "delete must remove its keys, and pass over absent ones"
        assert _is_absent(sink, gone.key), "get of a deleted key must raise KeyError"
        assert sink.get(kept.key) == kept, "delete must leave other batches as they are"

    def test_a_deleted_key_never_shows_another_batch(self, tmp_path: Path) -> None:
        """A sink that reuses a deleted batch's space does not serve the new batch under the old key."""
        sink = self.make_sink(tmp_path)
        (first, second) = sample_batches(2)
        sink.put(first)
        sink.delete([first.key])
        sink.put(second)
        assert _is_absent(sink, first.key), "a deleted key must stay absent when its room is used again"

    def test_it_is_safe_from_many_threads(self, tmp_path: Path) -> None:
        """Concurrent calls lose nothing, and a batch is visible as soon as its `put` returns."""
        sink = self.make_sink(tmp_path)
        batches = sample_batches(32, tokens=5_000)
        to_delete = {batch.key for batch in batches[::2]}

        def use(batch: Batch) -> None:
            sink.put(batch)
            assert batch.key in _sorted_keys(sink), "a key must be listed as soon as its put returns"
            assert sink.get(batch.key) == batch, "a batch must be whole as soon as its put returns"
            if batch.key in to_delete:
                sink.delete([batch.key])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(use, batches))
        assert _sorted_keys(sink) == sorted(batch.key for batch in batches[1::2]), (
            "concurrent use lost or kept a key"
        )

    def test_cuts_restore_exactly(self, tmp_path: Path) -> None:
        """Calls that a capture has saved in several cuts come back exactly, special floats included."""
        sink = self.make_sink(tmp_path)
        capture = Capture(sink, SaveConfig(batch_size=4))
        ids = [str(number) for number in range(10)]
        for call_id in ids:
            capture.begin(call_id, [1, 2])
        for logprob in (-np.inf, np.nan, -0.0):
            capture.append_step(
                ids, range(10), [logprob] * 10, columns={"routes": np.ones((10, 3), np.uint8)}
            )
            receipt = capture.cut()
            assert receipt.complete, f"the cut must save every call: {receipt}"
        expected = {call_id: capture.prefix(call_id) for call_id in ids}
        assert restore(sink, receipt).prefixes == expected, "restore must give back what was captured"

    def test_the_state_machine(self, tmp_path: Path) -> None:
        """Random jobs with faults and restarts keep every guarantee on this sink."""
        tally = run_state_machine(
            lambda: self.make_sink(Path(mkdtemp(dir=tmp_path))), runs=self.machine_runs, steps=20
        )
        assert tally["steps"] >= self.machine_runs, "the state machine did not run"
