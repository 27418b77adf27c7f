"""The backend of `generate` that asks an OpenAI-compatible server."""

import asyncio
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from rl_checkpoint import Capture, CheckpointError
from rl_checkpoint.cli.extras import require
from rl_checkpoint.cli.generate.backend import Ended, Progress
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.openai import OpenAIEngine
from rl_checkpoint.engines.servers.connection import RefusedError, checked_url
from rl_checkpoint.errors import InvalidValueError

_PROGRESS_SECONDS = 0.2
_ABOUT_THE_REQUEST = (400, 413, 422)
"""Other refusals, such as that of a wrong key, would meet every request."""


class ServedModel:
    """A `Backend` on a server. Without a `tokenizer`, it accepts only token ids and returns no text."""

    def __init__(
        self,
        url: str,
        name: str,
        *,
        tokenizer: str | None,
        batch_size: int,
        retries: int,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._url = checked_url(url)
        self._name = name
        self._batch_size = batch_size
        self._retries = retries
        self._tokenizer = None if tokenizer is None else _load_tokenizer(tokenizer)
        self.fingerprint = f"served as {name}"

    @property
    def vocabulary(self) -> str | None:
        if self._tokenizer is None:
            return None
        from rl_checkpoint.cli.generate import pretrained

        return xxhash.xxh3_64_hexdigest(pretrained.words_of(self._tokenizer))

    def check(self, sampling: Sampling) -> None:
        """Accepts any settings, because only the server knows which it supports."""

    def encode(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt.content, array):
            return prompt.content
        from rl_checkpoint.cli.generate import pretrained

        return pretrained.encode(self._tokenizer, prompt, self._warn)

    def decode(self, prompt_ids: list[int], token_ids: list[int]) -> str | None:
        if self._tokenizer is None:
            return None
        from rl_checkpoint.cli.generate import pretrained

        return pretrained.decode(self._tokenizer, prompt_ids, token_ids)

    def run(self, capture: Capture, call_ids: Iterator[str], ended: Ended, progress: Progress) -> None:
        asyncio.run(self._run(capture, call_ids, ended, progress))

    async def _run(self, capture: Capture, call_ids: Iterator[str], ended: Ended, progress: Progress) -> None:
        engine = _AbortRetryingEngine(
            self._url,
            self._name,
            capture,
            tokenizer=self._tokenizer,
            concurrency=self._batch_size,
            retries=self._retries,
        )
        running: set[asyncio.Task[tuple[str, CheckpointError | None]]] = set()
        # Opening the engine sends a request, which may hang. As a task, it lets `progress` stop the run.
        opening = asyncio.create_task(engine.__aenter__())
        try:
            while not (await asyncio.wait([opening], timeout=_PROGRESS_SECONDS))[0]:
                progress(0)
            opening.result()
            while True:
                drawn = itertools.islice(call_ids, self._batch_size - len(running))
                running.update(asyncio.create_task(_generate(engine, call_id)) for call_id in drawn)
                if not running:
                    return
                done, _ = await asyncio.wait(
                    running, timeout=_PROGRESS_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    ended(*task.result())
                running -= done
                progress(engine.tokens_generated)
        finally:
            for unfinished in (opening, *running):
                unfinished.cancel()
            await asyncio.gather(opening, *running, return_exceptions=True)
            if not opening.cancelled() and opening.exception() is None:
                await engine.__aexit__()


async def _generate(engine: OpenAIEngine, call_id: str) -> tuple[str, CheckpointError | None]:
    """Returns the call's id, and why the server cannot take the call, if so."""
    length, context = len(engine.capture.prefix(call_id).prompt_ids), await engine.context_length()
    if context is not None and length >= context:
        return call_id, InvalidValueError(
            f"{length:,} tokens leave no room in the server's context of {context:,}"
        )
    try:
        await engine.generate(call_id)
    except RefusedError as error:
        if error.status not in _ABOUT_THE_REQUEST:
            raise
        return call_id, error
    return call_id, None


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
