"""The settings of a `generate` run, and the check that a store is continued only by the run that began it.

Each checkpoint's state records the run's identity: its prompts, its model, and every flag that changes the
output. Continuing with another identity would mix samples of two different jobs in one output file.
"""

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

ServerFingerprint = dict[str, Any] | None
"""A server's log-probs for a fixed probe, which identify its weights. See `OpenAIEngine.fingerprint`.

The value is None for a local model, and for a server that cannot score text.
"""
STATE_KEY = "rl-checkpoint generate"
"""The entry of a checkpoint's state that holds the run's identity."""
PROMPT_DIGEST = "prompt"
"""The key in a call's metadata that holds the digest of the call's prompt."""
REFUSED = "refused"
"""The key in a call's metadata that marks a call which the server refused."""
_NEWER_RULES = "newer reading rules"
"""The key in the identity that says by which rules the run reads its prompts. Older stores lack it."""


@dataclass(frozen=True, kw_only=True)
class GenerateSettings:
    """The flags of `rl-checkpoint generate`. `reading` and `sampling` each hold a group of flags."""

    prompts: Path
    reading: ReadOptions
    model: str
    store: str
    out: Path
    samples: int
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    """None if `--seed` was not given. The run then keeps the store's seed, or else draws a new one."""
    save_every: float
    stream_every: float
    profile: str | None
    batch_size: int
    device: str | None
    dtype: str | None
    server: str | None
    tokenizer: str | None
    retries: int | None


def sample_file_counts(state: Mapping[str, Any]) -> FileCounts:
    """Returns which files of finished samples belong to the checkpoint that has this state."""
    return dict(state[STATE_KEY].get("files", {}))


def began_under_older_rules(last: Checkpoint | None) -> bool:
    """Whether the store has tokens of a run that an earlier release began.

    That release read some rows differently. For example, it left out the tools beside a nested prompt. Such a
    run goes on reading them that way, or else its own prompts file would count as changed.
    """
    if last is None or STATE_KEY not in last.state or last.state[STATE_KEY].get(_NEWER_RULES):
        return False
    calls = [*last.prefixes.values(), *last.later.values()]
    return bool(sample_file_counts(last.state)) or any(len(call.token_ids) for call in calls)


class RunIdentity:
    """The prompts, the model and every flag that changes the output.

    A later run on the same store may add prompts or samples, and may change nothing else.
    """

    def __init__(self, settings: GenerateSettings, prompts: PromptFile, finished: FinishedSamples) -> None:
        self._settings = settings
        self._prompts = prompts
        self._finished = finished
        self.sampling = settings.sampling.to_dict()
        if settings.seed is None:
            self.sampling["seed"] = secrets.randbits(48)  # JSON readers that use floats keep up to 53 bits.
        self.model: dict[str, Any] = {}
        """The result of `Model.identity`. While this is empty, `check` compares all but the model."""
        self.server_weights: ServerFingerprint = None
        self.is_complete = False
        """Whether the checkpoint that `check` last saw has every sample finished."""
        self.has_same_prompts = False
        """Whether the checkpoint that `check` last saw was made from these very prompts."""
        self._allows_any_mode = False
        """Whether release 0.1.0 began this run on a server without `--logprobs-mode`, which it did not need.

        Such a run may add the flag. The engine checks that the server gives the mode that the flag names.
        """

    def _flags(self) -> dict[str, Any]:
        flags = {name: getattr(self._settings, name) for name in ("samples", "max_new_tokens", "dtype")}
        flags |= {"server": self._settings.server is not None, "logprobs_mode": None} | self.sampling
        return flags | {"logprobs_mode": None} if self._allows_any_mode else flags

    def to_state(self) -> dict[str, Any]:
        """Returns the state to save with each checkpoint."""
        return {
            STATE_KEY: {
                "prompts digest": self._prompts.digest,
                "files": dict(self._finished.files),
                "flags": self._flags(),
                "model": self._settings.model,
                "server weights": self.server_weights,
                _NEWER_RULES: not self._settings.reading.older_rules,
                **self.model,
            }
        }

    def check(self, last: Checkpoint | None) -> None:
        """Compares this run with the store's last checkpoint, and takes over what the run continues from.

        That is the finished samples, the server's fingerprint, and the seed if none was given.

        Raises:
            InvalidValueError: The checkpoint is of a run with other inputs. The message names them.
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
        self._finished.load(sample_file_counts(last.state))
        calls = [*last.prefixes.values(), *last.later.values()]
        if not len(self._finished) and not any(len(call.token_ids) for call in calls):
            return  # There is nothing to continue, as after a wrong --model, so any run may have the store.
        self.server_weights = saved.get("server weights") or self.server_weights
        # A call that has ended counts too, though its sample is in no file yet.
        ended = sum(call.finish_reason is not None and not self._finished.get(call.call_id) for call in calls)
        self.is_complete = len(self._finished) + ended >= self._settings.samples * len(self._prompts)
        if saved["flags"].get("server") and not saved.get(_NEWER_RULES):
            self._allows_any_mode = saved["flags"].get("logprobs_mode") is None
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
        """Names the first prompt that has samples and is gone, and the first such prompt that changed."""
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
        """Yields the call id and the stored prompt digest of each sample whose prompt must not change."""
        for sample in self._finished.between(0, len(self._finished)):
            yield sample.call_id, sample.prompt_digest
        # Release 0.1.0 listed the digests in the state, and kept none in a call. A digest covers its
        # prompt's id, so a prompt is unchanged if its digest is anywhere in that list.
        listed = set(saved.get("prompts", "").split())
        for call in calls:
            if call.finish_reason is None and (not len(call.token_ids) or call.metadata.get(REFUSED)):
                continue
            if PROMPT_DIGEST in call.metadata:
                yield call.call_id, call.metadata[PROMPT_DIGEST]
            elif listed:
                prompt = self._prompts.find(call.call_id)
                yield call.call_id, prompt.digest() if prompt and prompt.digest() in listed else None
