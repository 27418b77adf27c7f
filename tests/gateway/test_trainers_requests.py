"""The requests of SkyRL, prime-rl and AReaL, and what their builds of the server add to a reply."""

import asyncio
import base64
import io
import json

import numpy as np
import pytest
from aiohttp import web
from gateways import COMPLETIONS, GENERATE, PROMPT, TOKENS, body_for, drawn, eventually
from scripted_server import ScriptedServer

pytestmark = pytest.mark.anyio

SKYRL = "/skyrl/v1/generate"
LIMIT = 8
OF_SKYRL = {"min_tokens": 1, "include_stop_str_in_output": True, "top_k": -1, "min_p": 0.0, "stop": None}
OF_AREAL = {"top_k": 10**8, "stop_token_ids": [256], "ignore_eos": False, "frequency_penalty": 0.0}


def of_prime_rl(version, **params):
    return body_for(TOKENS, return_token_ids=True, cache_salt=version, **params) | {"cache_salt": version}


def of_skyrl(version, **params):
    body = body_for(TOKENS, **OF_SKYRL | params) | {"cache_salt": version}
    del body["stream"]
    return body


DEFAULTS = {
    "prime-rl": (TOKENS, of_prime_rl),
    "SkyRL": (TOKENS, of_skyrl),
    "SkyRL with routes": (SKYRL, of_skyrl),
    "AReaL on SGLang": (GENERATE, lambda _: body_for(GENERATE, **OF_AREAL) | {"image_data": []}),
    "AReaL on vLLM": (COMPLETIONS, lambda _: body_for(COMPLETIONS, **OF_AREAL, use_beam_search=False)),
}


class WithRoutes(ScriptedServer):
    """Each token but the last goes to the expert `lowest` plus its id. `whole` adds to a whole reply."""

    lowest, streams_routes = 0, True

    def routes(self, body, answer):
        start = body["sampling_params"].get("routed_experts_prompt_start", 0)
        return np.array([*body["token_ids"], *answer][start:-1], np.int32).reshape(-1, 1, 1) + self.lowest

    def encoded(self, body, answer):
        np.save(file := io.BytesIO(), self.routes(body, answer))
        return base64.b64encode(file.getvalue()).decode()

    def whole(self, body, answer):
        return {"routed_experts": self.encoded(body, answer)}

    async def _handle(self, request):
        if request.path == SKYRL:
            return await self._generate(request, await request.json())
        return await super()._handle(request)

    async def _generate(self, request, body):
        response = await super()._generate(request, body)
        if body.get("stream") or "token_ids" not in body:
            return response
        (choice,) = json.loads(response.body)["choices"]
        return web.json_response({"choices": [choice | self.whole(body, choice["token_ids"])]})

    async def _vllm_events(self, generation):
        answer = []
        async for count, event in super()._vllm_events(generation):
            (choice,) = event["choices"]
            answer += choice["token_ids"]
            if choice["finish_reason"] and self.streams_routes and "token_ids" in generation.body:
                choice["routed_experts"] = self.encoded(generation.body, answer)
            yield count, event


class OfPrimeRL(WithRoutes):
    def whole(self, body, answer):
        routes = self.routes(body, answer).astype("uint16" if self.lowest else "uint8")
        start = body["sampling_params"].get("routed_experts_prompt_start", 0)
        form = {"shape": list(routes.shape), "start": start, "dtype": routes.dtype.name}
        return {"routed_experts": {"data": base64.b64encode(routes.tobytes()).decode()} | form}


async def across_a_break(gateway, server, path, body):
    server.hold_at(len(PROMPT) + 3)
    asking = asyncio.create_task(gateway.post(path, body))
    await gateway.until_generated(3)
    assert server.break_stream()
    server.hold_at(None)
    (reply,) = await asking
    await eventually(lambda: gateway.count("continuations", ""))
    return reply


@pytest.mark.parametrize("name", DEFAULTS)
async def test_a_default_request_is_continued_and_is_replayed_under_another_salt(world, name):
    path, body = DEFAULTS[name]
    server = await world.server(path)
    gateway = await world.gateway(server)
    first = await across_a_break(gateway, server, path, body("7"))
    assert (await gateway.status())["counts"]["requests"] == {"continued": 1}
    (second,) = await (await world.after_a_kill(gateway, replay=True)).post(path, body("0"))
    assert second["rl_checkpoint"][0]["reused_tokens"] == LIMIT
    assert [second.get(part) for part in ("choices", "output_ids")] == [
        first.get(part) for part in ("choices", "output_ids")
    ]


@pytest.mark.parametrize("path", [TOKENS, SKYRL])
async def test_a_call_is_replayed_only_in_its_scope(world, path):
    async def reused(scope):
        (reply,) = await gateway.post(path, of_skyrl("0"), {"RL-Checkpoint-Scope": scope})
        return reply["rl_checkpoint"][0]["reused_tokens"]

    gateway = await world.gateway(await world.server())
    await reused("step 6")
    gateway = await world.after_a_kill(gateway, replay=True)
    assert [await reused("step 4"), await reused("step 6")] == [0, LIMIT]
    assert await gateway.count("requests", "continued") == 2


