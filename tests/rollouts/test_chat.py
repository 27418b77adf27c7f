"""Chat turns with a real renderer and tokenizer. Replies are scripted, in ids that no encoding gives."""

from functools import partial

import pytest
from manual import function_in_the_manual
from renderers import DefaultRenderer, Qwen3Renderer
from scripted import ScriptedEngine
from transformers import AutoTokenizer

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.engines.driver import Delta
from rl_checkpoint.rollouts import EpisodeError, RolloutPool, RolloutWorker

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", unk_token=None)
    tokenizer.add_tokens(
        [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]
    )
    return tokenizer


def play_once(store, tokenizer, renderer, replies):
    class Reciting(ScriptedEngine):
        async def stream(self, submission):
            ids = replies.pop(0)
            yield Delta([*ids, 5, 6], [-1.0] * (len(ids) + 2))  # The turn must end at its stop token.

    class Worker(RolloutWorker):
        def open_engine(self):
            self.renderer = renderer(tokenizer)
            return Reciting(self.capture, median=1, pause=0)

    play = partial(function_in_the_manual("play_with_tools"), tools=TOOLS, run_tool=lambda *call: repr(call))
    with (
        Checkpointer(store, config=SaveConfig(stream_every=0.01)) as run,
        RolloutPool(run, [Worker], play, ["Rain?"]) as pool,
    ):
        return pool.take(1)[0]


def by_letter(tokenizer, *parts):
    return [
        token
        for part in parts
        for piece in ([part] if part[0] == "<" else part)
        for token in tokenizer.encode(piece)
    ]


def test_a_tool_call_is_parsed_and_the_generated_ids_stay_as_they_are(tmp_path, tokenizer):
    call = '\n{"name": "weather", "arguments": {"town": "Oslo"}}\n'
    replies = [
        by_letter(tokenizer, "<tool_call>", call, "</tool_call>", "<|im_end|>"),
        by_letter(tokenizer, "Wet.", "<|im_end|>"),
    ]
    group = play_once(tmp_path, tokenizer, Qwen3Renderer, list(replies))
    (prefix,) = group.prefixes
    assert (
        group.results == ["Wet."] and prefix.token_ids[prefix.loss_mask].tolist() == replies[0] + replies[1]
    )
    assert tokenizer.encode(tokenizer.decode(replies[0])) != replies[0]
    context = tokenizer.decode(prefix.token_ids[~prefix.loss_mask].tolist())
    assert "<tool_response>\n('weather', {'town': 'Oslo'})\n</tool_response>" in context
    assert context.endswith("<|im_start|>assistant\n") and "weather" in tokenizer.decode(
        prefix.prompt_ids.tolist()
    )


@pytest.mark.parametrize("end", [["</tool_call>", "<|im_end|>"], ["<|im_end|>"]])
def test_the_model_is_told_of_a_call_that_lacks_its_closing_braces(tmp_path, tokenizer, end):
    broken = by_letter(tokenizer, "<tool_call>", '{"name": "weather", "arguments": {"town": "Oslo"', *end)
    group = play_once(tmp_path, tokenizer, Qwen3Renderer, [broken, by_letter(tokenizer, "Oh.", "<|im_end|>")])
    (prefix,) = group.prefixes
    context = tokenizer.decode(prefix.token_ids[~prefix.loss_mask].tolist())
    assert group.results == ["Oh."] and "could not be read" in context and "None" not in context


def test_a_renderer_that_cannot_keep_the_ids_is_refused(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(Qwen3Renderer, "bridge_to_next_turn", DefaultRenderer.bridge_to_next_turn)
    reply = by_letter(
        tokenizer, "<tool_call>", '{"name": "weather", "arguments": {}}', "</tool_call>", "<|im_end|>"
    )
    with pytest.raises(EpisodeError, match="Qwen3Renderer cannot add these messages"):
        play_once(tmp_path, tokenizer, Qwen3Renderer, [reply])
