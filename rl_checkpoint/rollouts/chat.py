"""Chat turns on an episode. A renderer of the `renderers` library has the template and the tool parser.

Invariant: the tokens that the policy generated are never encoded again from their text, which could give
other ids. Each message only adds tokens after them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.rollouts.episode import Episode, Turn


class Chat:
    """A conversation that makes up all the turns of `episode`. `tools` are in OpenAI's form."""

    def __init__(
        self, episode: Episode, renderer: Any, *, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self._episode, self._renderer, self._tools = episode, renderer, None if tools is None else list(tools)
        self._prompt: list[int] = []
        self.turns: list[Turn] = []
        self.malformed_calls: list[Any] = []
        """The last reply's tool calls that could not be parsed, each with its `status` and `raw` text."""

    async def send(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        sampling: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Adds these new messages, and returns the policy's reply as the renderer parses it.

        The reply has `content`, `reasoning_content` and the well-formed `tool_calls`. `options` are those of
        `Episode.generate`.
        """
        before = self._prompt + self.turns[-1].token_ids if self.turns else []
        prompt = self._render(list(messages))
        if prompt is None or prompt[: len(before)] != before:
            raise InvalidValueError(
                f"{type(self._renderer).__name__} cannot add these messages without changing earlier tokens. "
                "Send no assistant message, and use the renderer of the model's family, with "
                "thinking_retention='all' if the model reasons"
            )
        sampling = {"stop_token_ids": self._renderer.get_stop_token_ids(), **(sampling or {})}
        turn = await self._episode.generate(prompt[len(before) :], sampling=sampling, **options)
        self._prompt = prompt
        self.turns.append(turn)
        reply = self._renderer.parse_response(turn.token_ids, tools=self._tools, prompt_ids=prompt)
        self.malformed_calls = [call for call in reply.tool_calls if call.status != "ok"]
        reply.tool_calls = [call for call in reply.tool_calls if call.status == "ok"]
        return reply

    def _render(self, messages: list[Mapping[str, Any]]) -> list[int] | None:
        if not self.turns:
            return list(self._renderer.render_ids(messages, tools=self._tools, add_generation_prompt=True))
        last = self.turns[-1].token_ids
        bridged = self._renderer.bridge_to_next_turn(self._prompt, last, messages, tools=self._tools)
        return None if bridged is None else list(bridged.token_ids)
