import multiprocessing
import pickle

import pytest
from workload import grow, kept, lengths

from rl_checkpoint import Checkpointer, FencedError, StorageError, config, open_sink
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.store.manifest_log import WritableLog


def names(url, folder):
    return open_folder(url).child(folder).names()


def started(url, **arguments):
    run = Checkpointer(url, **arguments)
    capture = run.capture("w")
    grow(capture, "a", 5)
    return run, capture


def test_save_retain_and_restore(url):
    with Checkpointer(url, keep=2) as run:
        assert run.restore() is None
        capture = run.capture("w")
        for step in range(1, 6):
            grow(capture, f"call{step}", step)
            run.save(step, [capture], state={"step": step})
            capture.release(f"call{step}")
    assert kept(url) == {4: {"call4": 4}, 5: {"call5": 5}}
    assert [len(names(url, folder)) for folder in ("manifests", "state", "batches")] == [2, 2, 2]
    with Checkpointer(url + "/") as run:
        last = run.restore([run.capture("w")])
        assert (last.step, last.state, lengths(last.prefixes)) == (5, {"step": 5}, {"call5": 5})


def test_a_newer_writer_fences_the_older(url):
    old, capture = started(url)
    old.save(1, [capture])
    new = Checkpointer(url)
    with pytest.raises(FencedError):
        old.save(2, [capture])
    assert new.restore([new.capture("w")]).step == 1 and kept(url) == {1: {"a": 5}}


def test_the_commit_itself_is_fenced(url, monkeypatch):
    old, capture = started(url)
    commit, rivals = WritableLog.commit, []

    def open_a_rival_first(log, manifest):
        rivals.append(Checkpointer(url))
        return commit(log, manifest)

    monkeypatch.setattr(WritableLog, "commit", open_a_rival_first)
    with pytest.raises(FencedError):
        old.save(1, [capture])
    assert rivals[-1].restore() is None


def test_an_empty_prefix_is_no_store(url):
    Checkpointer(f"{url}/run10").close()
    with pytest.raises(StorageError, match="there is no store"):
        Checkpointer(f"{url}/run1", read_only=True)
    assert Checkpointer(f"{url}/run10", read_only=True).restore() is None


@pytest.mark.parametrize("action", ["drop reply", "reset", 409, 503])
@pytest.mark.parametrize("number", [1, 2], ids=["opening", "commit"])
def test_a_troubled_create_is_one_success(url, proxy, action, number):
    fault = proxy.inject(action, "PUT", f"manifests/{number:012d}", times=2)
    run, capture = started(url)
    assert run.save(1, [capture]).step == 1
    assert fault.fired == 2 and names(url, "manifests") == ["000000000001", "000000000002"]
    assert kept(url) == {1: {"a": 5}}


@pytest.mark.parametrize("action", ["reset", 409, 503])
def test_lasting_trouble_is_no_fence(url, proxy, action):
    run, capture = started(url)
    fault = proxy.inject(action, "PUT", "manifests/")
    with pytest.raises(StorageError):
        run.save(1, [capture])
    assert fault.fired
    proxy.faults.clear()
    run.save(2, [capture])
    assert kept(url) == {2: {"a": 5}}


def test_an_outage_is_not_an_empty_store(url, proxy):
    run, capture = started(url)
    run.save(1, [capture])
    for folder in ("manifests", "batches"):
        reader, fault = Checkpointer(url, read_only=True), proxy.inject(503, "GET", folder)
        with pytest.raises(StorageError):
            reader.restore()
        assert fault.fired
        proxy.faults.clear()


def test_a_server_that_ignores_conditions_is_refused(url, proxy, tmp_path):
    fault = proxy.inject("ignore condition", "PUT")
    with pytest.raises(StorageError, match="ignores If-None-Match"):
        Checkpointer(url)
    assert fault.fired and not open_folder(url).exists()
    run, capture = started(tmp_path, sink=open_sink(url))
    run.save(1, [capture])
    assert kept(tmp_path, sink=open_sink(url)) == {1: {"a": 5}}


def test_a_server_that_refuses_conditions_still_serves_as_a_sink(url, proxy, tmp_path):
    fault = proxy.inject(501, "PUT", times=config.CLOUD_BACKOFF.retries + 1)
    run, capture = started(tmp_path, sink=open_sink(url))
    run.save(1, [capture])
    assert fault.fired == fault.times and capture.metrics()["put_errors"] == 0
    assert kept(tmp_path, sink=open_sink(url)) == {1: {"a": 5}}


def work(spec, results):
    capture = spec.open()
    grow(capture, "a", 7)
    receipt = capture.cut()
    results.put((receipt.complete, str(receipt)))


def in_process(method, spec):
    context = multiprocessing.get_context(method)
    results = context.Queue()
    worker = context.Process(target=work, args=(spec, results))
    worker.start()
    try:
        return results.get(timeout=60)
    finally:
        worker.kill()
        worker.join()


def test_a_spec_opens_in_another_process_and_holds_no_secret(url, minio):
    run = Checkpointer(url)
    spec = run.capture_spec("far")
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert minio.environment[variable].encode() not in pickle.dumps(spec)
    assert in_process("spawn", spec)[0]
    assert lengths(run.recover("far", [run.capture("near")], calls=["a"]).prefixes) == {"a": 7}


def test_a_fork_gets_an_error_and_no_hang(url):
    run, capture = started(url)
    complete, text = in_process("fork", run.capture_spec("far"))
    assert not complete and "forked" in text
    run.save(1, [capture])
    assert kept(url) == {1: {"a": 5}}