async def test_a_whole_call_of_prime_rl_is_replayed_under_another_salt(world):
    gateway = await world.gateway(await world.server())
    (first,) = await gateway.post(TOKENS, of_prime_rl("7", presence_penalty=1))
    gateway = await world.after_a_kill(gateway, replay=True)
    (second,) = await gateway.post(TOKENS, of_prime_rl("0", presence_penalty=1))
    assert second["rl_checkpoint"][0]["call_id"] == first["rl_checkpoint"][0]["call_id"]


@pytest.mark.parametrize("streams_routes", [True, False])
@pytest.mark.parametrize(("lowest", "start"), [(0, 0), (300, 1)])
async def test_prime_rl_gets_its_routes_as_its_server_gives_them(world, streams_routes, lowest, start):
    server = await world.server(kind=OfPrimeRL)
    server.streams_routes, server.lowest = streams_routes, lowest
    gateway, body = await world.gateway(server), of_prime_rl("0", seed=5, routed_experts_prompt_start=start)
    expected = server.whole(body, drawn(5, LIMIT))["routed_experts"]
    (first,) = await gateway.post(TOKENS, body)
    (replayed,) = await (await world.after_a_kill(gateway, replay=True)).post(TOKENS, body)
    assert replayed["rl_checkpoint"][0]["reused_tokens"] == LIMIT
    for reply in (first, replayed):  # Its client finds the data by the bytes that come before it.
        assert list(routes := reply["choices"][0]["routed_experts"])[:1] == ["data"] and routes == expected


@pytest.mark.parametrize("added", [{"kept_tokens": {"ids": "AA=="}}, {"routed_experts": {"rows": [1]}}])
async def test_a_server_that_adds_what_no_stream_has_is_recorded_whole(world, added):
    server = await world.server(kind=WithRoutes)
    server.whole = lambda *_: added
    gateway = await world.gateway(server)
    (reply,) = await gateway.post(TOKENS, of_prime_rl("0"))
    assert added.items() <= reply["choices"][0].items()
    assert await gateway.count("recorded_whole", "setting") == 1


@pytest.mark.parametrize("streams_routes", [True, False])
@pytest.mark.parametrize(("lowest", "dtype"), [(0, "uint8"), (300, "int16"), (2**15, "int32")])
async def test_skyrl_gets_its_routes_in_the_smallest_of_its_types(world, streams_routes, lowest, dtype):
    server = await world.server(kind=WithRoutes)
    server.streams_routes, server.lowest = streams_routes, lowest
    reply = await across_a_break(await world.gateway(server), server, SKYRL, body := of_skyrl("0", seed=5))
    routes = server.routes(body, drawn(5, LIMIT)).astype(dtype)
    data = base64.b64encode(routes.tobytes()).decode()
    assert reply["choices"] == [
        {
            "token_ids": drawn(5, LIMIT),
            "finish_reason": "length",
            "logprobs": {"content": [{"logprob": -1.0}] * LIMIT},
            "routed_experts": {"data": data, "shape": list(routes.shape), "dtype": dtype},
            "rollout_sample_support": None,
            "rollout_sample_support_logprobs": None,
        }
    ]


@pytest.mark.parametrize(
    "body",
    [
        of_skyrl("0") | {"return_sample_support": True},
        of_skyrl("0", n=2),
        of_skyrl("0") | {"sampling_params": {"seed": 1}},
    ],
)
async def test_what_only_skyrls_own_route_can_answer_is_recorded_whole(world, body):
    server = await world.server(kind=WithRoutes)
    server.whole = lambda body, _: (
        {} if body["token_ids"] != PROMPT else {"rollout_sample_support": "its own"}
    )
    gateway = await world.gateway(server)
    (reply,) = await gateway.post(SKYRL, body)
    assert reply["choices"][0]["rollout_sample_support"] == "its own"
    assert await gateway.count("recorded_whole", "setting") == 1


async def test_an_asynchronous_trainer_without_call_ids_gets_only_what_the_saved_weights_drew(world):
    """These are the manual's reports for prime-rl, which saves a step before the servers have its weights."""
    gateway = await world.gateway(await world.server(), catch_up_steps=0)
    await gateway.tell("restored", step=0)
    first = {"before the save": await gateway.sample(prompt=[1])}
    await gateway.tell("saved", step=1)
    first["older weights"] = await gateway.sample(prompt=[2])
    for step, name in ((1, "saved weights"), (2, "lost weights")):
        await gateway.update(step)
        await gateway.tell("serving", step=step, trained=[])
        first[name] = await gateway.sample(prompt=[2 + step])
    gateway = await world.after_a_kill(gateway)
    await gateway.update(1)
    assert not (await gateway.tell("restored", step=1, max_staleness=8))["catch_up_steps_left"]
    again = {name: await gateway.sample(prompt=[at]) for at, name in enumerate(first, 1)}
    assert [name for name in first if again[name].note["reused_tokens"]] == ["older weights", "saved weights"]
