import pytest
from damage import Known, look, offered, open_run

from rl_checkpoint import UNCHANGED, Checkpointer, DamagedError
from rl_checkpoint.checkpoint.hooks import start_over


def test_a_step_that_shares_a_damaged_state_file_is_not_offered(tmp_path):
    with open_run(tmp_path) as run:
        run.save(1, state={"model": 1})
        run.save(2, state={"model": UNCHANGED})
    (shared,) = (tmp_path / "state").iterdir()
    shared.write_bytes(shared.read_bytes()[:-1])
    with pytest.raises(DamagedError) as caught:
        look(tmp_path)
    assert offered(caught.value) == []


def test_a_step_that_is_offered_after_damaged_state_restores(tmp_path):
    with Checkpointer(tmp_path, keep=1) as run:
        run.save(1)
        run.save(2, state={"model": 1})
    next((tmp_path / "state").iterdir()).write_bytes(b"")
    with pytest.raises(DamagedError) as caught:
        look(tmp_path)
    assert [look(tmp_path, step).step for step in offered(caught.value)] == offered(caught.value)


def test_an_opening_in_place_of_the_newest_manifest_is_damage(tmp_path):
    known = Known.build(tmp_path)
    newest = known.manifest_path(tmp_path, 4)
    newest.write_bytes(sorted(newest.parent.iterdir())[-2].read_bytes())
    with pytest.raises(DamagedError):
        look(tmp_path)


def test_old_batches_are_swept_after_the_id_is_lost(tmp_path):
    Known.build(tmp_path)
    for path in (tmp_path / "id").iterdir():
        path.unlink()
    with open_run(tmp_path) as run:
        start_over(run, 0, None)
        for step in (5, 6, 7):
            run.save(step)
    assert list((tmp_path / "batches").iterdir()) == []
