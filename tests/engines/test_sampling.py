import math

import pytest

from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import CheckpointError


def test_settings_survive_their_dict():
    sampling = Sampling(seed=2**64 - 1, temperature=1, stop="</a>", stop_token_ids=[7], min_tokens=3)
    assert sampling.to_dict()["stop"] == ["</a>"]
    assert Sampling.from_dict(sampling.to_dict()) == sampling
    assert Sampling.from_dict(None) == Sampling.from_dict({"seed": None}) == Sampling()


def test_top_k_of_minus_1_is_off_and_a_bias_may_come_from_json():
    assert Sampling(top_k=-1, logit_bias={}) == Sampling()
    assert Sampling.from_dict({"logit_bias": {"7": -1}}).to_dict()["logit_bias"] == {7: -1.0}


def test_the_dict_of_released_settings_is_as_it_was_stored():
    """`generate`, TRL and verl reuse a saved call only if its dict equals the one that they make now."""
    assert Sampling().to_dict() == {
        "seed": 0,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "min_tokens": 0,
        "stop": [],
        "stop_token_ids": [],
        "ignore_eos": False,
        "structured_outputs": None,
    }


def test_an_unknown_key_is_refused_with_the_nearest():
    with pytest.raises(CheckpointError, match="'temprature'; did you mean 'temperature'"):
        Sampling.from_dict({"temprature": 0.5})
    with pytest.raises(CheckpointError, match="'grammar'; the settings are seed"):
        Sampling.from_dict({"grammar": "json"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", -1),
        ("seed", 1.5),
        ("temperature", math.nan),
        ("temperature", "1"),
        ("top_k", True),
        ("top_p", 0),
        ("repetition_penalty", 0),
        ("presence_penalty", math.inf),
        ("min_tokens", -1),
        ("stop", [""]),
        ("stop", ["\ufffd"]),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("stop_token_ids", [-3]),
        ("ignore_eos", "no"),
        ("top_k", -2),
        ("min_p", 1.5),
        ("logit_bias", [3]),
        ("logit_bias", {3: -math.inf}),
        ("logit_bias", {"the": 1}),
        ("logit_bias", dict.fromkeys(range(1025), 1)),
        ("logprobs_mode", "raw_logits"),
        ("top_logprobs", -1),
        ("sampling_mask", True),
        ("structured_outputs", "json"),
        ("structured_outputs", {"json": {}, "regex": "a"}),
        ("structured_outputs", {"choice": {"a"}}),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(CheckpointError, match=name):
        Sampling.from_dict({name: value})


@pytest.mark.parametrize("value", [10**400, -(10**400), 10**5000], ids=["1e400", "-1e400", "1e5000"])
@pytest.mark.parametrize(
    "name", [name for name, v in Sampling().to_dict().items() if type(v) in (int, float)]
)
def test_a_number_too_large_for_a_float_is_named_in_a_short_message(name, value):
    with pytest.raises(CheckpointError, match=f"^{name} must be .{{,100}}$"):
        Sampling(**{name: value})
