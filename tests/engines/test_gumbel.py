import math
from types import SimpleNamespace

import pytest
import torch
import xxhash
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.gumbel import gumbel_noise, scores

CPU = torch.device("cpu")


def draw(ids=(0,), turn_start=1, position=0, min_tokens=0, **sampling):
    fields = {"ids": list(ids), "turn_start": turn_start, "position": position, "min_tokens": min_tokens}
    return SimpleNamespace(call_id="c", sampling=Sampling(**sampling), end_token_ids={2}, **fields)


def test_the_noise_is_splitmix64_of_its_key():
    """Stored calls go on with this noise, so it must not change between releases."""
    key = xxhash.xxh3_64_intdigest((5).to_bytes(8, "little") + b"p/0", 7)
    expected = []
    for token in range(64):
        z = (key + token * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(-math.log(-math.log1p(-z / 2**64)))
    assert gumbel_noise(7, "p/0", 5, 64, CPU).tolist() == pytest.approx(expected, abs=1e-4)


def test_each_part_of_the_key_gives_independent_noise():
    keys = [(0, "a", 0), (1, "a", 0), (0, "b", 0), (0, "a", 1)]
    noise = torch.stack([gumbel_noise(*key, 50_000, CPU) for key in keys])
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert noise.mean().item() == pytest.approx(0.5772, abs=0.01)


def test_draws_follow_the_tempered_distribution():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, -math.inf])
    draws = torch.stack([scores(logits, draw(position=at, temperature=2)).argmax() for at in range(4000)])
    shares = torch.bincount(draws, minlength=5) / len(draws)
    assert shares.tolist() == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.025)
    assert shares[4] == 0


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.3), (0, 0.95), (50, 0.8), (9999, 1e-9)])
def test_top_k_and_top_p_keep_what_transformers_keeps(top_k, top_p):
    logits = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 4000)(None, logits[None] / 0.7))[0]
    kept = scores(logits, draw(top_k=top_k, top_p=top_p, temperature=0.7)).isfinite()
    assert torch.equal(kept, expected.isfinite())


def test_penalties():
    logits = torch.tensor([2.0, -2.0, 1.0, 1.0])
    seen = {"ids": [0, 1, 1, 3], "turn_start": 1, "temperature": 0}
    expected = RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([seen["ids"]]), logits[None].clone())[0]
    assert torch.equal(scores(logits, draw(**seen, repetition_penalty=2)), expected)
    penalised = scores(logits, draw(**seen, presence_penalty=0.5, frequency_penalty=1))
    assert penalised.tolist() == [2.0, -4.5, 1.0, -0.5]


def test_min_tokens_bars_the_end_token_and_leaves_the_logits_alone():
    logits = torch.tensor([0.0, 1.0, 9.0])
    assert scores(logits, draw(min_tokens=1, top_k=1)).argmax() == 1
    assert scores(logits, draw(temperature=1e-300)).argmax() == 2
