"""`Chat`: lets an episode exchange chat messages with the policy in place of token ids.

A renderer from the `renderers` library supplies the chat template and the tool-call parser.

Invariant: tokens that the policy generated are never encoded again from their text, because that could give
other ids. Each new message only appends tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.rollouts.episode import Episode, Turn


class Chat:
    """A conversation with the policy. It must make all the turns of its episode.

    Args:
        episode: The episode that `play` was given.
        renderer: A renderer for the model's family, such as `renderers.create_renderer(tokenizer)` returns.
        tools: The tools that the policy may call, in OpenAI's format.

    Attributes:
        turns: The turns generated so far.
        malformed_calls: The last reply's tool calls that could not be parsed, each with its `status` and
            `raw` text.
    """

    def __init__(
        self, episode: Episode, renderer: Any, *, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self._episode = episode
        self._renderer = renderer
        self._tools = None if tools is None else list(tools)
        self._prompt: list[int] = []
        self.turns: list[Turn] = []
        self.malformed_calls: list[Any] = []

    async def send(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        sampling: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Appends messages to the conversation, and generates the policy's reply.

        Args:
            messages: Only the messages that are new since the last reply, such as tool results.
            sampling: Sampling settings for this turn. `stop_token_ids` defaults to the renderer's.
            **options: Further keywords of `Episode.generate`, such as `max_tokens`.

        Returns:
            The reply as the renderer parses it, with `content`, `reasoning_content` and `tool_calls`. Tool
            calls that could not be parsed are in `malformed_calls` instead.

        Raises:
            ValueError: The renderer cannot add the messages without changing earlier tokens, or
                `Episode.generate` refuses the turn.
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
        """Returns the conversation's ids with these messages, or None if they cannot be appended."""
        if not self.turns:
            return list(self._renderer.render_ids(messages, tools=self._tools, add_generation_prompt=True))
        last = self.turns[-1].token_ids
        bridged = self._renderer.bridge_to_next_turn(self._prompt, last, messages, tools=self._tools)
        return None if bridged is None else list(bridged.token_ids)
