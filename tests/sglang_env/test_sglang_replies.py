"""The differential test on real SGLang, with both of its forms of a stream."""

import pytest
import reciter
import sglang_setup
from differential import assert_same_replies
from sglang_cases import SGLangDraws

SERVER = {
    "context-length": 1024,
    "enable-return-routed-experts": None,
    "disable-radix-cache": True,
    "served-model-name": "reciter",
}


@pytest.mark.parametrize(
    ("seeds", "settings"),
    [
        (range(140), {}),
        (
            range(140, 240),
            {"incremental-streaming-output": True, "preferred-sampling-params": '{"stop": ["b"]}'},
        ),
    ],
)
def test_replies_are_the_servers(tmp_path, seeds, settings):
    cases = [
        SGLangDraws(seed, tokenizer).case() for tokenizer in [reciter.make_tokenizer()] for seed in seeds
    ]
    with sglang_setup.serve(reciter.make_model(tmp_path / "model"), SERVER | settings) as server:
        seen = assert_same_replies(server, tmp_path / "store", cases, is_cumulative=not settings)
    assert seen["continuations"] > len(cases) / 5 and seen["continued"] > seen["whole"] > 0
