"""Holds a gateway to its real server: each generated request must get the same reply from both.

A proxy between the two cuts the server's streams after any event, and splits them at any byte. Only ids,
times, the sizes of chunks and the gateway's own field may differ.
"""

import asyncio
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import aiohttp
import reciter
from aiohttp import web
from real_engines import count, gateway

_IDS = {"id", "item_id", "call_id", "request_id", "signature", "sequence_number"}
_TIMES = {"created", "created_at", "e2e_latency", "response_sent_to_client_ts"}
_OF_A_CONNECTION = {"date", "content-length", "transfer-encoding", "connection", "host"}
_PIECES = [*reciter.WORDS[:8], " €", "€!", "犬", "😀", "E", "N", "D", "\n", " ", "a", "b", ".", reciter.MARK]
_STOPS = ["END", "\nQ:", "ND", "D.", " c", "€", "犬", "a b", "\n\n", "e and", "Os", reciter.MARK, reciter.END]


class Case(NamedTuple):
    path: str
    body: dict
    headers: dict
    cuts: list
    """After how many events each of the gateway's upstream requests is cut, as far as the list goes."""


class Draws(random.Random):
    """The parts of a request that both servers have."""

    def chance(self, probability):
        return self.random() < probability

    def some(self, probability, **settings):
        return {name: value for name, value in settings.items() if self.chance(probability)}

    def words(self, most, *, has_noise):
        pieces = _PIECES + [reciter.ANY] * 4 * has_noise
        return "".join(self.choices(pieces, k=self.randint(0, most)))

    def ids(self, tokenizer, *, has_noise):
        """A prompt whose answer may also have bytes that are not UTF-8."""
        ids = tokenizer.encode(self.words(12, has_noise=has_noise) + reciter.END * self.chance(0.8))
        if self.chance(0.15):
            ids.insert(self.randint(0, len(ids)), self.choice(tokenizer.encode("犬" + reciter.MARK)))
        return reciter.for_completion(tokenizer, ids)

    def stops(self):
        return self.sample(_STOPS, self.randint(1, 3))

    def cuts(self):
        return [self.randint(0, self.choice([4, 12, 30])) for _ in range(self.randint(1, 3))]


def _is_probe(body):
    first = body.get("prompt") or body.get("token_ids") or body.get("input_ids") or [None]
    return first[0] == 0 or body.get("messages") == [{"role": "user", "content": "\0"}]


class Proxy:
    """It follows the plan that a request names in its header `X-Plan`."""

    def __init__(self, session, upstream):
        self._session, self._upstream = session, upstream
        self.plans = {}
        self.cuts = Counter()

    async def start(self, stack):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def _handle(self, request):
        data, name = await request.read(), request.headers.get("X-Plan")
        generates = request.path.endswith(("completions", "generate", "responses", "messages"))
        cuts = self.plans.get(name) if generates and name and not _is_probe(json.loads(data)) else None
        events_left, splits = cuts.pop(0) if cuts else -1, random.Random(name)
        url, headers = self._upstream + request.path_qs, _own(request.headers)
        try:
            given = await self._session.request(request.method, url, data=data, headers=headers)
        except aiohttp.ClientError:
            return web.Response(status=502)
        async with given:
            response = web.StreamResponse(status=given.status, headers=_own(given.headers))
            with suppress(ConnectionError):
                await response.prepare(request)
                if given.content_type != "text/event-stream":
                    events_left = min(events_left, 0) if given.status == 200 else -1
                while events_left and (event := await given.content.readuntil(b"\n\n")):
                    at = splits.randrange(2 * len(event))
                    for part in filter(None, (event[:at], event[at:])):
                        await response.write(part)
                    events_left -= 1
                if not events_left and request.transport:
                    self.cuts[name] += 1
                    request.transport.close()
        return response


def _own(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _OF_A_CONNECTION}


def _plain(node):
    if isinstance(node, dict):
        hidden = {name: type(node[name]).__name__ for name in node.keys() & _IDS}
        shown = [name for name in node if name != "rl_checkpoint" and name not in _TIMES]
        return {name: _plain(node[name]) for name in shown} | hidden
    return list(map(_plain, node)) if isinstance(node, list) else node


def _add(total, part, appends):
    """Adds an event to the sum of those before it, as a client does. A null only shows a field."""
    for name, value in part.items():
        if name in ("choices", "tool_calls") and isinstance(value, list):
            for item in value:
                _add(total.setdefault(f"{name} {item['index']}", {}), item, appends)
        elif isinstance(value, dict) and name != "finish_reason":
            total[name] = total.get(name) or {}
            _add(total[name], value, appends)
        elif isinstance(value, str | list) and appends(name) and total.get(name) is not None:
            total[name] += value
        elif value is not None or name not in total:
            total[name] = value


_SAME_IN_EACH_EVENT = {"object", "model", "output_mode", "system_fingerprint", "weight_version", "item_id"}
_SAME_IN_EACH_EVENT |= {"request_id", "weight_versions", "type"}


