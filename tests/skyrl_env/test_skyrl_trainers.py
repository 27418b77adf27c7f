"""SkyRL's two trainers with the callback, on real vLLM. A kill takes the trainer and the gateway."""

import json
import time
from contextlib import ExitStack

import pytest
import real_engines
import skyrl_job
from own_clients import make_model, own_addresses, until_restorable, vllm_with_stand_ins
from real_engines import Servers, status
from skyrl_job import BATCH, GROUP, SAVE_EVERY, STEPS

STOPS_IN = SAVE_EVERY + 3
ASYNCHRONOUS = {
    "trainer.fully_async.enabled": True,
    "trainer.fully_async.max_staleness_steps": 1,
    "trainer.fully_async.num_parallel_generation_workers": 2 * BATCH,
    "trainer.algorithm.policy_loss_type": "rollout_is",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [make_model(tmp_path_factory.mktemp("model"), step) for step in range(STEPS + 1)]


@pytest.fixture(scope="module")
def servers(models):
    with Servers(lambda: vllm_with_stand_ins(models[0])) as servers:
        yield servers


@pytest.fixture
def run(servers, models, tmp_path):
    def run(settings, stops_in=None, *, kills_server=False):
        """Returns the samples of each step that was trained, and the gateway's last status."""
        for name in ("stopped", "batches"):
            (tmp_path / name).unlink(missing_ok=True)
        with ExitStack() as stack:
            roots = servers.roots or servers.start({})
            gateway = stack.enter_context(real_engines.gateway(tmp_path / "store", roots))
            job = {"folder": str(tmp_path), "models": models, "stops_in": stops_in, "settings": settings}
            job |= {"root": gateway, "addresses": own_addresses(gateway)}
            trainer = stack.enter_context(real_engines.python(skyrl_job.__file__, json.dumps(job)))
            while trainer.poll() is None and not (tmp_path / "stopped").exists():
                time.sleep(0.05)
            assert trainer.poll() == (None if stops_in else 0)
            until_restorable(gateway)
            last = status(gateway)
        if kills_server:
            servers.kill(*roots)
        return dict(map(json.loads, (tmp_path / "batches").read_text().splitlines())), last

    return run


def samples_of(batches, steps):
    return [tuple(sample) for step in steps for sample in batches[step]]


def test_the_synchronous_trainer_trains_its_unsaved_steps_on_the_same_batches(run):
    first, killed = run({}, STOPS_IN, kills_server=True)
    assert (killed["saved_step"], killed["step"]) == (SAVE_EVERY, STOPS_IN - 1)
    # The evaluation on resume is one that the first run did not have, and the run's name is of no account.
    second, last = run({"trainer.run_name": "second"})
    assert list(second) == list(range(SAVE_EVERY + 1, STEPS + 1))
    assert all(second[step] == first[step] for step in range(SAVE_EVERY + 1, STOPS_IN))
    assert last["catch_up_tokens"] and not (last["catch_up_steps_left"] or last["catch_up_tokens_dropped"])
    # The batch that was being trained comes back too, and so do the two calls of a lost evaluation.
    assert last["counts"]["calls"]["replay"] == (STOPS_IN - SAVE_EVERY) * BATCH * GROUP + 2
    assert set(last["counts"]["requests"]) == {"continued"}


def test_another_learning_rate_gets_only_the_batch_of_the_saved_weights(run):
    first, _ = run({}, STOPS_IN)
    second, last = run({"trainer.policy.optimizer_config.lr": 0.5})
    assert second[SAVE_EVERY + 1] == first[SAVE_EVERY + 1]
    assert last["counts"]["calls"]["replay"] == BATCH * GROUP and not last["catch_up_tokens"]


def test_a_checkpoint_whose_save_was_not_reported_replays_nothing(run, tmp_path):
    run({}, STOPS_IN)
    (tmp_path / f"checkpoints/global_step_{SAVE_EVERY}/rl_checkpoint.json").write_text("")
    _, last = run({})
    assert "replay" not in last["counts"]["calls"]


def test_the_asynchronous_trainer_catches_up_and_trains_no_sample_twice(run):
    first, killed = run(ASYNCHRONOUS, STOPS_IN, kills_server=True)
    assert (killed["saved_step"], killed["step"]) == (SAVE_EVERY, STOPS_IN - 1)
    second, last = run(ASYNCHRONOUS)
    kept, again = samples_of(first, range(1, SAVE_EVERY + 1)), samples_of(second, second)
    assert len(set(kept + again)) == STEPS * BATCH * GROUP
    assert set(samples_of(first, range(SAVE_EVERY + 1, STOPS_IN))) <= set(again)
    assert last["catch_up_tokens"] and not (last["catch_up_steps_left"] or last["catch_up_tokens_dropped"])
    assert last["step"] == last["saved_step"] == STEPS
