import subprocess
import sys

import pytest
from tiny_llama import A, B, sentencepiece_tokenizer

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.engines.model_facts import ModelFacts, decoder, text_after
from rl_checkpoint.engines.resume import TurnRequest
from rl_checkpoint.errors import CheckpointError

EOS = 256


def decode(ids):
    """A token is a byte, so every character can be cut."""
    return bytes(token for token in ids if token != EOS).decode(errors="replace")


BYTES = ModelFacts(eos_token_ids=frozenset([EOS]), context_length=100, vocab_size=257, decode=decode)


def request(*parts, prompt=b"Q:", limit=None, finish=None, facts=BYTES, **sampling):
    """`parts` are generated tokens and context in turn."""
    capture = Capture(open_sink("memory://"))
    capture.begin("c", list(prompt), max_new_tokens=limit, sampling=sampling)
    for number, part in enumerate(parts):
        if number % 2:
            capture.append_context("c", list(part))
        elif part:
            capture.append("c", list(part), [-1.0] * len(part))
    if finish:
        capture.finish("c", finish)
    return TurnRequest(capture.prefix("c"), facts)


def ends(script, **options):
    """Where `script` ends, for a cut at each token up to there."""
    found = set()
    for cut in range(len(script) + 1):
        resumed = request(script[:cut], **options)
        while resumed.finish_reason is None:
            resumed.advance(script[resumed.position])
        found.add((resumed.position, resumed.finish_reason))
        if resumed.position == cut:
            return found
    raise AssertionError("it never ended")


def test_the_budget_counts_the_prefix():
    assert request(b"12345", limit=8).max_tokens == 3
    assert request(b"12345678", limit=8).finish_reason == "length"
    assert request(b"12345", facts=ModelFacts()).max_tokens is None


def test_the_context_limits_the_budget():
    assert request(b"12345", prompt=b"x" * 93, limit=8).max_tokens == 2
    assert request(prompt=b"x" * 100).finish_reason == "length"


def test_min_tokens_is_less_the_prefix_and_within_the_budget():
    assert request(b"123", min_tokens=5).min_tokens == 2
    assert request(b"123456", min_tokens=5).min_tokens == 0
    assert request(b"123", min_tokens=9, limit=4).min_tokens == 1


def test_a_finished_call_keeps_its_reason():
    assert request(b"12", limit=2, finish="tool").finish_reason == "tool"


def test_a_prefix_that_ends_in_an_end_token_is_finished():
    assert request([1, EOS], limit=2).finish_reason == "stop"
    assert request([1, 9], stop_token_ids=[9]).finish_reason == "stop"
    assert request([1, EOS], ignore_eos=True).finish_reason is None
    assert request(prompt=[1, EOS]).finish_reason is None


@pytest.mark.parametrize(
    ("text", "stop", "min_tokens", "end"),
    [
        ("a long way before 42</answer> and on", "</answer>", 0, (29, "stop")),
        ("42</ans is not it, and it goes on and on", "</answer>", 0, (32, "length")),
        ("😀😀😀😀é😁 and on", "é😁", 0, (22, "stop")),
        ("x.y.z.w", ".", 2, (4, "stop")),
        ("aaaaaaa", "aa", 3, (4, "stop")),
    ],
)
def test_a_stop_string_ends_at_one_token_wherever_the_cut(text, stop, min_tokens, end):
    assert ends(text.encode(), stop=[stop], min_tokens=min_tokens, limit=32) == {end}


def test_a_prefix_captured_past_its_stop_string_is_finished():
    assert request(b"42</answer> and much more after it", stop=["</answer>"]).finish_reason == "stop"


def test_a_stop_string_does_not_match_in_the_prompt():
    assert request(prompt=b"end with </ans", stop=["</answer>", "end"]).advance(ord("w")) is None
    assert request(b"wer>", prompt=b"</ans", stop=["</answer>"]).finish_reason is None


def test_a_stop_string_sees_the_space_that_sentencepiece_drops_at_the_start():
    facts = ModelFacts(decode=decoder(sentencepiece_tokenizer()))
    assert facts.decode([B, B]) == "b b" and text_after(facts.decode, [A], [B, B]) == " b b"
    assert ends([B, B], prompt=[A], stop=[" b"], facts=facts) == {(1, "stop")}


def test_text_after_half_a_character_is_decoded_alone():
    assert text_after(decode, "é".encode()[:1], b"\xa9ok") == "\ufffdok"


def test_context_starts_a_new_turn():
    turn = request([*b"<call>", EOS], b"<call> result <ca", b"ll>", stop=["<call>"], min_tokens=5, limit=20)
    assert (turn.finish_reason, turn.min_tokens, turn.max_tokens, turn.position) == (None, 2, 10, 27)
    assert request(b"a", [1, EOS]).finish_reason is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": "json"}, "unknown sampling setting 'grammar'"),
        ({"prompt": [300]}, "token id 300 is outside"),
        ({"stop_token_ids": [300]}, "token id 300 is outside"),
        ({"logit_bias": {300: 1}}, "token id 300 is outside"),
        ({"top_logprobs": 300}, "top_logprobs is above"),
        ({"stop": ["x"], "facts": ModelFacts()}, "stop strings need a tokenizer"),
    ],
)
def test_what_cannot_be_continued_is_refused(options, cause):
    with pytest.raises(CheckpointError, match=f"call 'c': {cause}"):
        request(**options)


def test_the_rule_needs_no_torch():
    code = "import sys, rl_checkpoint.engines.resume; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