def _summed(events, is_cumulative):
    total = {}
    for event in events:
        if "choices" in event:
            # The running usage is each sample's own, and the last event has that of all.
            place = f"usage of {[choice['index'] for choice in event['choices']]}"
            event = {place if name == "usage" else name: value for name, value in event.items()}
            scope, repeated = "", _SAME_IN_EACH_EVENT - {"type"}
            _add(total, {"id": event.pop("id", None)}, lambda _: False)
        else:
            places = ("type", "index", "output_index", "content_index")
            scope, repeated = str([event.get(name) for name in places]), {*_SAME_IN_EACH_EVENT, "id"}
            repeated |= {"sequence_number", "prompt_token_ids"}
        _add(
            total.setdefault(scope, {}),
            event,
            lambda name, same=repeated: not is_cumulative and name not in same,
        )
    return total


def _without_empty_deltas(total):
    """Where a chunk ends decides whether a delta has an empty text, a null or no such field."""
    if not isinstance(total, dict):
        return total
    return {
        name: {key: _without_empty_deltas(inner) for key, inner in value.items() if inner}
        if name in ("delta", "function") and isinstance(value, dict)
        else _without_empty_deltas(value)
        for name, value in total.items()
    }


async def reply_of(session, root, case, is_cumulative, **more_headers):
    """What a client makes of the reply, and the gateway's own notes in it."""
    async with session.post(
        root + case.path, json=case.body, headers=case.headers | more_headers
    ) as response:
        try:
            text = await response.text()
        except aiohttp.ClientPayloadError:
            return {"status": "the reply broke off"}, []
    headers = {name.lower(): value for name, value in _own(response.headers).items()}
    if "x-request-id" in headers and "X-Request-Id" not in case.headers:
        headers["x-request-id"] = "an id"
    if response.content_type == "text/event-stream":
        lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        values = [json.loads(line) for line in lines if line != "[DONE]"]
        body = _without_empty_deltas(_summed(map(_plain, values), is_cumulative and case.path == "/generate"))
        body["is done"] = lines[-1] == "[DONE]"
    else:
        body = _plain(value := json.loads(text))
        values = value if isinstance(value, list) else [value]
    notes = [note for value in values for note in value.get("rl_checkpoint", ())]
    return {"status": response.status, "headers": headers, "body": body}, notes


def differences(got, expected, path=""):
    if isinstance(expected, dict) and isinstance(got, dict):
        for name in sorted(expected.keys() | got.keys()):
            yield from differences(got.get(name, "absent"), expected.get(name, "absent"), f"{path}.{name}")
    elif isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        for at, pair in enumerate(zip(got, expected, strict=True)):
            yield from differences(*pair, f"{path}[{at}]")
    elif not (abs(got - expected) < 5e-3 if type(got) is type(expected) is float else got == expected):
        yield f"{path}: {got!r:.300} in the place of {expected!r:.300}"


async def _compare(server, store, cases, is_cumulative, at_once, flags):
    failures, seen, turn = [], Counter(), asyncio.Semaphore(at_once)
    async with AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        proxy = Proxy(session, server)
        opening = gateway(store, [await proxy.start(stack)], *flags)
        root = await asyncio.to_thread(opening.__enter__)
        stack.push(opening)

        async def is_in_other_chunks(case, got):
            """A server can make something else of an answer when its chunks have other sizes."""
            for size in range(1, 17) if case.body.get("stream") else ():
                change = {"stream_interval": size}
                if params := case.body.get("sampling_params"):
                    change = {"sampling_params": params | change}
                resized = case._replace(body=case.body | change)
                if not any(differences(got, (await reply_of(session, server, resized, is_cumulative))[0])):
                    return True
            return False

        async def check(name, case):
            proxy.plans[name] = list(case.cuts)
            again = {"Idempotency-Key": name}
            ways = {"no cut": {}, "cut": again | {"X-Plan": name}, "from the store": again}
            async with turn:
                expected, _ = await reply_of(session, server, case, is_cumulative)
                for way, headers in ways.items():
                    got, notes = await reply_of(session, root, case, is_cumulative, **headers)
                    if (found := list(differences(got, expected))) and await is_in_other_chunks(case, got):
                        seen["depend on the chunks"] += 1
                    elif found:
                        shown = json.dumps(case, ensure_ascii=False).replace(reciter.PAD, "")
                        return failures.append("\n  ".join([f"case {name}, {way}: {shown}", *found[:3]]))
                    seen[way] += bool(notes)
            seen["reused"] += any(note["reused_tokens"] for note in notes)

        await asyncio.gather(*(check(str(number), case) for number, case in enumerate(cases)))
        seen["were cut"] = len(proxy.cuts)
        for name, kind in (
            ("continuations", ""),
            ("chunks", ""),
            ("requests", "continued"),
            ("requests", "whole"),
        ):
            seen[kind or name] = await asyncio.to_thread(count, root, name, kind)
    return failures, seen


def assert_same_replies(server, store, cases, *, is_cumulative=False, at_once=16, flags=()):
    """Returns how many cases were recorded, cut, and so on."""
    failures, seen = asyncio.run(_compare(server, store, cases, is_cumulative, at_once, flags))
    print(f"{len(cases)} cases: {dict(seen)}")
    assert not failures, "\n".join([f"{len(failures)} of {len(cases)} cases differ", *failures[:25]])
    assert min(seen["no cut"], seen["cut"], seen["from the store"]) > 0.8 * len(cases)
    assert seen["depend on the chunks"] <= 1 + len(cases) / 100
    assert seen["were cut"] > 0.4 * len(cases)
    return seen
