import random
import shutil
from collections import Counter
from itertools import cycle, islice, product

import pytest
from damage import HARMS, KINDS, Known, files_by_kind, harm, look, offered, open_run, restored

from rl_checkpoint import Capture, DamagedError, StorageError, open_sink, restore
from rl_checkpoint.testing import FaultySink, ManualClock

both_ways = pytest.mark.parametrize("read_only", [True, False])


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    known = Known.build(tmp_path_factory.mktemp("known") / "store")
    assert known.manifests[4].table.depths.max() >= 3 and list(known.manifests[4].steps) == [2, 3, 4]
    return known


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_damaged_store_gives_exact_data_a_named_problem_or_an_error(known, tmp_path, rounds):
    tally = Counter()
    for seed, (kind, how) in enumerate(islice(cycle(product(KINDS, HARMS)), rounds(100, 1000))):
        draw, store = random.Random(seed), known.copy(tmp_path / "store")
        if draw.random() < 0.5:
            open_run(store).close()  # A restart that saved nothing leaves its opening on top.
        files = files_by_kind(store)
        path = draw.choice([files[kind][-1], draw.choice(files[kind])])
        others = [other for kin in files.values() for other in kin if other.read_bytes() != path.read_bytes()]
        other = draw.choice(draw.choice([[one for one in files[kind] if one in others] or others, others]))
        harmed = harm(path, how, other, draw)
        assert path.name in harmed
        (outcome,) = {known.judge(store, harmed, read_only) for read_only in (True, False)}
        tally[kind, outcome] += 1
        shutil.rmtree(store)
    print(*sorted(tally.items()), sep="\n")
    assert {("batch", "named problem"), ("manifest", "error"), ("state", "error"), ("id", "exact")} <= {
        *tally
    }


@both_ways
@pytest.mark.parametrize("how", ["flip", "truncate", "zero"])
def test_a_damaged_newest_manifest_names_the_steps_that_restore(known, tmp_path, how, read_only):
    store = known.copy(tmp_path / "store")
    newest = known.manifest_path(store, 4)
    harmed = harm(newest, how, newest, random.Random(0))
    with open_run(store, read_only=read_only) as run:
        with pytest.raises(DamagedError, match=newest.name) as caught:
            restored(run, read_only)
        assert offered(caught.value) == run.steps() == [2, 3]
    assert known.judge(store, harmed, read_only) == "error"


def test_a_save_does_not_paper_over_a_damaged_newest_manifest(known, tmp_path):
    store = known.copy(tmp_path / "store")
    known.manifest_path(store, 4).write_bytes(b"")
    with open_run(store) as run, pytest.raises(DamagedError, match="can still be restored"):
        run.save(5)
    known.check(look(store, 3), 3, set())


@both_ways
@pytest.mark.parametrize("lost", ["manifests", "manifests/*"])
def test_a_store_without_its_manifests_is_not_taken_for_empty(known, tmp_path, lost, read_only):
    store = known.copy(tmp_path / "store")
    for path in list(store.glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(DamagedError, match="missing"), open_run(store, read_only=read_only) as run:
        restored(run, read_only)


def test_a_sink_that_is_down_is_not_taken_for_damage():
    sink = FaultySink()
    capture = Capture(sink)
    capture.begin("a", [1])
    receipt = capture.cut()
    sink.down = True
    with pytest.raises(StorageError, match="the sink is down"):
        restore(sink, receipt, clock=ManualClock())
    sink.down = False
    assert restore(sink, receipt).prefixes == {"a": capture.prefix("a")}


@both_ways
def test_a_run_whose_sink_is_down_raises_and_restores_once_it_is_up(tmp_path, read_only):
    sink = FaultySink(open_sink(tmp_path / "sink"))
    with open_run(tmp_path / "store", sink=sink) as run:
        capture = run.capture("old")
        capture.begin("a", [1])
        run.save(1, [capture])
        expected = {"a": capture.prefix("a")}
    with open_run(tmp_path / "store", sink=sink, read_only=read_only) as run:
        captures = [] if read_only else [run.capture("new")]
        sink.down = True
        with pytest.raises(StorageError, match="the sink is down"):
            run.restore(captures)
        sink.down = False
        last = run.restore(captures)
        assert (last.prefixes, last.problems) == (expected, {})


@both_ways
@pytest.mark.parametrize("folder", ["batches", "state", "manifests"])
def test_a_folder_that_goes_away_under_an_open_run_raises(known, tmp_path, folder, read_only):
    store = known.copy(tmp_path / "store")
    with open_run(store, read_only=read_only) as run:
        (store / folder).rename(tmp_path / "away")
        with pytest.raises(DamagedError if folder == "manifests" and read_only else StorageError):
            restored(run, read_only)
        (tmp_path / "away").rename(store / folder)
    known.check(look(store), 4, set())
