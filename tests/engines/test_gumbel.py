import math
from types import SimpleNamespace

import pytest
import torch
import xxhash
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.gumbel import gumbel_noise, sample_step

CPU = torch.device("cpu")
MIXED = [
    {"temperature": 0},
    {"seed": 1, "top_k": 7, "top_p": 0.8, "temperature": 0.7},
    {"seed": 2, "top_p": 0.9, "repetition_penalty": 1.3},
    {"seed": 3, "presence_penalty": 1.0, "frequency_penalty": 0.5, "top_k": 900},
]


def draw(ids=(0,), turn_start=1, position=0, min_tokens=0, call_id="c", **sampling):
    fields = {"ids": list(ids), "turn_start": turn_start, "position": position, "min_tokens": min_tokens}
    return SimpleNamespace(call_id=call_id, sampling=Sampling(**sampling), end_token_ids={2}, **fields)


def processed(logits, **fields):
    """The log-probs that a token is drawn from."""
    one = draw(logprobs_mode="processed", top_logprobs=len(logits), **fields)
    columns = sample_step(logits[None], [one]).columns[0]
    logprobs = torch.full((len(logits) + 1,), -math.inf)
    logprobs[columns["top_token_ids"][0]] = torch.from_numpy(columns["top_logprobs"][0])
    return logprobs[:-1]


def mixed_batch(size, settings=MIXED, vocabulary=1000):
    generator = torch.Generator().manual_seed(0)
    draws = [
        draw(range(row % 9 + 2), position=row, min_tokens=row % 2, call_id=f"c{row}", **settings[row % 4])
        for row in range(size)
    ]
    logits = torch.randn(size, vocabulary, generator=generator) * 3
    logits[:, :10] += 6  # The penalties and `min_tokens` concern these tokens.
    return logits, draws


def test_the_noise_is_splitmix64_of_its_key():
    """Stored calls go on with this noise, so it must not change between releases."""
    key = xxhash.xxh3_64_intdigest((5).to_bytes(8, "little") + b"p/0", 7)
    expected = []
    for token in range(64):
        z = (key + token * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(-math.log(-math.log1p(-z / 2**64)))
    noise = gumbel_noise([draw(), draw(seed=7, call_id="p/0", position=5)], 64, CPU)
    assert noise[1].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_batch_draws_the_tokens_that_release_0_1_0_drew_one_at_a_time():
    released = [
        393, 472, 4, 8, 835, 6, 6, 809, 3, 6, 952, 88, 0, 550, 291, 470, 326, 5, 0, 4, 4, 770, 895, 264, 2,
        569, 456, 9, 9, 166, 572, 473, 1, 4, 218, 0, 885, 4, 555, 907, 2, 946, 489, 126, 5, 1, 9, 7,
    ]  # fmt: skip
    assert sample_step(*mixed_batch(48)).token_ids == released


def test_each_part_of_the_key_gives_independent_noise():
    noise = gumbel_noise([draw(), draw(seed=1), draw(call_id="b"), draw(position=1)], 50_000, CPU)
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert noise.mean().item() == pytest.approx(0.5772, abs=0.01)


def test_draws_follow_the_tempered_distribution():
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, -math.inf])
    step = sample_step(logits.expand(4000, -1), [draw(position=at, temperature=2) for at in range(4000)])
    shares = torch.bincount(torch.tensor(step.token_ids), minlength=5) / 4000
    assert shares.tolist() == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.025)
    assert shares[4] == 0


@pytest.mark.parametrize(
    ("min_p", "top_k", "top_p"),
    [(0, 5, 1.0), (0, 0, 0.3), (0, 0, 0.95), (0, 50, 0.8), (0, 9999, 1e-9), (0.1, 0, 1.0), (0.01, 900, 0.9)],
)
def test_truncation_keeps_what_transformers_keeps(min_p, top_k, top_p):
    logits = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    expected = logits[None] / 0.7
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 4000), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    settings = {"min_p": min_p, "top_k": top_k, "top_p": top_p, "temperature": 0.7}
    torch.testing.assert_close(processed(logits, **settings), expected[0].log_softmax(0))
    columns = sample_step(logits[None], [draw(sampling_mask=True, **settings)]).columns[0]
    assert columns["sampling_mask_ids"].tolist() == expected[0].isfinite().nonzero()[:, 0].tolist()
    assert columns["sampling_mask_sizes"].tolist() == [expected.isfinite().sum()]


def test_bias_and_penalties():
    logits = torch.tensor([2.0, -2.0, 1.0, 1.0])
    seen = {"ids": [0, 1, 1, 3], "turn_start": 1, "temperature": 0}
    biased = logits + torch.tensor([0, 3, 0, 0])
    expected = RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([seen["ids"]]), biased[None])[0]
    given = processed(logits, **seen, repetition_penalty=2, logit_bias={1: 3})
    torch.testing.assert_close(given, expected.log_softmax(0))
    given = processed(logits, **seen, presence_penalty=0.5, frequency_penalty=1)
    torch.testing.assert_close(given, torch.tensor([2.0, -4.5, 1.0, -0.5]).log_softmax(0))


def test_min_tokens_bars_the_end_token_and_leaves_the_logits_alone():
    logits = torch.tensor([[0.0, 1.0, 9.0]])
    assert sample_step(logits, [draw(min_tokens=1, top_k=1)]).token_ids == [1]
    assert sample_step(logits, [draw(temperature=1e-300)]).token_ids == [2]


EVERYTHING = [
    MIXED[0] | {"logit_bias": {3: 2.0}, "top_logprobs": 2},
    MIXED[1] | {"sampling_mask": True, "logprobs_mode": "processed", "top_logprobs": 9},
    MIXED[2] | {"min_p": 0.01, "logprobs_mode": "tempered", "sampling_mask": True},
    MIXED[3],
]


def test_a_row_gets_in_a_batch_what_it_gets_alone():
    logits, draws = mixed_batch(24, EVERYTHING)
    together = sample_step(logits, draws)
    for row, one in enumerate(draws):
        alone = sample_step(logits[row, None], [one])
        assert (alone.token_ids[0], alone.logprobs[0]) == (together.token_ids[row], together.logprobs[row])
        mine, theirs = alone.columns.get(0, {}), together.columns.get(row, {})
        assert {k: v.tolist() for k, v in mine.items()} == {k: v.tolist() for k, v in theirs.items()}


def test_the_number_of_tensor_operations_does_not_depend_on_the_batch():
    class Counter(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.operations += 1
            return function(*args, **kwargs or {})

    counts = set()
    for size in (4, 32, 256):
        batch = mixed_batch(size, EVERYTHING)
        with Counter() as counter:
            sample_step(*batch)
        counts.add(counter.operations)
    assert len(counts) == 1 and 0 < counts.pop() < 200
