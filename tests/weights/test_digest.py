"""Stores hold digests, so each is held to the value that released code gave for the same weights."""

from types import SimpleNamespace

import pytest
import torch

from rl_checkpoint.trainers import trl, trl_gateway
from rl_checkpoint.weights.digest import model_digest


@pytest.fixture
def model():
    model = torch.nn.Module()
    model.name_or_path = "m"
    model.a = torch.nn.Parameter(torch.arange(2000.0).reshape(40, 50).T)
    model.lora_A = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    model.s = torch.nn.Parameter(torch.tensor(2.0))
    model.register_buffer("b", torch.arange(3))
    return model


def test_the_digest_of_generate_is_unchanged(model):
    assert model_digest(model, b"words") == "9946d438776a6f71"


def test_the_digest_of_a_trl_rollout_is_unchanged(model):
    trainer = SimpleNamespace(model=model, accelerator=SimpleNamespace(unwrap_model=lambda model: model))
    assert trl._digest(trainer) == "5c6011f733c78e18067d55dcef50c2be"


def test_the_name_of_the_first_weights_at_the_gateway_is_unchanged(model):
    assert trl_gateway._first_weights_name(model) == "fe1c4639702d8a228f29749654f6587e"
