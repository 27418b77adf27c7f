"""The backend of `generate` that runs a transformers model in this process."""

import itertools
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from jinja2 import TemplateError

from rl_checkpoint import Capture
from rl_checkpoint.cli.prompts import Prompt
from rl_checkpoint.engines import Sampling
from rl_checkpoint.engines.transformers import TransformersEngine, model_facts
from rl_checkpoint.errors import CheckpointError, InvalidValueError


class LocalModel:
    """A `Backend` on a model from a folder or the Hugging Face Hub."""

    def __init__(self, name: str, *, dtype: str, device: str | None, batch_size: int) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._name = name
        self._dtype = dtype
        self._device = _device(device)
        self._batch_size = batch_size
        config = _load(transformers.AutoConfig, name)
        self._tokenizer = _load(transformers.AutoTokenizer, name)
        self._facts = model_facts(config, self._tokenizer)

    @cached_property
    def _model(self) -> Any:
        """Loaded at first use, so that prompts can be refused before that wait."""
        model = _load(transformers.AutoModelForCausalLM, self._name, dtype=getattr(torch, self._dtype))
        try:
            return model.to(self._device)
        except torch.OutOfMemoryError:
            raise CheckpointError(f"{self._name} does not fit on {self._device} as {self._dtype}") from None

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self._model, self._tokenizer)

    def check(self, sampling: Sampling) -> None:
        self._facts.check_ids(sampling.stop_token_ids)

    def encode(self, prompt: Prompt) -> Sequence[int]:
        ids = (
            prompt.content
            if isinstance(prompt.content, array)
            else array("I", self._tokenize(prompt.content))
        )
        context = self._facts.context_length
        if not ids:
            raise InvalidValueError("the model's tokenizer makes no tokens of this prompt")
        if context is not None and len(ids) >= context:
            raise InvalidValueError(
                f"{len(ids):,} tokens leave no room in the model's context of {context:,}"
            )
        self._facts.check_ids(ids)
        return ids

    def decode(self, token_ids: list[int]) -> str:
        return str(
            self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def run(self, capture: Capture, call_ids: Iterator[str], progress: Callable[[int, int], None]) -> None:
        engine = TransformersEngine(self._model, self._tokenizer, capture, batch_size=self._batch_size)
        finished = 0
        while True:
            for call_id in itertools.islice(call_ids, self._batch_size - engine.pending):
                engine.submit(call_id)
            if not engine.pending:
                return
            try:
                finished += len(engine.step())
            except torch.OutOfMemoryError:
                raise CheckpointError("out of device memory; run again with a smaller --batch-size") from None
            progress(finished, engine.tokens_generated)

    def _tokenize(self, content: str | list[dict[str, Any]]) -> list[int]:
        text = content if isinstance(content, str) else self._chat(content)
        # A chat template writes its own special tokens.
        return list(self._tokenizer.encode(text, add_special_tokens=isinstance(content, str), verbose=False))

    def _chat(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidValueError("the model has no chat template; give prompt or prompt_ids, not messages")
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidValueError(f"the model's chat template refuses these messages: {error}") from None


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    """Prefers the local cache: a restart then needs no network, and meets the revision that it started on."""
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise InvalidValueError(f"cannot load the model {name}: no such folder")
    options["trust_remote_code"] = False
    try:
        try:
            return auto_class.from_pretrained(name, local_files_only=True, **options)
        except OSError:
            return auto_class.from_pretrained(name, **options)
    except Exception as error:  # Each file format's reader has errors of its own.
        raise InvalidValueError(f"cannot load the model {name}: {error}") from None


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
    words = json.dumps([tokenizer.get_vocab(), tokenizer.chat_template], sort_keys=True)
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(parts)) + words.encode())
