"""`/skyrl/v1/generate`, which SkyRL adds to vLLM, and uses when it needs expert routes.

That route cannot stream, so its samples go on on vLLM's token route, which takes the same request.
"""

from rl_checkpoint.gateway.outputs import Output
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import NotContinuedError
from rl_checkpoint.gateway.routes.vllm import OnTokenRoute, packed_routes
from rl_checkpoint.gateway.traits import first_choice
from rl_checkpoint.wire import settings, vllm
from rl_checkpoint.wire.client import Answer
from rl_checkpoint.wire.streams import Json, joined

PATH = "/skyrl/v1/generate"
_SHARED = ("token_ids", "sampling_params", "model", "cache_salt", "features")
"""The fields that mean the same on both routes."""
_SUPPORT = ("rollout_sample_support", "rollout_sample_support_logprobs")


class SkyRLGenerate(OnTokenRoute):
    """A request for the sample support is recorded whole, since only SkyRL's own route gives that."""

    path = PATH

    async def prepare(self) -> None:
        params = self.body["sampling_params"]
        if name := next((name for name, value in self.body.items() if name not in _SHARED and value), None):
            raise NotContinuedError(settings.SETTING, f"{name!r:.60}")
        exchange.check_continuable(params)
        # The two routes have different default limits, and SkyRL's gives only the first of several samples.
        if params.get("max_tokens") is None or params.get("n", 1) != 1:
            raise NotContinuedError(settings.SETTING, "no 'max_tokens', or with 'n',")
        self.prepare_from(self.body, {})
        await self.learn_form(like=vllm.Tokens.path)
        if not first_choice(self.example):
            raise exchange.without_token_ids()

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        return {"choices": choices}

    async def answer(self, outputs: list[Output], notes: list[Json]) -> Answer:
        (output,), (note,) = outputs, notes
        piece, fields = joined(output.take_unsent()), vllm.Fields.of(output.last_fields)
        content = [{"logprob": logprob} for logprob in self.wire.logprobs(piece)]
        has_logprobs = output.spec.body["sampling_params"].get("logprobs") is not None
        routes = fields.routed_experts
        choice = {
            "token_ids": piece.ids,
            "finish_reason": fields.finish_reason,
            "logprobs": {"content": content} if has_logprobs else None,
            "routed_experts": routes and packed_routes(routes, "uint8", "int16", "int32"),
        } | dict.fromkeys(_SUPPORT)
        reply = self.envelope(outputs, [choice], is_chunk=False)
        return Answer.of(reply | note)._replace(headers=self.headers())

    async def frames(self, output: Output, note: Json | None) -> bytes:
        raise AssertionError("a request that has `stream` is recorded whole")
