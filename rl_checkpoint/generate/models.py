"""The model of a `generate` run, in this process or on a server.

Each kind of model imports its libraries on first use, because a run on a server needs no torch, and a local
run needs no aiohttp.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import xxhash

from rl_checkpoint import Capture, open_sink
from rl_checkpoint.engines import DEFAULT_RETRIES, Sampling
from rl_checkpoint.engines.model_facts import ModelFacts, model_facts
from rl_checkpoint.errors import (
    CheckpointError,
    EngineError,
    InvalidTypeError,
    InvalidValueError,
    WeightsError,
)
from rl_checkpoint.generate import pretrained
from rl_checkpoint.generate.identity import GenerateSettings, ServerFingerprint
from rl_checkpoint.generate.prompts.rows import Prompt

if TYPE_CHECKING:
    from rl_checkpoint.engines.openai import OpenAIEngine


class JobEngine(Protocol):
    """What the job uses of `TransformersEngine` and `OpenAIEngine`."""

    tokens_generated: int

    async def context_length(self) -> int | None:
        """Returns the most tokens that a prompt and its response may have, or None if that is unknown."""

    async def generate(self, call_id: str) -> str:
        """Generates a call of the engine's capture to its end, and returns the finish reason."""


class Model(ABC):
    """Tokenizes and checks prompts, identifies the model, and opens an engine on it."""

    tokenizer: Any = None
    facts = ModelFacts()
    """The limits that prompts are checked against before the run. A server's limits are unknown then."""

    def __init__(self, settings: GenerateSettings, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._warn = warn

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Identifies the model.

        Returns:
            Entries for the run's state, by which a later run tells whether it has the same model.
        """

    @abstractmethod
    def engine(
        self, capture: Capture, fingerprint: ServerFingerprint
    ) -> AbstractAsyncContextManager[JobEngine]:
        """Opens an engine on the model.

        Args:
            capture: Holds the calls that the engine generates.
            fingerprint: The weights that a server must have, or None not to compare them.

        Returns:
            A context manager that gives the engine, and closes it on exit.
        """

    def check_sampling(self, sampling: Sampling) -> None:
        """Raises InvalidValueError if the model cannot sample with these settings."""
        self.facts.check_sampling(sampling)
        if sampling.structured_outputs is not None and self._settings.server is None:
            raise InvalidValueError("a response_format or structured_outputs needs --server")

    def request(self, prompt: Prompt, sampling: dict[str, Any]) -> tuple[Sequence[int], dict[str, Any]]:
        """Returns the prompt's token ids, and `sampling` overridden by the row's own settings.

        Raises:
            InvalidValueError: The model cannot take the row. The message names the row's line.
        """
        try:
            if prompt.sampling:
                merged = Sampling.from_dict(sampling | prompt.sampling)
                self.check_sampling(merged)
                sampling = merged.to_dict()
            ids = pretrained.encode(self.tokenizer, prompt, self._warn)
            context = self.facts.context_length
            if context is not None and len(ids) >= context:
                raise InvalidValueError(
                    f"{len(ids):,} tokens leave no room in the model's context of {context:,}"
                )
            self.facts.check_ids(ids)
        except (InvalidValueError, InvalidTypeError) as error:
            raise InvalidValueError(f"{prompt.where}: {error}") from None
        return ids, sampling


class LocalModel(Model):
    """A transformers model from a folder or the Hugging Face Hub."""

    def __init__(self, settings: GenerateSettings, warn: Callable[[str], None]) -> None:
        import torch

        super().__init__(settings, warn)
        self._device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            torch.zeros(1, device=self._device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise InvalidValueError(f"cannot use --device {self._device}: {cause}") from None
        config = pretrained.load("AutoConfig", settings.model)
        self.tokenizer = pretrained.load("AutoTokenizer", settings.model)
        self.facts = model_facts(config, self.tokenizer)

    @cached_property
    def _weights(self) -> Any:
        """The model. It loads on first use, so that a bad prompt is refused before that long wait."""
        import torch

        name = self._settings.model
        dtype = self._settings.dtype
        try:
            return pretrained.load("AutoModelForCausalLM", name, dtype=dtype).to(self._device)
        except torch.OutOfMemoryError:
            raise CheckpointError(f"{name} does not fit on {self._device} as {dtype}") from None

    def identity(self) -> dict[str, Any]:
        """Hashes the weights and the vocabulary, but no path, so a model that moved is the same model."""
        from rl_checkpoint.weights.digest import model_digest

        return {"fingerprint": model_digest(self._weights, pretrained.vocabulary_bytes(self.tokenizer))}

    @asynccontextmanager
    async def engine(self, capture: Capture, fingerprint: ServerFingerprint) -> AsyncIterator[JobEngine]:
        import torch

        from rl_checkpoint.engines.transformers import TransformersEngine

        # The engine decodes in the loop's default executor. Each thread there would start an OpenMP pool
        # of its own, so the executor gets only one.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        try:
            yield TransformersEngine(
                self._weights, self.tokenizer, capture, batch_size=self._settings.batch_size
            )
        except torch.OutOfMemoryError:
            raise CheckpointError("out of device memory; run again with a smaller --batch-size") from None


class ServedModel(Model):
    """A model on an OpenAI-compatible server. It has a tokenizer only if one is named or needed."""

    def __init__(
        self, settings: GenerateSettings, warn: Callable[[str], None], *, needs_tokenizer: bool
    ) -> None:
        from rl_checkpoint.wire.client import checked_url

        super().__init__(settings, warn)
        self._url = checked_url(str(settings.server))
        if settings.tokenizer or needs_tokenizer:
            try:
                self.tokenizer = pretrained.load("AutoTokenizer", settings.tokenizer or settings.model)
            except InvalidValueError as error:
                raise InvalidValueError(
                    f"text and stop strings need a tokenizer (--tokenizer): {error}"
                ) from None

    def identity(self) -> dict[str, Any]:
        entries = {"fingerprint": f"served as {self._settings.model}"}
        if self.tokenizer is not None:
            entries["vocabulary"] = xxhash.xxh3_64_hexdigest(pretrained.vocabulary_bytes(self.tokenizer))
        return entries

    async def fingerprint(self, stored: ServerFingerprint, *, is_complete: bool) -> ServerFingerprint:
        """Compares the server's weights with those of the run, and returns the fingerprint to store.

        Args:
            stored: The fingerprint in the run's last checkpoint, if any.
            is_complete: Whether every sample is finished. The server may then be down.

        Raises:
            InvalidValueError: The server has other weights than `stored` describes.
            EngineError: The server cannot be reached, and samples are left to generate.
        """
        try:
            async with self._new_engine(Capture(open_sink("memory://")), retry=not is_complete) as engine:
                found = await engine.fingerprint(stored)
        except WeightsError:
            raise InvalidValueError(
                f"{self._settings.store} holds another run: the server now has other weights under the name "
                f"{self._settings.model}. Serve the first ones again, or use a new --store"
            ) from None
        except EngineError:
            if not is_complete:
                raise
            return stored  # A complete run only writes its output again, which needs no server.
        if stored and not found:
            self._warn("the server cannot score text, so its weights are not compared with this run's")
        return stored or found

    @asynccontextmanager
    async def engine(self, capture: Capture, fingerprint: ServerFingerprint) -> AsyncIterator[JobEngine]:
        async with self._new_engine(capture, retry=True) as engine:
            if fingerprint:  # The server may have been replaced while the store was read.
                await engine.fingerprint(fingerprint)
            yield engine

    def _new_engine(self, capture: Capture, *, retry: bool) -> "OpenAIEngine":
        from rl_checkpoint.engines.openai import OpenAIEngine

        engine = OpenAIEngine(
            self._url,
            self._settings.model,
            capture,
            tokenizer=self.tokenizer,
            concurrency=self._settings.batch_size,
            retries=(self._settings.retries or DEFAULT_RETRIES) if retry else 0,
        )
        engine.retries_aborts = True  # No trainer is there to send an aborted request again.
        return engine
