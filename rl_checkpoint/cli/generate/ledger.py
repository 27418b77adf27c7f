"""Saves the checkpoints of a `generate` run, and releases the calls that are in a file of samples."""

from collections.abc import Iterator
from dataclasses import replace

from rl_checkpoint import UNCHANGED, Capture, Checkpointer, Prefix, Saved
from rl_checkpoint.cli.generate.finished import FinishedSamples
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.cli.generate.prompts.prompt_file import PromptFile
from rl_checkpoint.cli.generate.run_identity import PROMPT_DIGEST, RunIdentity
from rl_checkpoint.cli.generate.sample import Sample, prompt_id_of
from rl_checkpoint.runtime.clock import Clock

# The weights never change, so this is every checkpoint's step and policy version. Each replaces the last.
_STEP = 0


class Ledger:
    """Knows which finished samples are still calls, and which are durable."""

    def __init__(
        self,
        run: Checkpointer,
        capture: Capture,
        prompts: PromptFile,
        finished: FinishedSamples,
        identity: RunIdentity,
    ) -> None:
        self._run, self._capture = run, capture
        self._prompts, self._finished, self._identity = prompts, finished, identity
        self._saved_state: dict[str, object] = {}
        self._durable = 0
        self._released: int | None = None
        self._released_tokens = 0

    def prompt_of(self, call_id: str) -> Prompt:
        prompt = self._prompts.get(prompt_id_of(call_id))
        assert prompt is not None
        return prompt

    def take_over(self, prefix: Prefix) -> bool:
        """Sorts a restored call, and returns whether it goes on decoding."""
        call_id = prefix.call_id
        prompt = self._prompts.get(prompt_id_of(call_id))
        digest = prompt and prompt.digest()
        is_empty = prefix.finish_reason is None and not len(prefix.token_ids)
        if is_empty or self._finished.get(call_id) or prefix.metadata.get(PROMPT_DIGEST, digest) != digest:
            # The identity check lets a prompt change only if the server refused it.
            self._capture.release(call_id)
            return False
        if PROMPT_DIGEST not in prefix.metadata:
            self._capture.update(call_id, metadata={PROMPT_DIGEST: digest})
        if prefix.finish_reason is not None:
            self.finished(call_id)
        return prefix.finish_reason is None

    def finished(self, call_id: str) -> None:
        self._finished.add(Sample.of(self._capture.prefix(call_id), self.prompt_of(call_id)))

    def saved_samples(self, start: int) -> Iterator[Sample]:
        return self._finished.between(start, self._durable)

    def save(self, timeout: float) -> Saved:
        """Saves a checkpoint. The counts in the result take in the samples that have left it."""
        finished, count, began = self._finished, len(self._finished), Clock().now()
        if self._released is None:
            self._released, self._released_tokens = finished.filed, finished.filed_tokens
        finished.write_files()
        state = self._identity.to_state()
        entries = dict.fromkeys(state, UNCHANGED) if state == self._saved_state else state
        # It lists no calls. One that began after the list was made would pass for trained, and be lost.
        saved = self._run.save(_STEP, [self._capture], state=entries, policy_version=_STEP, timeout=timeout)
        self._saved_state = state
        if not saved.behind:
            self._durable = count
        totals = replace(
            saved,
            calls=saved.calls + self._released,
            tokens=saved.tokens + self._released_tokens,
            seconds=Clock().now() - began,
        )
        for sample in finished.between(self._released, finished.filed):
            self._capture.release(sample.call_id)
        self._released, self._released_tokens = finished.filed, finished.filed_tokens
        return totals
