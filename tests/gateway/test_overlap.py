"""A second stream of the same answer gives the client only what it lacks."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_checkpoint.gateway.overlap import DivergedError, StreamDeduplicator

TEXT = "It is cold in Oslo."


def stream_of(text, ends, name="first"):
    parts = [text[start:end] for start, end in pairwise([0, *sorted(ends), len(text)])]
    choices = [{"index": 0, "delta": {"content": part}, "finish_reason": None} for part in parts]
    choices[-1]["finish_reason"] = "stop"
    return [{"id": name, "choices": [choice]} for choice in choices]


ends = st.sets(st.integers(1, len(TEXT) - 1))


@given(ends, ends, st.data())
def test_any_two_chunkings_add_up_to_the_answer_once(first, second, data):
    sent = stream_of(TEXT, first)[: data.draw(st.integers(0, len(first)))]
    events = sent + list(
        filter(None, map(StreamDeduplicator(sent).unsent_part, stream_of(TEXT, second, "second")))
    )
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == TEXT
    assert [event["choices"][0]["finish_reason"] for event in events][-1] == "stop"
    assert len({event["id"] for event in events}) == 1


@pytest.mark.parametrize("other", ["It is warm in Oslo.", "It is"])
def test_another_answer_is_noticed(other):
    overlap = StreamDeduplicator(stream_of(TEXT, [10])[:1])
    with pytest.raises(DivergedError):
        list(map(overlap.unsent_part, stream_of(other, [2])))


def test_the_arguments_of_another_tool_are_never_added_to_a_call():
    def start(name):
        return {
            "type": "content_block_start",
            "index": 0,
            "content_block": {"type": "tool_use", "name": name},
        }

    with pytest.raises(DivergedError):
        StreamDeduplicator([start("delete_file")]).unsent_part(start("read_file"))


def test_typed_events_keep_their_first_ids_and_their_numbering():
    def stream_of_item(item, *deltas):
        events = [{"type": "response.output_item.added", "output_index": 0, "item": {"id": item}}]
        events += [
            {"type": "response.output_text.delta", "output_index": 0, "item_id": item, "delta": delta}
            for delta in deltas
        ]
        events += [{"type": "response.completed", "response": {"output": [{"id": item}]}}]
        return [event | {"sequence_number": number} for number, event in enumerate(events)]

    sent = stream_of_item("one", "a", "b", "cd")[:3]
    rest = list(filter(None, map(StreamDeduplicator(sent).unsent_part, stream_of_item("two", "abcd"))))
    assert sent + rest == stream_of_item("one", "a", "b", "cd")
