"""The backend of `generate` that runs a transformers model in this process."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import xxhash

from rl_checkpoint import Capture
from rl_checkpoint.cli.generate import pretrained
from rl_checkpoint.cli.generate.backend import Ended, Progress
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.model_facts import model_facts
from rl_checkpoint.engines.transformers import TransformersEngine
from rl_checkpoint.errors import CheckpointError, InvalidValueError


class LocalModel:
    """A `Backend` on a model from a folder or the Hugging Face Hub."""

    vocabulary = None

    def __init__(
        self, name: str, *, dtype: str, device: str | None, batch_size: int, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._name = name
        self._dtype = dtype
        self._device = _device(device)
        self._batch_size = batch_size
        config = pretrained.load("AutoConfig", name)
        self._tokenizer = pretrained.load("AutoTokenizer", name)
        self._facts = model_facts(config, self._tokenizer)

    @cached_property
    def _model(self) -> Any:
        """The weights load on first use, so that bad prompts are refused without waiting for them."""
        model = pretrained.load("AutoModelForCausalLM", self._name, dtype=getattr(torch, self._dtype))
        try:
            return model.to(self._device)
        except torch.OutOfMemoryError:
            raise CheckpointError(f"{self._name} does not fit on {self._device} as {self._dtype}") from None

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self._model, self._tokenizer)

    def check(self, sampling: Sampling) -> None:
        self._facts.check_sampling(sampling)
        if sampling.structured_outputs is not None:
            raise InvalidValueError("a response_format or structured_outputs needs --server")

    def encode(self, prompt: Prompt) -> Sequence[int]:
        ids = pretrained.encode(self._tokenizer, prompt, self._warn)
        context = self._facts.context_length
        if context is not None and len(ids) >= context:
            raise InvalidValueError(
                f"{len(ids):,} tokens leave no room in the model's context of {context:,}"
            )
        self._facts.check_ids(ids)
        return ids

    def decode(self, prompt_ids: list[int], token_ids: list[int]) -> str:
        return pretrained.decode(self._tokenizer, prompt_ids, token_ids)

    def run(self, capture: Capture, call_ids: Iterator[str], ended: Ended, progress: Progress) -> None:
        engine = TransformersEngine(self._model, self._tokenizer, capture, batch_size=self._batch_size)
        while True:
            for call_id in itertools.islice(call_ids, self._batch_size - engine.pending):
                engine.submit(call_id)
            if not engine.pending:
                return
            try:
                finished = engine.step()
            except torch.OutOfMemoryError:
                raise CheckpointError("out of device memory; run again with a smaller --batch-size") from None
            for call_id in finished:
                ended(call_id, None)
            progress(engine.tokens_generated)


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidValueError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from None
    return device


def _fingerprint(model: Any, tokenizer: Any) -> str:
    """Hashes the weights and the vocabulary, but no name or path: a model that moved is the same model."""
    parts = [
        xxhash.xxh3_128_digest(weight.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy())
        for weight in model.parameters()
    ]
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(parts)) + pretrained.words_of(tokenizer))
