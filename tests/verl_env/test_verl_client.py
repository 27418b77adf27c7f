"""The client, on verl's base classes and load balancer. Each `life` is one run of a job on the same store."""

import asyncio

import pytest
from stand_in import verl_config
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

from rl_checkpoint import Checkpointer
from rl_checkpoint.engines.model_facts import ModelFacts
from rl_checkpoint.engines.plan import RESTARTS
from rl_checkpoint.trainers import verl_client
from rl_checkpoint.trainers.verl import CheckpointedClient

PROMPT, END = [1, 2, 3], 9
PARAMS = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}
MODEL = ModelFacts(eos_token_ids=frozenset({END}), decode=lambda ids: "".join(map(chr, ids)))
EIGHT = list(range(103, 111))


@pytest.fixture(scope="module")
def config():
    return verl_config("data.max_response_length=8")


@pytest.fixture
def life(servers, config, tmp_path, monkeypatch):
    monkeypatch.setattr(verl_client, "_PAUSE_AFTER_ABORT", 0)

    async def live(client, replies, session, prompts, params):
        async def turns():
            with client.session("uid", session):
                return [
                    await client.generate("random", prompt_ids=prompt, sampling_params=PARAMS | params)
                    for prompt in prompts
                ]

        task = asyncio.create_task(turns())
        while not task.done() and len(servers.seen()) <= len(replies):
            await asyncio.sleep(0.01)
        return task.result()[-1] if task.done() else None

    def life(version, *replies, session=0, prompts=(PROMPT,), config=config, **params):
        """Returns the last output, or None if the job ended while it waited for the server."""
        servers.script(version, *replies)
        with Checkpointer(tmp_path) as run:
            capture = life.capture = run.capture("worker")
            run.restore([capture])
            client = CheckpointedClient(config, servers.balancer, capture=capture, model=MODEL)
            output = asyncio.run(live(client, replies, session, prompts, params))
            run.save(0, [capture])
        return output

    return life


def asked(servers, name):
    return [params.get(name) for _, params in servers.seen()]


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 8}, {"max_new_tokens": 8}])
def test_the_limit_counts_the_tokens_of_earlier_lives(life, servers, limit):
    assert life(0, (5, "aborted"), **limit) is None
    assert life(1, (1, "aborted"), **limit) is None
    assert asked(servers, "max_tokens") == [3, 2]
    output = life(2, (99, "completed"), **limit)
    assert [prompt for prompt, _ in servers.seen()] == [PROMPT + EIGHT[:6]]
    assert (output.token_ids, output.stop_reason) == (EIGHT, "length")
    assert output.log_probs == [-token / 4 for token in EIGHT]
    assert (output.extra_fields["min_global_steps"], output.extra_fields["max_global_steps"]) == (0, 2)


@pytest.mark.parametrize(("tokens", "reason"), [(EIGHT, "length"), ([103, END], "completed")])
def test_an_abort_after_the_last_token_needs_no_other_request(life, servers, tokens, reason):
    first, again = life(0, (tokens, "aborted")), life(1)
    assert (first.token_ids, first.stop_reason) == (again.token_ids, again.stop_reason) == (tokens, reason)
    assert servers.seen() == []


def test_finished_partial_and_unstarted_siblings_all_return(life, servers):
    for session, replies in enumerate([[(4, "completed")], [(2, "aborted")], [(5, "aborted")], []]):
        life(0, *replies, session=session)
    for session, prefixes, length in [(0, [], 4), (1, [2], 8), (2, [5], 8), (3, [0], 8)]:
        assert life(1, (99, "completed"), session=session).token_ids == EIGHT[:length]
        assert [len(prompt) - len(PROMPT) for prompt, _ in servers.seen()] == prefixes


def test_old_routes_stand_when_the_server_returns_the_whole_sequence(life):
    life(1, (5, "aborted"))
    routes = life(2, (3, "completed")).routed_experts
    assert routes[:, 0].tolist() == [[row, 1 if row < 7 else 2] for row in range(10)]


@pytest.mark.parametrize("reason", ["abort", "aborted"])
def test_an_abort_that_returns_nothing_costs_nothing(life, reason):
    assert life(0, (5, reason), (0, reason)) is None
    assert life.capture.prefix("uid/0/0").token_ids.tolist() == EIGHT[:5]
    assert life(0, (0, reason), (3, "completed")).token_ids == EIGHT


@pytest.mark.parametrize("logprobs", [True, False])
def test_without_a_restart_the_output_is_that_of_the_client_of_verl(life, servers, config, logprobs):
    replies = (3, "aborted"), (2, "completed")
    ours = life(4, *replies, logprobs=logprobs)
    servers.script(4, *replies)
    client, params = FullyAsyncLLMServerClient(config, servers.balancer), PARAMS | {"logprobs": logprobs}
    theirs = asyncio.run(client.generate("random", prompt_ids=PROMPT, sampling_params=params))
    assert ours.routed_experts.tolist() == theirs.routed_experts.tolist()
    assert ours.model_dump(exclude={"routed_experts"}) == theirs.model_dump(exclude={"routed_experts"})


