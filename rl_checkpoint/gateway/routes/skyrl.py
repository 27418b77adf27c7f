"""The handler of `/skyrl/v1/generate`, a route that SkyRL adds to vLLM and uses when it needs expert routes.

That route cannot stream, so the gateway would see no token before the end. The sample is therefore generated
on vLLM's own token route, which takes the same request, and the reply is given SkyRL's form.
"""

from rl_checkpoint.gateway.outputs import SampleOutput
from rl_checkpoint.gateway.routes import base
from rl_checkpoint.gateway.routes.base import NotContinuedError
from rl_checkpoint.gateway.routes.vllm import TokensHandler, packed_expert_routes
from rl_checkpoint.gateway.traits import first_choice
from rl_checkpoint.wire import settings, vllm
from rl_checkpoint.wire.client import HttpReply
from rl_checkpoint.wire.streams import Json, joined

_SHARED_FIELDS = ("token_ids", "sampling_params", "model", "cache_salt", "features")
"""The fields that mean the same on both routes."""


class SkyRLHandler(TokensHandler):
    """Handles a request that vLLM's token route can serve just as well.

    A request with any further field is recorded whole, such as one for the sample support, which only SkyRL's
    own route gives. That includes `stream`, so this handler never writes events.
    """

    path = "/skyrl/v1/generate"

    async def prepare(self) -> None:
        params = self.body["sampling_params"]
        for name, value in self.body.items():
            if name not in _SHARED_FIELDS and value:
                raise NotContinuedError(settings.SETTING, f"{name!r:.60}")
        base.check_continuable(params)
        # The two routes have different default limits, and SkyRL's gives only the first of several samples.
        if params.get("max_tokens") is None or params.get("n", 1) != 1:
            raise NotContinuedError(settings.SETTING, "no 'max_tokens', or with 'n',")
        self.add_specs_from(self.body, {})
        await self.load_example_reply(vllm.TokenIdStream.path)
        if not first_choice(self.example):  # The server does not have the token route.
            raise base.no_token_ids_error()

    async def whole_reply(self, outputs: list[SampleOutput], gateway_fields: list[Json]) -> HttpReply:
        (output,) = outputs
        (gateway_field,) = gateway_fields
        piece = joined(output.take_unsent())
        fields = vllm.Fields.of(output.last_fields)
        logprobs = [{"logprob": logprob} for logprob in self.stream_type.logprobs(piece)]
        wants_logprobs = output.spec.body["sampling_params"].get("logprobs") is not None
        routes = fields.routed_experts
        choice = {
            "token_ids": piece.ids,
            "finish_reason": fields.finish_reason,
            "logprobs": {"content": logprobs} if wants_logprobs else None,
            "routed_experts": routes and packed_expert_routes(routes, "uint8", "int16", "int32"),
            "rollout_sample_support": None,
            "rollout_sample_support_logprobs": None,
        }
        return HttpReply.of({"choices": [choice]} | gateway_field)._replace(headers=self.reply_headers())
