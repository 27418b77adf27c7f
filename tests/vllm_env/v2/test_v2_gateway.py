"""The gateway on the V2 runner: seeds, expert routes, masks and versions, across cuts and weight updates."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import real_engines
import torch
import v2_setup
from real_engines import assert_alike, until_generated

TOKENS = "/inference/v1/generate"
PROMPT = [10, 20, 30]
PARAMS = {"max_tokens": 40, "seed": 7, "top_k": 20, "ignore_eos": True, "logprobs": 2}
BODIES = {
    TOKENS: {"model": "tiny", "token_ids": PROMPT, "sampling_params": PARAMS},
    "/v1/completions": PARAMS
    | {"model": "tiny", "prompt": PROMPT, "return_token_ids": True, "return_tokens_as_token_ids": True},
}


@pytest.fixture(scope="module")
def root(model):
    settings = v2_setup.ENGINES["plain"] | v2_setup.ENGINES["masks"]
    with v2_setup.serve(model, enable_scale_out=True, **settings) as root:
        yield root


@pytest.fixture
def gateway(root, tmp_path):
    with real_engines.gateway(tmp_path, [root]) as gateway:
        yield gateway


def ask(root, path):
    return json.loads(real_engines.post(root + path, BODIES[path]))


@pytest.mark.parametrize("path", BODIES)
def test_a_retry_ends_with_the_tokens_routes_and_masks_of_an_uninterrupted_call(root, gateway, path):
    expected = ask(root, path)
    assert expected["choices"][0]["routed_experts"]
    body = json.dumps(BODIES[path] | {"stream": True}).encode()
    request = urllib.request.Request(gateway + path, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request):
        until_generated(gateway, 3)
    got = ask(gateway, path)
    assert 0 < got["rl_checkpoint"][0]["reused_tokens"] < 40
    assert_alike(got, expected)


def test_each_token_has_the_version_and_the_label_of_the_weights_that_drew_it(gateway, models, weights):
    def update(version):
        reload = {"method": "reload_weights", "kwargs": {"weights_path": weights[version]}}
        real_engines.post(f"{gateway}/pause?mode=keep", {})
        real_engines.post(f"{gateway}/collective_rpc", reload)
        real_engines.post(f"{gateway}/update_weight_version", {"new_version": f"step-{version}"})
        real_engines.post(f"{gateway}/reset_prefix_cache", {})
        real_engines.post(f"{gateway}/resume", {})

    update(0)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask, gateway, TOKENS)
        until_generated(gateway, 3)
        update(1)
    (choice,), (note,) = running.result()["choices"], running.result()["rl_checkpoint"]
    cut = note["versions"][0]["end"]
    spans = [{"start": 0, "end": cut}, {"start": cut, "end": 40}]
    assert note["versions"] == [span | {"version": at + 1} for at, span in enumerate(spans)]
    assert choice["weight_versions"] == [span | {"version": f"step-{at}"} for at, span in enumerate(spans)]
    ids = torch.tensor([PROMPT + choice["token_ids"][:-1]])
    logits = [model(ids).logits[0, len(PROMPT) - 1 :] for model in models]
    for at, (entry, mask) in enumerate(
        zip(choice["logprobs"]["content"], choice["sampling_mask"], strict=True)
    ):
        kept = logits[at >= cut][at].topk(20)
        assert sorted(mask) == sorted(kept.indices.tolist())
        expected = kept.values.log_softmax(0)[kept.indices == choice["token_ids"][at]]
        np.testing.assert_allclose(entry["logprob"], expected.item(), atol=2e-3)
