"""`/v1/chat/completions` on vLLM, whose own routes turn a chat into ids and an answer's ids into a message.

vLLM's streaming derender reads the whole answer again for each chunk, so a stream gets the answer at its end.
"""

from typing import Any

from rl_checkpoint.gateway.answers import AnswerError
from rl_checkpoint.gateway.routes import exchange
from rl_checkpoint.gateway.routes.exchange import NotRecordedError, Output
from rl_checkpoint.gateway.routes.vllm import Tokens
from rl_checkpoint.wire import vllm_chat
from rl_checkpoint.wire.streams import Json, joined


class Chat(Tokens):
    """It is generated on the route of `Tokens`."""

    path = vllm_chat.PATH
    streams_as_it_goes = False

    async def prepare(self) -> None:
        exchange.check_continuable(self.body)
        if vllm_chat.has_media(self.body):
            raise NotRecordedError("media")
        self._chat = exchange.without(self.body, "stream", "stream_options")
        try:
            self.prepare_from(await self.caller.json(vllm_chat.RENDER, self._chat))
        except AnswerError as error:
            if vllm_chat.lacks_render(error.answer.status, error.answer.body):
                raise NotRecordedError("no_render") from None
            raise

    def envelope(self, outputs: list[Output], choices: list[Json], *, is_chunk: bool) -> Json:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        return self.openai_envelope("chatcmpl", kind, outputs, choices)

    def model(self, outputs: list[Output]) -> Any:
        return self.body.get("model") or self._served_model

    async def _message(self, output: Output) -> Json:
        """The choice that vLLM's chat route would give."""
        spec, piece = output.spec, joined(output.pieces)
        answer = await self.choice(output, is_last=True)
        shown = piece.ids[:-1] if self.hides_last(spec, piece) else piece.ids
        request = vllm_chat.derender_request(self._chat, spec.model, spec.ids.tolist(), answer, shown)
        reply = await self.caller.json(vllm_chat.DERENDER, request)
        self._served_model = vllm_chat.model_of(reply)
        return vllm_chat.choice_of(
            reply, self._chat, answer, output.call_id, is_empty=not shown, keeps_stop=spec.keeps_stop
        )

    async def whole(self, outputs: list[Output], notes: list[Json]) -> Any:
        choices = [await self._message(output) for output in outputs]
        return self.reply(outputs, choices, notes) | self._prompt(outputs[0])

    async def events(self, output: Output, note: Json | None) -> list[Json]:
        opening, rest = vllm_chat.streamed(await self._message(output), output.index)
        return [
            self.envelope([output], [opening], is_chunk=True) | self._prompt(output),
            self.chunk(output, rest, note),
        ]
