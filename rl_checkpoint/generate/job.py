"""The work of a `generate` run: restore, generate what is left, and write the output.

Invariant: each sample is one call with a fixed id, and the store keeps it when it is finished. So no
position in the prompts file is saved: a sample that the store lacks has not begun, and the output is
built from the samples alone. A *call* is the library's word for one generation.
"""

import asyncio
import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from rl_checkpoint import UNCHANGED, Checkpointer, Prefix, Saved
from rl_checkpoint.config import DEFAULT_TIMEOUT
from rl_checkpoint.errors import EngineError, SaveError
from rl_checkpoint.generate.identity import PROMPT_DIGEST, REFUSED, GenerateSettings, RunIdentity
from rl_checkpoint.generate.models import JobEngine, Model
from rl_checkpoint.generate.prompts.file import PromptFile
from rl_checkpoint.generate.prompts.rows import Prompt
from rl_checkpoint.generate.samples import FinishedSamples, StoredSample
from rl_checkpoint.jobs.calls import CallFinder
from rl_checkpoint.jobs.saver import Saver
from rl_checkpoint.runtime.output import whole_file
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.site.preemption import Preemption

_STEP = 0
"""The weights never change, so every checkpoint has this step and policy version, and replaces the last."""
_POLL_SECONDS = 0.1
_PARTIAL_OUTPUT_SECONDS = 1.0
"""How long an exit may wait for `OUT.partial` to get the rows that it still lacks."""
_ROW_STATUSES = (400, 413, 422)
"""The HTTP statuses that refuse one row. Others, such as that of a wrong key, would meet every request."""
_MOST_REFUSALS = 1_000
"""If this many requests are refused before any has finished, the cause is not in their rows."""


class EventReporter(Protocol):
    """Tells the user what a run is doing. Any thread may call it."""

    def __call__(self, event: str, **fields: Any) -> None:
        """Reports an event.

        Args:
            event: "started", "recovered", "progress", "saved", "warning", "stopped" or "done".
            **fields: The event's fields, under the names that `--json` prints.

        Raises:
            OSError: The output cannot be written, as when its reader has closed the pipe.
        """

    def warn(self, message: str) -> None:
        """Reports a warning. It never raises, so that a background thread can call it.

        Args:
            message: The warning's text.
        """


def partial_path(out: Path) -> Path:
    """Returns the file that gets each finished sample while the run goes on."""
    return Path(f"{out}.partial")


