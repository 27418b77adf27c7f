"""Bytes that are not JSON. msgspec's error for them is a ValueError only in its newer releases."""

import pytest

from rl_checkpoint.errors import TransientError
from rl_checkpoint.wire.client import _event, json_object

pytestmark = pytest.mark.parametrize("data", [b"{", b"<html>", b"7", b'{"a": "\xff"}'])


def test_a_body_is_no_object(data):
    assert json_object(data) is None


def test_an_upstreams_event_is_a_fault_that_is_retried(data):
    with pytest.raises(TransientError, match="not a JSON object"):
        _event(data)
