"""How often opening and saving wait for the server. Requests that are under way together count once."""

import pytest
from workload import grow, kept

from rl_checkpoint import Checkpointer, FencedError, StorageError, open_sink
from rl_checkpoint.checkpoint.checkpointer import wait_for_sweep
from rl_checkpoint.checkpoint.hooks import start_over
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.store import history
from rl_checkpoint.store.layout import Store

KEEPS = pytest.mark.parametrize("keep", [1, pytest.param(60, marks=pytest.mark.slow)])
ENTRIES = pytest.mark.parametrize("entries", [1, 40])

SURVEY = {"LIST manifests": 1, "LIST id": 1, "PUT manifests": 1}
"""The put is the probe of `If-None-Match`."""
CUT = {"LIST manifests": 1, "PUT batches": 1}
CREATE = {"PUT manifests": 1}
CONFIRM = {"LIST manifests": 1, "PUT id": 1, "PUT history": 1}


def state_of(entries):
    return {f"entry{number}": number for number in range(entries)}


def filled(url, keep, **arguments):
    """A run that keeps as many steps as it may, the last of which is 99."""
    run = Checkpointer(url, keep=keep, **arguments)
    capture = run.capture("w")
    grow(capture, "a", 5)
    for step in range(100 - keep, 100):
        run.save(step, [capture])
    wait_for_sweep(run)
    return run, capture


def save_in(proxy, rounds, run, capture, entries):
    grow(capture, "b", 2)
    proxy.in_rounds(rounds, lambda: run.save(100, [capture], state=state_of(entries)))
    run.close()


def assert_saved(url, keep, entries):
    with Checkpointer(url, read_only=True) as reader:
        last = reader.restore()
        assert reader.steps() == list(range(101 - keep, 101))
    assert last.state == state_of(entries) and len(last.prefixes["b"].token_ids) == 2


@pytest.mark.parametrize("outside", [False, True], ids=["own sink", "outside sink"])
def test_a_new_store_opens_in_four(url, proxy, outside):
    signs_of_use = {"GET id": 1, "LIST state": 1, "LIST batches": 1}
    rounds = [SURVEY, signs_of_use | {"PUT manifests": 1}, CREATE, {"PUT id": 3 + outside}]
    sink = open_sink("memory://") if outside else None
    assert proxy.in_rounds(rounds, lambda: Checkpointer(url, sink=sink)).restore() is None


@KEEPS
def test_a_used_store_opens_in_three(url, proxy, keep):
    filled(url, keep)[0].close()
    run = proxy.in_rounds([SURVEY, CREATE, {"LIST id": 1}], lambda: Checkpointer(url, keep=keep))
    assert len(run.steps()) == keep


@KEEPS
@ENTRIES
def test_a_save_takes_four(url, proxy, keep, entries):
    save_in(proxy, [CUT, {"PUT state": entries}, CREATE, CONFIRM], *filled(url, keep), entries)
    assert_saved(url, keep, entries)


@KEEPS
@ENTRIES
@pytest.mark.parametrize("restores", [True, False], ids=["restored", "started over"])
def test_the_first_save_after_a_restart_takes_four(url, proxy, keep, entries, restores):
    filled(url, keep)[0].close()
    run = Checkpointer(url, keep=keep)
    capture = run.capture("w")
    first, second = CUT, {"PUT state": entries, "GET manifests": max(keep - 1, 1)}
    if restores:
        run.restore([capture])
    else:
        start_over(run, 0, None)
        first, second = first | {"GET manifests": 1}, second | {"LIST history": 1}
    save_in(proxy, [first, second, CREATE, CONFIRM], run, capture, entries)
    assert_saved(url, keep, entries)


def test_a_save_that_copies_from_memory_takes_four(url, proxy):
    rounds = [{"LIST manifests": 1, "LIST batches": 1}, {"PUT batches": 1, "PUT state": 2}, CREATE, CONFIRM]
    save_in(proxy, rounds, *filled(url, 2, sink=open_sink("memory://")), 2)
    assert_saved(url, 2, 2)


def test_a_save_that_trims_the_history_takes_four(url, proxy, monkeypatch):
    monkeypatch.setattr(history, "HISTORY_EVENTS", 2)
    save_in(proxy, [CUT, {"PUT state": 1}, CREATE, CONFIRM | {"POST": 1}], *filled(url, 2), 1)
    assert [event["step"] for event in history.read_history(Store(url))] == [99, 100]


def test_a_fenced_save_sends_no_state(url, proxy):
    old, capture = filled(url, 1)
    Checkpointer(url).close()
    with pytest.raises(FencedError):
        proxy.in_rounds([{"LIST manifests": 1}], lambda: old.save(100, [capture], state=state_of(2)))
    assert not open_folder(url).child("state").names()


def test_a_save_that_is_fenced_in_its_last_round_leaves_no_event_and_no_harm(url, monkeypatch):
    old, capture = filled(url, 1)
    folder = type(open_folder(url))
    create, created = folder.create, []

    def stall_until_the_number_is_swept(*arguments):
        monkeypatch.setattr(folder, "create", create)
        with Checkpointer(url, keep=1) as new:
            start_over(new, 0, None)
            for step in (1, 2, 3):
                new.save(step)
        created.append(create(*arguments))
        return created[0]

    monkeypatch.setattr(folder, "create", stall_until_the_number_is_swept)
    with pytest.raises(FencedError):
        old.save(100, [capture])
    assert created == [True] and kept(url) == {3: {}}
    assert [event["step"] for event in history.read_history(Store(url))] == [99, 1, 2, 3]


def test_one_refused_entry_fails_the_save_and_the_others_are_swept(url, proxy):
    run, capture = filled(url, 1)
    fault = proxy.inject(403, "PUT", "state/", times=1)
    with pytest.raises(StorageError, match="Injected"):
        run.save(100, [capture], state=state_of(40))
    run.close()
    assert fault.fired and kept(url) == {99: {"a": 5}} and not open_folder(url).child("state").names()
