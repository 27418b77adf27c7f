"""What a store records about its `generate` run, so that a run with other inputs cannot continue it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rl_checkpoint import Checkpoint, Prefix
from rl_checkpoint.cli.generate.finished import FinishedSamples
from rl_checkpoint.cli.generate.prompts.prompt_file import PromptFile
from rl_checkpoint.cli.generate.sample import prompt_id_of
from rl_checkpoint.errors import InvalidValueError

STATE_KEY = "rl-checkpoint generate"
PROMPT_DIGEST = "prompt"
REFUSED = "refused"
"""This and `PROMPT_DIGEST` are keys in a call's metadata."""


def calls_of(checkpoint: Checkpoint) -> list[Prefix]:
    return [*checkpoint.prefixes.values(), *checkpoint.later.values()]


def files_in(state: Mapping[str, Any]) -> Mapping[str, int]:
    """How many files of samples each process had written when this state was saved."""
    files: Mapping[str, int] = state[STATE_KEY].get("files", {})
    return files


class RunIdentity:
    """The prompts, the model and every flag that changes the output. A run may grow, and not change."""

    def __init__(
        self, store: str, prompts: PromptFile, finished: FinishedSamples, flags: Mapping[str, Any], model: str
    ) -> None:
        self._store = store
        self._prompts = prompts
        self._finished = finished
        self._flags = dict(flags)
        self._model = model
        self.fingerprint: str | None = None
        """The model's fingerprint. `check` skips it while it is None, so it can run before loading."""
        self.vocabulary: str | None = None
        self.has_same_prompts = False
        """Whether the checkpoint that `check` last saw was made from these very prompts."""

    def to_state(self) -> dict[str, Any]:
        return {
            STATE_KEY: {
                "prompts digest": self._prompts.digest,
                "files": dict(self._finished.files),
                "flags": self._flags,
                "model": self._model,
                "fingerprint": self.fingerprint,
                "vocabulary": self.vocabulary,
            }
        }

    def check(self, last: Checkpoint | None) -> None:
        """Loads the checkpoint's finished samples, and raises, naming each difference, unless it is ours."""
        if last is None:
            return
        if STATE_KEY not in last.state:
            raise InvalidValueError(
                f"{self._store} holds checkpoints that `generate` did not write; use a new --store"
            )
        saved = last.state[STATE_KEY]
        differences = [
            f"--{name.replace('_', '-')} was {old!r} and is now {self._flags.get(name)!r}"
            for name, old in saved["flags"].items()
            if (old > self._flags[name] if name == "samples" else old != self._flags.get(name))
        ]
        self._finished.load(files_in(last.state))
        if not len(self._finished) and not any(len(call.token_ids) for call in calls_of(last)):
            return  # There is nothing to continue, as after a wrong --model, so any run may have the store.
        self.has_same_prompts = saved.get("prompts digest") == self._prompts.digest
        if not self.has_same_prompts:
            differences += self._prompt_differences(self._generated_for(last))
        if self.fingerprint not in (None, saved["fingerprint"]):
            differences.append(
                f"the weights or the tokenizer of --model {self._model} have changed"
                if saved["model"] == self._model
                else f"--model was {saved['model']} and is now {self._model}"
            )
        if self.vocabulary and saved.get("vocabulary") not in (None, self.vocabulary):
            differences.append("the vocabulary or the chat template of --tokenizer has changed")
        if differences:
            raise InvalidValueError(
                f"{self._store} holds another run: {'; '.join(differences)}. Undo that, or use a new --store"
            )

    def _generated_for(self, last: Checkpoint) -> Iterator[tuple[str, str | None]]:
        """The call id and the prompt's digest of each sample that a changed prompt would make worthless."""
        for sample in self._finished.between(0, len(self._finished)):
            yield sample.call_id, sample.prompt_digest
        # Release 0.1.0 kept the digests in the state, and none in a call. A digest covers its prompt's id.
        listed = set(last.state[STATE_KEY].get("prompts", "").split())
        for call in calls_of(last):
            if call.finish_reason is None and (not len(call.token_ids) or call.metadata.get(REFUSED)):
                continue
            if PROMPT_DIGEST in call.metadata:
                yield call.call_id, call.metadata[PROMPT_DIGEST]
            elif listed:
                prompt = self._prompts.get(prompt_id_of(call.call_id))
                yield call.call_id, prompt.digest() if prompt and prompt.digest() in listed else None

    def _prompt_differences(self, generated: Iterable[tuple[str, str | None]]) -> list[str]:
        gone = changed = None
        for call_id, digest in generated:
            prompt = self._prompts.get(prompt_id_of(call_id))
            if prompt is None:
                gone = gone or f"the prompt with id {prompt_id_of(call_id)} has samples, and is now gone"
            elif changed is None and prompt.digest() != digest:
                hint = " (a row without an id is known by its index)" if isinstance(prompt.id, int) else ""
                if digest is None and isinstance(prompt.content, list):
                    hint += (
                        " (when this store began, system, tools and template options in a row were ignored)"
                    )
                changed = f"the prompt at {prompt.where} differs{hint}"
        return list(filter(None, (gone, changed)))