class GenerateJob:
    """Generates every sample that is not finished yet. Call `restore`, and then `run`."""

    def __init__(
        self,
        settings: GenerateSettings,
        model: Model,
        prompts: PromptFile,
        finished: FinishedSamples,
        identity: RunIdentity,
        checkpointer: Checkpointer,
        preemption: Preemption,
        report: EventReporter,
    ) -> None:
        self._settings = settings
        self._model = model
        self._prompts = prompts
        self._finished = finished
        self._identity = identity
        self._checkpointer = checkpointer
        self._preemption = preemption
        self._report = report
        self._warn_once = lru_cache(report.warn)
        self._capture = checkpointer.capture("generate")
        self._calls = settings.samples * len(prompts)
        self._engine: JobEngine | None = None
        self._refused = 0
        self._refused_requests = 0
        self._first_refusal = ""
        self.saver = Saver(self._save, settings.save_every, report.warn)
        self._saved_state: dict[str, Any] = {}
        # `finished` is in the order of finishing. A checkpoint holds its first `_durable` samples, as calls
        # or in files. The calls of its first `_released` samples have been removed from the capture.
        self._durable = 0
        self._released = 0
        self._released_tokens = 0

    def restore(self) -> None:
        """Resumes the calls of the store's last checkpoint, and reports what was recovered."""
        last = self._checkpointer.restore([self._capture])
        if last is None:
            self._report("started", calls=self._calls, seed=self._identity.sampling["seed"])
            return
        self._identity.check(last)  # Another run may have taken the store while the model loaded.
        self._released = self._finished.samples_in_files
        self._released_tokens = self._finished.tokens_in_files
        if last.problems:
            call_id, why = next(iter(last.problems.items()))
            lost = f"{len(last.problems):,} samples lack tokens, which will be generated again"
            self._report.warn(f"{lost}, such as {call_id}: {why}")
        finder = CallFinder(self._capture, last.later)
        partial_lengths = []
        for call_id in [*last.prefixes, *last.later]:
            if (prefix := finder.find(call_id, self._is_needed)) is None:
                continue
            if PROMPT_DIGEST not in prefix.metadata:  # Release 0.1.0 kept no digest in a call.
                self._capture.update(
                    call_id, metadata={PROMPT_DIGEST: self._prompts.of_call(call_id).digest()}
                )
            if prefix.finish_reason is None:
                partial_lengths.append(len(prefix.token_ids))
            else:
                self._finished.add(StoredSample.of(prefix, self._prompts.of_call(call_id)))
        self._report(
            "recovered",
            calls=self._calls,
            finished=len(self._finished),
            partial=len(partial_lengths),
            tokens=self._finished.tokens + sum(partial_lengths),
            seed=self._identity.sampling["seed"],
        )

    def _is_needed(self, stored: Prefix) -> bool:
        """Whether to resume a stored call: not if it is empty, is in a file, or has a changed prompt.

        The identity check lets a prompt change only if the server refused it.
        """
        prompt = self._prompts.find(stored.call_id)
        is_empty = stored.finish_reason is None and not len(stored.token_ids)
        if prompt is None or is_empty or self._finished.get(stored.call_id):
            return False
        return stored.metadata.get(PROMPT_DIGEST) in (None, prompt.digest())

    def run(self) -> None:
        """Generates, and writes the output. On a pre-emption, it saves and writes no output.

        Raises:
            SaveError: The store cannot be written at the start.
            EngineError: The server failed, or refused some samples. Refusals still leave an output.
        """
        began = time.monotonic()
        if len(self._finished) < self._calls and not self._preemption.requested:
            if behind := self._save().behind:  # A store that cannot be written fails before the first token.
                raise SaveError(f"{behind:,} samples are behind, because the store is slow or failing")
            with self._partial_output(), self.saver:
                asyncio.run(self._generate_until_stopped())
        if self._preemption.requested:
            return
        seconds = time.monotonic() - began
        out = self._settings.out
        with whole_file(out) as file:
            file.writelines(f"{json.dumps(row)}\n".encode() for row in self._output_rows())
        partial_path(out).unlink(missing_ok=True)
        self._report(
            "done", calls=len(self._finished), generated=self._tokens_generated, seconds=seconds, out=str(out)
        )
        if self._refused:
            raise EngineError(
                f"the server refused {self._refused:,} of {self._calls:,} samples, which {out} lacks. "
                f"The same command generates only those. The first was at {self._first_refusal}"
            )

    @property
    def _tokens_generated(self) -> int:
        return self._engine.tokens_generated if self._engine else 0

    async def _generate_until_stopped(self) -> None:
        """Reports progress while the samples are generated, and cancels them on a pre-emption."""
        began = time.monotonic()
        generating = asyncio.create_task(self._generate_all())
        try:
            while not (await asyncio.wait([generating], timeout=_POLL_SECONDS))[0]:
                if self._preemption.requested:
                    break
                self.saver.check()
                self._report_progress(began)
        finally:
            generating.cancel()
            with suppress(asyncio.CancelledError):
                await generating
        self._report_progress(began)

    def _report_progress(self, began: float) -> None:
        self._report(
            "progress",
            calls=self._calls,
            finished=len(self._finished),
            generated=self._tokens_generated,
            tokens_per_second=self._tokens_generated / max(time.monotonic() - began, 1e-9),
        )

    async def _generate_all(self) -> None:
        """Runs `batch_size` tasks, each of which takes the next call when its own has ended."""
        calls = self._begin_unfinished()
        async with self._model.engine(self._capture, self._identity.server_weights) as self._engine:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(min(self._settings.batch_size, self._calls)):
                        tasks.create_task(self._generate(self._engine, calls))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _begin_unfinished(self) -> Iterator[tuple[Prompt, str]]:
        """Yields the prompt and id of each call that is not finished.

        A call is begun in the capture only when a task takes it, so waiting samples add nothing to a save.
        """
        restored = set(self._capture.calls())
        for prompt in self._prompts:
            request = None
            for call_id in prompt.call_ids(self._settings.samples):
                if self._finished.get(call_id):
                    continue
                if call_id not in restored:
                    request = request or self._model.request(prompt, self._identity.sampling)
                    ids, sampling = request
                    limit = prompt.max_new_tokens or self._settings.max_new_tokens
                    metadata = {PROMPT_DIGEST: prompt.digest()}
                    self._capture.begin(
                        call_id, ids, max_new_tokens=limit, sampling=sampling, metadata=metadata
                    )
                yield prompt, call_id

    async def _generate(self, engine: JobEngine, calls: Iterator[tuple[Prompt, str]]) -> None:
        """Generates one call after another, until the iterator that all tasks share is empty."""
        for prompt, call_id in calls:
            length = len(self._capture.prefix(call_id).prompt_ids)
            context = await engine.context_length()
            if context is not None and length >= context:
                cause = f"{length:,} tokens leave no room in the server's context of {context:,}"
                self._leave_out(prompt, call_id, cause)
                await asyncio.sleep(0)  # A long run of such rows must not hold up the other tasks.
                continue
            try:
                await engine.generate(call_id)
            except EngineError as error:
                if getattr(error, "status", None) not in _ROW_STATUSES:
                    raise
                self._refused_requests += 1
                self._leave_out(prompt, call_id, str(error).removeprefix(f"call {call_id!r}: "))
            else:
                self._finished.add(StoredSample.of(self._capture.prefix(call_id), prompt))

    def _leave_out(self, prompt: Prompt, call_id: str, cause: str) -> None:
        """Gives up a sample that the server cannot take. Its tokens, if any, are kept for the next run."""
        refusal = f"{prompt.where}: {cause}"
        self._refused += 1
        self._first_refusal = self._first_refusal or refusal
        if self._refused_requests >= _MOST_REFUSALS and not len(self._finished):
            raise EngineError(f"the server has refused all {self._refused:,} samples so far: {refusal}")
        self._warn_once(f"leaving out {refusal}")
        if len(self._capture.prefix(call_id).token_ids):
            self._capture.update(call_id, metadata={REFUSED: True})
        else:
            self._capture.release(call_id)

    def _save(self) -> Saved:
        """Saves a checkpoint, and then releases the calls whose samples it now has in files."""
        began = time.monotonic()
        finished_before = len(self._finished)
        self._finished.write_files()
        state = self._identity.to_state()
        # `save` gets no list of `calls`, because it would drop a call that began after the list was made.
        saved = self._checkpointer.save(
            _STEP,
            [self._capture],
            state=dict.fromkeys(state, UNCHANGED) if state == self._saved_state else state,
            policy_version=_STEP,
            timeout=self._preemption.timeout if self._preemption.requested else DEFAULT_TIMEOUT,
        )
        self._saved_state = state
        if not saved.behind:
            self._durable = finished_before
        self._report(
            "saved",
            calls=saved.calls + self._released,
            tokens=saved.tokens + self._released_tokens,
            seconds=time.monotonic() - began,
        )
        for sample in self._finished.between(self._released, self._finished.samples_in_files):
            self._capture.release(sample.call_id)
            self._released += 1
            self._released_tokens += sample.tokens
        return saved

    def _output_rows(self) -> Iterator[dict[str, Any]]:
        for prompt in self._prompts:
            for call_id in prompt.call_ids(self._settings.samples):
                if sample := self._finished.get(call_id):
                    yield sample.row(prompt, self._model.tokenizer)

    @contextmanager
    def _partial_output(self) -> Iterator[None]:
        """While the block runs, a thread appends each sample to `OUT.partial` once a checkpoint holds it.

        Each run writes the file anew, so a line that a kill has cut short does not stay.
        """
        path = partial_path(self._settings.out)
        stopping = threading.Event()
        give_up_at = math.inf

        def write() -> None:
            written = 0
            is_last = False
            try:
                path.unlink(missing_ok=True)  # An earlier run may still have it open.
                with path.open("x", buffering=1, encoding="ascii") as file:
                    while not is_last:
                        is_last = stopping.wait(_POLL_SECONDS)
                        for sample in self._finished.between(written, self._durable):
                            row = sample.row(self._prompts.of_call(sample.call_id), self._model.tokenizer)
                            file.write(f"{json.dumps(row)}\n")
                            written += 1
                            if time.monotonic() > give_up_at:
                                return
            except OSError as error:
                self._report.warn(f"cannot write {path}, and goes on without it: {error.strerror or error}")

        writing = spawn(write)
        try:
            yield
        finally:
            give_up_at = time.monotonic() + _PARTIAL_OUTPUT_SECONDS
            stopping.set()
            writing.result()
