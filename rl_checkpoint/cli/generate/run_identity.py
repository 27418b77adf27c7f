"""What a store records about its `generate` run, so that a run with other inputs cannot continue it."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_checkpoint.cli.generate.prompts import Prompt
from rl_checkpoint.errors import InvalidValueError

STATE_KEY = "rl-checkpoint generate"


class RunIdentity:
    """The prompts, the model and every flag that changes the output."""

    def __init__(self, store: str, prompts: Sequence[Prompt], flags: Mapping[str, Any], model: str) -> None:
        self._store = store
        self._prompts = prompts
        self._digests = [prompt.digest() for prompt in prompts]
        self._flags = dict(flags)
        self._model = model
        self.fingerprint: str | None = None
        """The model's fingerprint. `check` skips it while it is None, so it can run before loading."""

    def to_state(self) -> dict[str, Any]:
        return {
            "prompts": " ".join(self._digests),
            "flags": self._flags,
            "model": self._model,
            "fingerprint": self.fingerprint,
        }

    def check(self, state: Mapping[str, Any] | None) -> None:
        """Raises, naming each difference, unless `state` was saved by a run with this identity."""
        if not state or STATE_KEY not in state:
            raise InvalidValueError(
                f"{self._store} holds checkpoints that `generate` did not write; use a new --store"
            )
        saved = state[STATE_KEY]
        differences = [
            f"--{name.replace('_', '-')} was {old!r} and is now {self._flags.get(name)!r}"
            for name, old in saved["flags"].items()
            if old != self._flags.get(name)
        ]
        differences += self._prompt_differences(saved["prompts"].split())
        if self.fingerprint not in (None, saved["fingerprint"]):
            differences.append(
                f"the weights or the tokenizer of --model {self._model} have changed"
                if saved["model"] == self._model
                else f"--model was {saved['model']} and is now {self._model}"
            )
        if differences:
            raise InvalidValueError(
                f"{self._store} holds another run: {'; '.join(differences)}. Undo that, or use a new --store"
            )

    def _prompt_differences(self, saved: list[str]) -> list[str]:
        changed = [p for p, new, old in zip(self._prompts, self._digests, saved, strict=False) if new != old]
        differences = []
        if len(saved) != len(self._digests):
            differences.append(f"there were {len(saved):,} prompts and are now {len(self._digests):,}")
        if changed:
            more = f" (and {len(changed) - 1:,} more)" if len(changed) > 1 else ""
            differences.append(f"the prompt at {changed[0].where} differs{more}")
        return differences
