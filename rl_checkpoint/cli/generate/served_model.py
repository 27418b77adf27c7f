"""The backend of `generate` that asks an OpenAI-compatible server."""

import asyncio
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rl_checkpoint import Capture
from rl_checkpoint.cli.extras import require
from rl_checkpoint.cli.generate.prompts import Prompt
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.servers.connection import checked_url
from rl_checkpoint.errors import InvalidValueError

_PROGRESS_SECONDS = 0.2


class ServedModel:
    """A `Backend` on a server. Without a `tokenizer`, it accepts only token ids and returns no text."""

    def __init__(self, url: str, name: str, *, tokenizer: str | None, batch_size: int, retries: int) -> None:
        self._url = checked_url(url)
        self._name = name
        self._batch_size = batch_size
        self._retries = retries
        self._tokenizer = None if tokenizer is None else _load_tokenizer(tokenizer)
        self.fingerprint = f"served as {name}"

    def check(self, sampling: Sampling) -> None:
        """Accepts any settings, because only the server knows which it supports."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt.content, array):
            return prompt.content
        from rl_checkpoint.cli.generate import pretrained

        return pretrained.encode(self._tokenizer, prompt)

    def decode(self, prompt_ids: list[int], token_ids: list[int]) -> str | None:
        if self._tokenizer is None:
            return None
        from rl_checkpoint.cli.generate import pretrained

        return pretrained.decode(self._tokenizer, prompt_ids, token_ids)

    def run(self, capture: Capture, call_ids: Iterator[str], progress: Callable[[int, int], None]) -> None:
        asyncio.run(self._run(capture, call_ids, progress))

    async def _run(
        self, capture: Capture, call_ids: Iterator[str], progress: Callable[[int, int], None]
    ) -> None:
        engine = _AbortRetryingEngine(
            self._url,
            self._name,
            capture,
            tokenizer=self._tokenizer,
            concurrency=self._batch_size,
            retries=self._retries,
        )
        running: set[asyncio.Task[str]] = set()
        finished = 0
        # Opening the engine sends a request, which may hang. As a task, it lets `progress` stop the run.
        opening = asyncio.create_task(engine.__aenter__())
        try:
            while not (await asyncio.wait([opening], timeout=_PROGRESS_SECONDS))[0]:
                progress(0, 0)
            opening.result()
            while True:
                drawn = itertools.islice(call_ids, self._batch_size - len(running))
                running.update(asyncio.create_task(engine.generate(call_id)) for call_id in drawn)
                if not running:
                    return
                done, _ = await asyncio.wait(
                    running, timeout=_PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                finished += len([task.result() for task in done])
                running -= done
                progress(finished, engine.tokens_generated)
        finally:
            for task in (opening, *running):
                task.cancel()
            await asyncio.gather(opening, *running, return_exceptions=True)
            if not opening.cancelled() and opening.exception() is None:
                await engine.__aexit__()


class _AbortRetryingEngine(OpenAIEngine):
    """Retries an aborted request as it would a broken stream, since no trainer is there to handle it."""

    retries_aborts = True


def _load_tokenizer(name: str) -> Any:
    require("transformers", "transformers", "jinja2")
    from rl_checkpoint.cli.generate import pretrained

    try:
        return pretrained.load("AutoTokenizer", name)
    except InvalidValueError as error:
        raise InvalidValueError(f"text and stop strings need a tokenizer (--tokenizer): {error}") from None
