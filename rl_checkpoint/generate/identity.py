"""What a user asks of a `generate` run, and what its store records so that no other run can continue it."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_checkpoint import Checkpoint, Prefix
from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.prompts.file import PromptFile
from rl_checkpoint.generate.prompts.rows import ReadOptions
from rl_checkpoint.generate.samples import FileCounts, FinishedSamples

Fingerprint = dict[str, Any] | None
"""What `OpenAIEngine.fingerprint` gives. It is None for a local model, and for a server that cannot score."""
STATE_KEY = "rl-checkpoint generate"
PROMPT_DIGEST = "prompt"
REFUSED = "refused"
"""This and `PROMPT_DIGEST` are keys in a call's metadata."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag of the same name in docs/commands.md, or a group of flags."""

    prompts: Path
    reading: ReadOptions
    model: str
    store: str
    out: Path
    samples: int
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    """If it is None, the run keeps its stored seed or else draws one, in place of `sampling.seed`."""
    save_every: float
    stream_every: float
    profile: str | None
    batch_size: int
    device: str | None
    dtype: str | None
    server: str | None
    tokenizer: str | None
    retries: int | None


def files_in(state: Mapping[str, Any]) -> FileCounts:
    return dict(state[STATE_KEY].get("files", {}))


class RunIdentity:
    """The prompts, the model and every flag that changes the output. A run may grow, and not change."""

    def __init__(self, settings: Settings, prompts: PromptFile, finished: FinishedSamples) -> None:
        self._settings = settings
        self._prompts = prompts
        self._finished = finished
        self.sampling = settings.sampling.to_dict()
        if settings.seed is None:
            self.sampling["seed"] = secrets.randbits(48)  # JSON readers that use floats keep up to 53 bits.
        self.model: dict[str, Any] = {}
        """The result of `Model.identity`. It is empty at first, so `check` can run before the model loads."""
        self.server_weights: Fingerprint = None
        self.is_complete = False
        """Whether the checkpoint that `check` last saw has every sample finished."""
        self.has_same_prompts = False
        """Whether the checkpoint that `check` last saw was made from these very prompts."""

    def _flags(self) -> dict[str, Any]:
        flags = {name: getattr(self._settings, name) for name in ("samples", "max_new_tokens", "dtype")}
        return flags | {"server": self._settings.server is not None, "logprobs_mode": None} | self.sampling

    def to_state(self) -> dict[str, Any]:
        return {
            STATE_KEY: {
                "prompts digest": self._prompts.digest,
                "files": dict(self._finished.files),
                "flags": self._flags(),
                "model": self._settings.model,
                "server weights": self.server_weights,
                **self.model,
            }
        }

    def check(self, last: Checkpoint | None) -> None:
        """Takes the checkpoint's finished samples, its server's fingerprint, and its seed if none is given.

        Raises, naming each difference, if the checkpoint is of a run with other inputs.
        """
        if last is None:
            return
        store = self._settings.store
        if STATE_KEY not in last.state:
            raise InvalidValueError(
                f"{store} holds checkpoints that `generate` did not write; use a new --store"
            )
        saved = last.state[STATE_KEY]
        if self._settings.seed is None:
            self.sampling["seed"] = saved["flags"]["seed"]
        self._finished.load(files_in(last.state))
        calls = [*last.prefixes.values(), *last.later.values()]
        if not len(self._finished) and not any(len(call.token_ids) for call in calls):
            return  # There is nothing to continue, as after a wrong --model, so any run may have the store.
        self.server_weights = saved.get("server weights") or self.server_weights
        ended = sum(call.finish_reason is not None and not self._finished.get(call.call_id) for call in calls)
        self.is_complete = len(self._finished) + ended >= self._settings.samples * len(self._prompts)
        flags = self._flags()
        differences = [
            f"--{name.replace('_', '-')} was {old!r} and is now {flags.get(name)!r}"
            for name, old in saved["flags"].items()
            if (old > flags[name] if name == "samples" else old != flags.get(name))
        ]
        self.has_same_prompts = saved.get("prompts digest") == self._prompts.digest
        if not self.has_same_prompts:
            differences += self._prompt_differences(saved, calls)
        differences += self._model_differences(saved)
        if differences:
            raise InvalidValueError(
                f"{store} holds another run: {'; '.join(differences)}. Undo that, or use a new --store"
            )

    def _model_differences(self, saved: Mapping[str, Any]) -> Iterator[str]:
        name = self._settings.model
        changed = {key for key, value in self.model.items() if saved.get(key) not in (None, value)}
        if "fingerprint" in changed and saved["model"] != name:
            yield f"--model was {saved['model']} and is now {name}"
        elif "fingerprint" in changed:
            yield f"the weights or the tokenizer of --model {name} have changed"
        if "vocabulary" in changed:
            yield "the vocabulary or the chat template of --tokenizer has changed"

    def _prompt_differences(self, saved: Mapping[str, Any], calls: list[Prefix]) -> list[str]:
        """Names the first prompt with samples that is gone, and the first that has changed."""
        found: dict[str, str] = {}
        for call_id, digest in self._stored_digests(saved, calls):
            prompt = self._prompts.find(call_id)
            if prompt is None:
                prompt_id = call_id.rpartition("/")[0]
                found.setdefault("gone", f"the prompt with id {prompt_id} has samples, and is now gone")
            elif "changed" not in found and prompt.digest() != digest:
                hint = " (a row without an id is known by its index)" if isinstance(prompt.id, int) else ""
                if digest is None and isinstance(prompt.content, list):
                    hint += (
                        " (when this store began, system, tools and template options in a row were ignored)"
                    )
                found["changed"] = f"the prompt at {prompt.where} differs{hint}"
        return list(found.values())

    def _stored_digests(
        self, saved: Mapping[str, Any], calls: list[Prefix]
    ) -> Iterator[tuple[str, str | None]]:
        """The call id and the prompt's digest of each sample that a changed prompt would make worthless."""
        for sample in self._finished.between(0, len(self._finished)):
            yield sample.call_id, sample.prompt_digest
        # Release 0.1.0 kept the digests in the state, and none in a call. A digest covers its prompt's id.
        listed = set(saved.get("prompts", "").split())
        for call in calls:
            if call.finish_reason is None and (not len(call.token_ids) or call.metadata.get(REFUSED)):
                continue
            if PROMPT_DIGEST in call.metadata:
                yield call.call_id, call.metadata[PROMPT_DIGEST]
            elif listed:
                prompt = self._prompts.find(call.call_id)
                yield call.call_id, prompt.digest() if prompt and prompt.digest() in listed else None
