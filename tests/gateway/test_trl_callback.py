"""The callback's reports, from a stand-in for `GRPOTrainer`. `tests/trl_env` runs TRL's real trainers."""

import asyncio
import json
import urllib.request
from types import SimpleNamespace

import pytest
import torch
from gateways import COMPLETIONS, body_for

from rl_checkpoint.errors import CheckpointError, InvalidValueError
from rl_checkpoint.trainers import trl_gateway
from rl_checkpoint.trainers.trl_gateway import GatewayCallback

pytestmark = pytest.mark.anyio


class Trainer:
    use_vllm, vllm_mode = True, "server"
    accelerator = SimpleNamespace(is_main_process=True, num_processes=1)
    model = SimpleNamespace(name_or_path="m", named_parameters=lambda: [("w", torch.ones(2))], training=True)

    def __init__(self, root, step=0, learning_rate=0.1):
        settings = {"learning_rate": learning_rate}
        self.args = SimpleNamespace(lr_scheduler_type="linear", to_dict=lambda: settings)
        self.state = SimpleNamespace(global_step=step, stateful_callbacks={})
        client = SimpleNamespace(base_url=root, _post=self._post)
        self.vllm_generation = SimpleNamespace(vllm_client=client, generate=lambda: client._post(root))
        self.callback_handler = SimpleNamespace(callbacks=[])
        self.callback = GatewayCallback(self)
        self.callback.on_train_begin(None, self.state, None)

    def train(self):
        pass

    def _post(self, root):
        with urllib.request.urlopen(root + COMPLETIONS, json.dumps(body_for(COMPLETIONS)).encode()) as reply:
            return json.load(reply)

    async def generate(self):
        return (await asyncio.to_thread(self.vllm_generation.generate))["rl_checkpoint"][0]


async def test_a_resumed_trainer_gets_its_untrained_call_and_never_a_trained_one(world):
    gateway = await world.gateway(await world.server())
    trainer = Trainer(gateway.root)
    trained = await trainer.generate()
    trainer.state.global_step = 1
    await asyncio.to_thread(trainer.callback.on_save, None, trainer.state, None)
    untrained = await trainer.generate()

    resumed = Trainer(gateway.root, step=1)
    first, second = await resumed.generate(), await resumed.generate()
    assert (first["call_id"], first["reused_tokens"]) == (untrained["call_id"], 8)
    assert second["call_id"] != trained["call_id"] and not second["reused_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(("learning_rate", "reused"), [(0.1, [8, 8, 8]), (0.2, [8, 0, 0])])
async def test_a_resumed_trainer_catches_up_unless_its_settings_have_changed(world, learning_rate, reused):
    gateway = await world.gateway(await world.server())
    for trainer in (Trainer(gateway.root), Trainer(gateway.root, learning_rate=learning_rate)):
        notes = []
        for trainer.state.global_step in range(3):
            await gateway.update(trainer.state.global_step)
            notes.append(await trainer.generate())
    assert [note["reused_tokens"] for note in notes] == reused


async def test_the_url_of_a_bare_server_is_an_error(world):
    with pytest.raises(CheckpointError, match="is no gateway"):
        await Trainer((await world.server()).root).generate()


@pytest.mark.parametrize("is_catching_up", [False, True])
def test_a_first_group_that_waits_for_a_lost_step_does_not_hold_up_the_next(monkeypatch, is_catching_up):
    class Loop:
        """As TRL's own does, it starts one group, and no other until that is scored."""

        _tokens_per_rollout, started = 0, 0

        def _fits_token_allowance(self):
            return not self.started

    now = [100.0]
    monkeypatch.setattr(trl_gateway, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(trl_gateway.signal, "signal", lambda *_: None)
    loop = trl_gateway._reporting_loop(Loop, None, is_catching_up)
    for now[0] in (100, 101, 103, 104):
        loop.started += loop._fits_token_allowance()
    assert loop.started == 1 + is_catching_up


def test_a_callback_that_was_not_added_is_an_error():
    with pytest.raises(InvalidValueError, match="add_callback"):
        Trainer("http://127.0.0.1:1").train()
