"""The entry point of a `generate` run: the checks before any work, and the stop on a pre-emption.

A pre-emption is a scheduler's signal or an approaching time limit. The generating itself is in `job.py`.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from rl_checkpoint import Checkpointer, SaveConfig
from rl_checkpoint.errors import InvalidValueError
from rl_checkpoint.generate.identity import GenerateSettings, RunIdentity, began_under_older_rules
from rl_checkpoint.generate.job import EventReporter, GenerateJob, partial_path
from rl_checkpoint.generate.models import LocalModel, Model, ServedModel
from rl_checkpoint.generate.prompts.file import PromptFile
from rl_checkpoint.generate.samples import FinishedSamples
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.output import check_writable
from rl_checkpoint.runtime.threads import spawn
from rl_checkpoint.sinks import open_folder
from rl_checkpoint.site.preemption import Preemption
from rl_checkpoint.site.profile import load_profile


def generate(settings: GenerateSettings, report: EventReporter) -> int:
    """Runs the job to its end or to a pre-emption, and returns the exit status."""
    profile = load_profile(settings.profile)
    # Every library falls back on OMP_NUM_THREADS. If the user set it, the profile's more specific
    # variables would override that choice, so none of them is set.
    if "OMP_NUM_THREADS" not in os.environ:
        for name, value in profile.environment.items():
            os.environ.setdefault(name, value)
    config = replace(profile.config, stream_every=settings.stream_every)
    preemption = Preemption(profile=profile)

    def report_stop() -> None:
        with suppress(OSError):  # The same signal may have ended the program that reads the output.
            report("stopped", reason=preemption.reason, status=preemption.exit_status)

    try:
        with preemption, _ExitWatchdog(preemption, report_stop) as watchdog:
            _check_and_run(settings, config, preemption, watchdog, report)
    except SystemExit:
        if preemption.reason is None:
            raise
        report_stop()
        return preemption.exit_status
    return 0


def _check_and_run(
    settings: GenerateSettings,
    config: SaveConfig,
    preemption: Preemption,
    watchdog: "_ExitWatchdog",
    report: EventReporter,
) -> None:
    """Runs every check, and opens the store for writing only when all have passed."""
    for written in (settings.out, partial_path(settings.out)):
        if written.exists() and settings.prompts.exists() and written.samefile(settings.prompts):
            raise InvalidValueError(f"--out {settings.out} would overwrite the prompts")
    if settings.out.resolve() == Path(settings.store).resolve():
        raise InvalidValueError("--out and --store must be different paths")
    store = open_folder(settings.store)
    last = None
    if store.exists():
        # Opening the store for writing would stop a run that is still using it.
        with Checkpointer(settings.store, read_only=True) as reader:
            last = reader.restore()
    settings = replace(settings, reading=replace(settings.reading, older_rules=began_under_older_rules(last)))
    warn_once = lru_cache(report.warn)  # Many rows may have the same fault.
    prompts = PromptFile(settings.prompts, settings.reading, warn_once)
    check_writable(settings.out)
    finished = FinishedSamples(store, report.warn)
    identity = RunIdentity(settings, prompts, finished)
    identity.check(last)

    model: Model
    if settings.server is None:
        model = LocalModel(settings, warn_once)
    else:
        model = ServedModel(
            settings, warn_once, needs_tokenizer=prompts.has_text or bool(settings.sampling.stop)
        )
    model.check_sampling(settings.sampling)
    if not identity.has_same_prompts:  # A restart does not wait for every prompt to be tokenized again.
        for prompt in prompts:
            model.request(prompt, identity.sampling)
    identity.model = model.identity()
    identity.check(last)  # The first check could not compare the model, which was not loaded yet.
    del last  # The job restores the calls itself, so this copy would only take up memory.
    if isinstance(model, ServedModel):
        comparing = model.fingerprint(identity.server_weights, is_complete=identity.is_complete)
        identity.server_weights = asyncio.run(comparing)

    with Checkpointer(settings.store, config=config) as checkpointer:
        job = GenerateJob(settings, model, prompts, finished, identity, checkpointer, preemption, report)
        job.restore()
        watchdog.save = job.saver.request
        job.run()


class _ExitWatchdog:
    """Ends a process that is asked to stop while its main thread is too busy to notice.

    Loading a model, a long decoding step and a store that hangs cannot be interrupted safely. The store
    survives a kill at any moment, though. So if the main thread does not leave the `with` block in time, the
    watchdog's thread saves a checkpoint, calls `report_stop` and ends the process.
    """

    def __init__(self, preemption: Preemption, report_stop: Callable[[], None]) -> None:
        self.save: Callable[[], futures.Future[bool]] | None = None
        """Starts a save. While this is None, a pre-emption ends the process at once, with nothing saved.

        So the caller sets it first, then checks `Preemption.requested`, and only then generates a token.
        """
        self._preemption = preemption
        self._report_stop = report_stop
        self._exited = threading.Event()

    def __enter__(self) -> Self:
        self._watching = spawn(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        self._exited.set()
        self._watching.result()

    def _watch(self) -> None:
        preemption = self._preemption
        while not preemption.requested:
            if self._exited.wait(Clock.poll):
                return
        if self.save is not None:
            if self._exited.wait(preemption.timeout):
                return
            futures.wait([self.save()], 3 * preemption.timeout)
        if not self._exited.is_set():
            # Printing blocks if the program that reads the output hangs, so it needs a timeout too.
            spawn(self._report_stop).wait(Deadline(Clock(), 2 * preemption.timeout))
            os._exit(preemption.exit_status)
