"""One run of `generate`: restore, decode what is left, write the output.

Invariant: each sample is one call with a fixed id, and the store keeps it when it is finished. So no
position in the prompts file is saved: a sample that the store lacks has not begun, and the output is
built from the samples alone.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_checkpoint import Capture, Checkpoint, Checkpointer
from rl_checkpoint.cli.generate.backend import Backend
from rl_checkpoint.cli.generate.finished import FinishedSamples
from rl_checkpoint.cli.generate.ledger import Ledger
from rl_checkpoint.cli.generate.partial_output import PartialOutput, partial_path
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.cli.generate.prompts.prompt_file import PromptFile
from rl_checkpoint.cli.generate.report import Report
from rl_checkpoint.cli.generate.run_identity import PROMPT_DIGEST, REFUSED, RunIdentity, calls_of
from rl_checkpoint.cli.generate.sample import Sample, call_id_of
from rl_checkpoint.cli.generate.saver import Saver
from rl_checkpoint.cli.generate.watchdog import Watchdog
from rl_checkpoint.cli.output import write_lines
from rl_checkpoint.engines import Sampling
from rl_checkpoint.errors import CheckpointError, EngineError, InvalidTypeError, InvalidValueError
from rl_checkpoint.runtime.clock import Clock
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site.preemption import Preemption

_MOST_REFUSALS = 1_000
"""If this many requests are refused before any has finished, the cause is not in their rows."""


class _StoppedError(Exception):
    """Raised from the progress callback on a pre-emption, to stop the backend between two tokens."""


def last_checkpoint(store: str) -> Checkpoint | None:
    """Reads the last checkpoint, if any. It does not disturb a run that is using the store."""
    if not open_folder(store).exists():
        return None
    with Checkpointer(store, read_only=True) as run:
        return run.restore()


class Job:
    """Generates every sample that is not finished yet."""

    def __init__(
        self,
        backend: Backend,
        prompts: PromptFile,
        finished: FinishedSamples,
        sampling: Sampling,
        samples: int,
        max_new_tokens: int,
        preemption: Preemption,
        report: Report,
    ) -> None:
        backend.check(sampling)
        self._backend = backend
        self._prompts = prompts
        self._finished = finished
        self._sampling = sampling.to_dict()
        self._samples_each = samples
        self._calls = samples * len(prompts)
        self._max_new_tokens = max_new_tokens
        self._preemption = preemption
        self._report = report
        self._clock = Clock()
        self._generated = self._done = self._refused = self._refused_requests = 0
        self._first_refusal = ""
        self._lately_refused: deque[str] = deque(maxlen=256)

    def check_prompts(self) -> None:
        """Refuses the first prompt that the model cannot take."""
        for prompt in self._prompts:
            self._request(prompt)

    def run(
        self, run: Checkpointer, identity: RunIdentity, save_every: float, out: Path, watchdog: Watchdog
    ) -> None:
        """Restores, decodes and writes `out`. On a pre-emption, it saves and does not write `out`."""
        capture = run.capture("generate")
        ledger = Ledger(run, capture, self._prompts, self._finished, identity)
        self._restore(run, capture, identity, ledger)
        began = self._clock.now()
        saver = Saver(ledger, save_every, self._preemption, self._report)
        watchdog.save = saver.save_or_warn

        def saved_rows(start: int) -> Iterator[dict[str, Any]]:
            return (self._row(ledger.prompt_of(one.call_id), one) for one in ledger.saved_samples(start))

        if self._done < self._calls and not self._preemption.requested:
            with PartialOutput(out, saved_rows, self._report.warn), saver, suppress(_StoppedError):
                self._decode(capture, ledger, saver)
        if self._preemption.requested:
            return
        seconds = self._clock.now() - began
        write_lines(out, self._rows())
        partial_path(out).unlink(missing_ok=True)
        self._report("done", calls=self._done, generated=self._generated, seconds=seconds, out=str(out))
        if self._refused:
            raise EngineError(
                f"the server refused {self._refused:,} of {self._calls:,} samples, which {out} lacks. "
                f"The same command generates only those. The first was at {self._first_refusal}"
            )

    def _request(self, prompt: Prompt) -> tuple[Sequence[int], dict[str, Any]]:
        """The prompt's token ids, and its sampling settings."""
        try:
            if not prompt.sampling:
                return self._backend.encode(prompt), self._sampling
            sampling = Sampling.from_dict(self._sampling | prompt.sampling)
            self._backend.check(sampling)
            return self._backend.encode(prompt), sampling.to_dict()
        except (InvalidValueError, InvalidTypeError) as error:
            raise InvalidValueError(f"{prompt.where}: {error}") from None

    def _restore(self, run: Checkpointer, capture: Capture, identity: RunIdentity, ledger: Ledger) -> None:
        last = run.restore([capture])
        if last is None:
            self._report("started", calls=self._calls)
            return
        identity.check(last)  # Another run may have taken the store while the model loaded.
        if last.problems:
            call_id, why = next(iter(last.problems.items()))
            lost = f"{len(last.problems):,} samples lack tokens, which will be generated again"
            self._report.warn(f"{lost}, such as {call_id}: {why}")
        for prefix in last.later.values():  # They began after the last checkpoint, and were streamed.
            capture.resume(prefix)
        lengths = [len(prefix.token_ids) for prefix in calls_of(last) if ledger.take_over(prefix)]
        self._done = len(self._finished)
        tokens = self._finished.tokens + sum(lengths)
        self._report("recovered", calls=self._calls, finished=self._done, partial=len(lengths), tokens=tokens)

    def _decode(self, capture: Capture, ledger: Ledger, saver: Saver) -> None:
        began = self._clock.now()

        def ended(call_id: str, refusal: CheckpointError | None) -> None:
            if refusal is None:
                self._done += 1
                ledger.finished(call_id)
                return
            cause = str(refusal).removeprefix(f"call {call_id!r}: ")
            self._note_refusal(
                ledger.prompt_of(call_id).where, cause, was_sent=isinstance(refusal, EngineError)
            )
            if len(capture.prefix(call_id).token_ids):
                capture.update(call_id, metadata={REFUSED: True})
            else:
                capture.release(call_id)

        def progress(tokens: int) -> None:
            saver.check()
            self._generated = tokens
            rate = tokens / max(self._clock.now() - began, 1e-9)
            self._report(
                "progress", calls=self._calls, finished=self._done, generated=tokens, tokens_per_second=rate
            )
            if self._preemption.requested:
                raise _StoppedError

        self._backend.run(capture, self._unfinished(capture), ended, progress)

    def _note_refusal(self, where: str, cause: str, *, was_sent: bool) -> None:
        self._refused += 1
        self._refused_requests += was_sent
        self._first_refusal = self._first_refusal or f"{where}: {cause}"
        if self._refused_requests >= _MOST_REFUSALS and not self._done:
            raise EngineError(
                f"the server has refused all {self._refused:,} samples so far: {where}: {cause}"
            )
        if where not in self._lately_refused:  # The samples of one row get one warning.
            self._lately_refused.append(where)
            self._report.warn(f"leaving out {where}: {cause}")

    def _unfinished(self, capture: Capture) -> Iterator[str]:
        """Yields the ids of the calls left to decode.

        A call is begun only when the engine asks for it, so waiting samples add nothing to a checkpoint.
        """
        restored = set(capture.calls())
        for prompt in self._prompts:
            request = None
            for number in range(self._samples_each):
                if self._finished.get(call_id := call_id_of(prompt, number)):
                    continue
                if call_id not in restored:
                    ids, sampling = request = request or self._request(prompt)
                    limit = prompt.max_new_tokens or self._max_new_tokens
                    metadata = {PROMPT_DIGEST: prompt.digest()}
                    capture.begin(call_id, ids, max_new_tokens=limit, sampling=sampling, metadata=metadata)
                yield call_id

    def _rows(self) -> Iterator[dict[str, Any]]:
        for prompt in self._prompts:
            for number in range(self._samples_each):
                if sample := self._finished.get(call_id_of(prompt, number)):
                    yield self._row(prompt, sample)

    def _row(self, prompt: Prompt, sample: Sample) -> dict[str, Any]:
        return sample.row(prompt, self._backend.decode)