def test_a_seed_is_not_replayed_and_min_tokens_counts_on(life, servers):
    life(0, (2, "aborted"), (2, "aborted"), seed=7, min_tokens=5)
    assert asked(servers, "seed")[0] == 7 and len(set(asked(servers, "seed"))) == 3
    assert asked(servers, "min_tokens") == [5, 3, 1]


def test_the_seed_that_the_server_would_add_is_replaced_too(life, servers):
    life(0, (2, "aborted"), config=verl_config("actor_rollout_ref.rollout.full_determinism=True"))
    assert [seed is None for seed in asked(servers, "seed")] == [True, False]


def test_a_stop_string_across_the_cut_ends_the_call(life):
    life(0, (list(b"a</"), "aborted"), stop=["</x>"])
    assert bytes(life(0, (list(b"x>bc"), "completed"), stop=["</x>"]).token_ids) == b"a</x>"


def test_a_penalty_starts_the_turn_over_and_says_why(life, servers):
    life(0, (5, "aborted"), frequency_penalty=0.5)
    assert life(0, (8, "completed"), frequency_penalty=0.5).token_ids == EIGHT
    assert [prompt for prompt, _ in servers.seen()] == [PROMPT]
    assert "penalties" in life.capture.prefix("uid/0/0").metadata[RESTARTS][0]["reason"]


def test_tokens_of_newer_weights_than_those_of_the_server_are_dropped(life):
    life(57, ([50, 51], "aborted"))
    output = life(50, (6, "completed"), (8, "completed"))
    assert (output.token_ids, output.extra_fields["max_global_steps"]) == (EIGHT, 50)
    assert set(output.routed_experts[:, 0, 1].tolist()) == {50}


@pytest.mark.parametrize(("tool_output", "kept"), [(7, [105, 106]), (8, [])])
def test_a_later_turn_goes_on_only_if_the_tool_gave_the_same(life, servers, tool_output, kept):
    life(0, (1, "completed"), (2, "aborted"), prompts=[PROMPT, [*PROMPT, 103, 7]])
    second = [*PROMPT, 103, tool_output]
    assert life(0, (1, "completed"), prompts=[PROMPT, second])
    assert [prompt for prompt, _ in servers.seen()] == [second + kept]


def test_an_unknown_setting_is_left_to_verl_and_named(life, servers, caplog):
    assert life(0, (8, "completed"), bad_words=["x"]).token_ids == EIGHT
    assert asked(servers, "bad_words") == [["x"]] and life.capture.calls() == []
    assert "'bad_words' are not checkpointed" in caplog.text


@pytest.fixture(scope="module")
def chunked():
    return verl_config("data.max_response_length=8", "+rl_checkpoint.chunk_tokens=3")


@pytest.mark.parametrize("reason", ["completed", "length"])
def test_a_request_that_is_never_aborted_loses_at_most_a_chunk(life, servers, chunked, reason):
    assert life(0, (99, reason), (99, reason), config=chunked, min_tokens=7) is None
    assert (asked(servers, "max_tokens"), asked(servers, "min_tokens")) == ([3, 3, 2], [3, 3, 1])
    output = life(0, (99, reason), config=chunked, min_tokens=7)
    assert (output.token_ids, output.stop_reason, len(servers.seen())) == (EIGHT, "length", 1)
    assert output.routed_experts[:, 0, 0].tolist() == list(range(10))


@pytest.mark.parametrize(
    ("tokens", "reason"), [([103, 104, END], "completed"), ([103, 104, 105], "stop"), ([103], "completed")]
)
def test_a_chunk_that_ends_the_answer_is_the_last(life, servers, chunked, tokens, reason):
    output = life(0, (tokens, reason), config=chunked)
    assert (output.token_ids, output.stop_reason, len(servers.seen())) == (tokens, "completed", 1)


@pytest.mark.parametrize("setting", [{"seed": 1}, {"frequency_penalty": 0.5}])
def test_a_request_that_chunks_would_change_is_sent_whole(life, servers, chunked, setting):
    assert life(0, (99, "completed"), config=chunked, **setting).token_ids == EIGHT
    assert asked(servers, "max_tokens") == [8]


def test_a_fingerprint_is_taken_only_of_the_version_that_was_asked_for(servers, config, caplog):
    servers.script(3)
    client = CheckpointedClient(config, servers.balancer, capture=None, model=MODEL)
    first = asyncio.run(client.fingerprint(3, None))
    assert first["logprobs"] == [-token for answer in first["probe"] for token in answer]
    assert (len(first["logprobs"]), first["noise"]) == (256, 0)
    assert asyncio.run(client.fingerprint(3, first)) == first
    assert asyncio.run(client.fingerprint(4, first)) is None
    assert "step 4 have no fingerprint" in caplog.text
