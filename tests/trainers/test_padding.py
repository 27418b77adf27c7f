import pytest

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.trainers import padded_batch


def test_every_tensor_lines_up_with_the_ids():
    capture = Capture(open_sink("memory://"))
    capture.begin("tool", [1, 2])
    capture.append("tool", [2**32 - 1], [-0.5], policy_version=3)
    capture.append_context("tool", [4])
    capture.append("tool", [5], [-0.25], policy_version=4)
    capture.begin("unstarted", [6])
    batch = padded_batch({call_id: capture.prefix(call_id) for call_id in capture.calls()}, pad_id=9)
    assert {name: tensor.tolist() for name, tensor in batch._asdict().items()} == {
        "input_ids": [[1, 2, 2**32 - 1, 4, 5], [6, 9, 9, 9, 9]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 0, 0, 0, 0]],
        "loss_mask": [[False, False, True, False, True], [False] * 5],
        "logprobs": [[0, 0, -0.5, 0, -0.25], [0] * 5],
        "policy_versions": [[-1, -1, 3, 3, 4], [-1] * 5],
    }


def test_no_prefixes_give_an_empty_batch_and_other_things_are_refused():
    assert padded_batch([]).input_ids.shape == (0, 0)
    with pytest.raises(TypeError, match="list of Prefixes"):
        padded_batch(["a call id"])
