"""One run of `generate`: restore, decode what is left, write the output.

Invariant: each sample is one call with a fixed id, and it stays in the store when it is finished. So no
position in the prompts file is saved: a sample that the store lacks has not begun, and the output is
built from the calls alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rl_checkpoint import Capture, Checkpointer
from rl_checkpoint.cli.generate.backend import Backend
from rl_checkpoint.cli.generate.prompts import Prompt
from rl_checkpoint.cli.generate.report import Report
from rl_checkpoint.cli.generate.run_identity import STATE_KEY, RunIdentity
from rl_checkpoint.cli.generate.saver import Saver
from rl_checkpoint.cli.generate.watchdog import Watchdog
from rl_checkpoint.cli.output import write_lines
from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site.preemption import Preemption


class _Sample(NamedTuple):
    """One response to generate. `number` counts the samples of its prompt, from 0."""

    call_id: str
    prompt: Prompt
    prompt_ids: Sequence[int]
    number: int


class _StoppedError(Exception):
    """Raised from the progress callback on a pre-emption, to stop the backend between two tokens."""


def saved_state(store: str) -> Mapping[str, Any] | None:
    """Returns the last checkpoint's state, if any. It does not disturb a run that is using the store."""
    if not open_folder(store).exists():
        return None
    with Checkpointer(store, read_only=True) as run:
        last = run.restore()
        return None if last is None else last.state


class Job:
    """Generates every sample. The constructor refuses prompts and settings that the model cannot take."""

    def __init__(
        self,
        backend: Backend,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        samples: int,
        max_new_tokens: int,
        preemption: Preemption,
        report: Report,
    ) -> None:
        backend.check(sampling)
        self._backend = backend
        self._prompts = [(prompt, self._encode(prompt)) for prompt in prompts]
        self._sampling = sampling.to_dict()
        self._samples_each = samples
        self._calls = samples * len(prompts)
        self._max_new_tokens = max_new_tokens
        self._preemption = preemption
        self._report = report
        self._clock = Clock()
        self._generated = 0

    def run(
        self, run: Checkpointer, identity: RunIdentity, save_every: float, out: Path, watchdog: Watchdog
    ) -> None:
        """Restores, decodes and writes `out`. On a pre-emption, it saves and does not write `out`."""
        capture = run.capture("generate")
        finished = self._restore(run, capture, identity)
        began = self._clock.now()
        saver = Saver(
            run, capture, {STATE_KEY: identity.to_state()}, save_every, self._preemption, self._report
        )
        watchdog.save = saver.save_or_warn
        if len(finished) < self._calls and not self._preemption.requested:
            with saver, suppress(_StoppedError):
                self._decode(capture, finished, saver)
        if self._preemption.requested:
            return
        seconds = self._clock.now() - began
        write_lines(out, self._rows(capture))
        self._report("done", calls=self._calls, generated=self._generated, seconds=seconds, out=str(out))

    def _encode(self, prompt: Prompt) -> Sequence[int]:
        try:
            return self._backend.encode(prompt)
        except InvalidValueError as error:
            raise InvalidValueError(f"{prompt.where}: {error}") from None

    def _samples(self) -> Iterator[_Sample]:
        for prompt, ids in self._prompts:
            for number in range(self._samples_each):
                yield _Sample(f"{prompt.id}/{number}", prompt, ids, number)

    def _restore(self, run: Checkpointer, capture: Capture, identity: RunIdentity) -> set[str]:
        """Restores the last checkpoint, if there is one, and returns the ids of its finished calls."""
        last = run.restore([capture])
        if last is None:
            self._report("started", calls=self._calls)
            return set()
        identity.check(last.state)  # Another run may have taken the store while the model loaded.
        if last.problems:
            call_id, why = next(iter(last.problems.items()))
            lost = f"{len(last.problems):,} samples lack tokens, which will be generated again"
            self._report("warning", message=f"{lost}, such as {call_id}: {why}")
        for prefix in last.later.values():  # They began after the last checkpoint, and were streamed.
            capture.resume(prefix)
        prefixes = [*last.prefixes.values(), *last.later.values()]
        finished = {prefix.call_id for prefix in prefixes if prefix.finish_reason is not None}
        self._report(
            "recovered",
            calls=self._calls,
            finished=len(finished),
            partial=sum(prefix.finish_reason is None and len(prefix.token_ids) > 0 for prefix in prefixes),
            tokens=sum(len(prefix.token_ids) for prefix in prefixes),
        )
        return finished

    def _decode(self, capture: Capture, finished: set[str], saver: Saver) -> None:
        began = self._clock.now()

        def progress(calls: int, tokens: int) -> None:
            saver.check()
            self._generated = tokens
            rate = tokens / max(self._clock.now() - began, 1e-9)
            done = len(finished) + calls
            self._report(
                "progress", calls=self._calls, finished=done, generated=tokens, tokens_per_second=rate
            )
            if self._preemption.requested:
                raise _StoppedError

        self._backend.run(capture, self._unfinished(capture, finished), progress)

    def _unfinished(self, capture: Capture, finished: set[str]) -> Iterator[str]:
        """Yields the ids of the calls left to decode.

        A call is begun only when the engine asks for it, so waiting samples add nothing to a checkpoint.
        """
        restored = set(capture.calls())
        for sample in self._samples():
            if sample.call_id not in restored:
                limit = sample.prompt.max_new_tokens or self._max_new_tokens
                capture.begin(
                    sample.call_id, sample.prompt_ids, max_new_tokens=limit, sampling=self._sampling
                )
            if sample.call_id not in finished:
                yield sample.call_id

    def _rows(self, capture: Capture) -> Iterator[dict[str, Any]]:
        for sample in self._samples():
            prefix = capture.prefix(sample.call_id)
            token_ids = prefix.token_ids.tolist()
            yield {
                "id": sample.prompt.id,
                "sample": sample.number,
                "token_ids": token_ids,
                "logprobs": prefix.logprobs.tolist(),
                "text": self._backend.decode(prefix.prompt_ids.tolist(), token_ids),
                "finish_reason": prefix.finish_reason,
            }
