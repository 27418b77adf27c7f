"""A forked child has a copy of every capture, and would write under the same keys as its parent."""

import multiprocessing
import sys

import pytest
from format.frames import opened, sealed
from waiting import STUCK_TIMEOUT
from workload import grow, kept, lengths

from rl_checkpoint import Batch, Capture, Checkpointer, CheckpointError, SaveConfig, open_sink, restore

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Child:
    """Forks at once, and does its work when asked."""

    def __init__(self, work):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._run, args=(work, theirs), daemon=True)
        self._process.start()

    @staticmethod
    def _run(work, pipe):
        pipe.recv()
        try:
            work()
        except Exception as error:
            pipe.send(error)
            sys.exit()
        pipe.send(None)

    def error(self):
        self._pipe.send("go")
        try:
            assert self._pipe.poll(STUCK_TIMEOUT), "the child hangs"
            return self._pipe.recv()
        finally:
            self._process.kill()
            self._process.join()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(error):
    assert isinstance(error, CheckpointError) and "fork" in str(error), error


def test_a_child_cannot_cut_over_what_its_parent_has_saved(tmp_path):
    sink = open_sink(tmp_path)
    capture = Capture(sink)
    grow(capture, "a", 3)
    child = Child(capture.cut)
    grow(capture, "a", 4)
    receipt = capture.cut()
    error, restored = child.error(), restore(sink, receipt)
    assert not restored.problems and lengths(restored.prefixes) == {"a": 7}
    assert_refused(error)


USES = {
    "cut": lambda run, capture: capture.cut(),
    "save": lambda run, capture: run.save(9, [capture]),
    "save of nothing": lambda run, capture: run.save(9),
    "restore": lambda run, capture: run.restore([run.capture_spec("new").open()], step=1),
    "recover": lambda run, capture: run.recover("w", [], calls=[]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_child_cannot_write_to_its_parents_run(tmp_path, use):
    with Checkpointer(tmp_path, keep=1) as run:
        capture = run.capture("w")
        grow(capture, "a", 3)
        run.save(1, [capture])
        grow(capture, "a", 1)
        assert_refused(Child(lambda: use(run, capture)).error())
        run.save(2, [capture])
    assert kept(tmp_path) == {2: {"a": 4}}


def test_a_child_that_leaves_its_parents_with_block_neither_hangs_nor_writes(tmp_path):
    with Checkpointer(tmp_path, keep=1, config=SaveConfig(stream_every=3_600)) as run:
        capture = run.capture("w")
        for step in range(3):
            grow(capture, "a", 1)
            run.save(step, [capture])
        child = Child(run.close)
    before, error = files(tmp_path), child.error()
    assert files(tmp_path) == before
    if error is not None:
        assert_refused(error)


def test_a_child_may_open_a_capture_of_its_own(tmp_path):
    def work():
        own = spec.open()
        grow(own, "b", 5)
        assert own.cut().complete

    with Checkpointer(tmp_path) as run:
        capture, spec = run.capture("parent"), run.capture_spec("child")
        grow(capture, "a", 3)
        run.save(1, [capture])
        assert Child(work).error() is None
        assert lengths(run.recover("child", [capture], calls=["b"]).prefixes) == {"b": 5}


@pytest.mark.parametrize("kind", ["directory", "memory"])
def test_a_put_never_replaces_a_key_and_may_be_repeated(tmp_path, kind):
    sink = open_sink(tmp_path if kind == "directory" else "memory://")
    capture = Capture(sink)
    capture.begin("a", [1])
    capture.append("a", [0x01020304], [0.0])
    capture.cut()
    (key,) = sink.keys()
    first = sink.get(key)
    magic, header, body = opened(first.to_bytes())
    other = Batch.from_bytes(sealed(magic, header, body.replace(b"\4\3\2\1", b"\5\3\2\1"), version=2))
    assert other.key == key and other.to_bytes() != first.to_bytes()
    with pytest.raises(CheckpointError):
        sink.put(other)
    sink.put(first)
    assert sink.get(key).to_bytes() == first.to_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ([key] if kind == "directory" else [])
