"""The state of a `Checkpointer` that has opened its store for writing. All its operations share it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.checkpoint.incarnations import Incarnations, SilentCaptureSearch
from rl_checkpoint.checkpoint.lost_steps import CatchUp
from rl_checkpoint.checkpoint.results import lazy_prefixes
from rl_checkpoint.config import CLOSE_TIMEOUT, DEFAULT_TIMEOUT
from rl_checkpoint.errors import CheckpointError, DamagedError, StorageError
from rl_checkpoint.format.manifest import ForwardState, Manifest, StateFile
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import ReceiptTable
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.threads import Task, spawn, wait_all
from rl_checkpoint.sinks.base import Sink, is_durable, is_out_of_space, place_of
from rl_checkpoint.store import history, sharing
from rl_checkpoint.store.garbage import NeededFiles
from rl_checkpoint.store.history import HistoryWriter
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import WritableLog
from rl_checkpoint.store.reader import StoreReader
from rl_checkpoint.store.retention import Retention
from rl_checkpoint.store.state import StateWriter
from rl_checkpoint.store.sweeper import Sweeper


class WritableRun:
    """One opening of a store for writing, which is called an epoch.

    The constructor fences every earlier writer. Only one operation at a time may use a `WritableRun`.
    """

    def __init__(self, store: Store, sink: Sink | None, keep: int, catch_up_steps: int, clock: Clock) -> None:
        store.make()
        self.store = store
        self.clock = clock
        self._given_sink = sink
        self.sink = store.batches if sink is None else sink
        """Where the captures put their batches."""
        self._outside_sink = None if place_of(self.sink) == place_of(store.batches) else sink
        self.external = self._outside_sink is not None and is_durable(self.sink)
        """Whether the batches stay in a sink outside the store."""
        self.copies_batches = self._outside_sink is not None and not self.external
        """Whether each save must copy them into the store, because the sink is not durable."""

        self.log = WritableLog(store, clock)
        names = self.log.id_names
        is_outside = self._outside_sink is not None
        ids = spawn(sharing.claim_run_id, store, names, is_new=self.log.is_first, has_outside_sink=is_outside)
        # The reserve is a file that is deleted when the disk is full, to leave room for opening the store.
        has_reserve = spawn(lambda: not self.log.opened_on_full_disk and store.keep_reserve(names))
        wait_all(ids, has_reserve)
        self.ids = ids.result()
        self.retention = Retention(store, self.log, keep, clock)
        self.sweeper = Sweeper(store, clock)
        self.state = StateWriter(store.state, self.log.epoch)
        self.history = HistoryWriter(store, self.log.epoch, clock)
        self.incarnations = Incarnations(self.ids.own[0], self.log.epoch)

        self.is_cache = False
        """Whether going on matters more than the last checkpoint, as it does for the gateway.

        A restore then commits nothing and loads no state, and a save replaces a damaged manifest. On a full
        disk, released calls are deleted before the commit that drops them, since that commit needs room.
        """
        self.names: set[str] = set()
        """The names for which a capture or a spec has been made."""
        self.local_captures: list[CaptureInterface] = []
        self.on_close: dict[str, Callable[[], None]] = {}
        """For each host that was contacted, the function that removes its published address."""
        self.state_files: dict[str, StateFile] = {}
        """The file of each state entry that was last saved or restored. An `UNCHANGED` entry reuses it."""
        self.checkpoint: Manifest | None = None
        """The checkpoint that was last saved or restored, with the positions of this epoch's captures."""
        self.later = ReceiptTable()
        """The calls that began after the restored checkpoint, until the trainer asks for them again."""
        self.catch_up = CatchUp(partial(self.history.add, history.CATCH_UP), catch_up_steps)
        self.consumed: set[str] = set()
        """The calls that were trained or released in this catch-up. No lost step brings them back."""
        self.keeps_earlier_logs = False
        """Whether the trainer may restore an older step than the newest, and catch up from there."""
        self.checks_own_inputs = False
        """Whether the caller compares a stored call's prompt and settings before it resumes the call."""
        self.log_is_behind = False
        """Whether the last report could not be committed. Only the first such failure in a row is logged."""
        self.has_begun = False
        """Whether this run may save: it has restored, found the store empty, or started over on purpose."""
        self.slow_search: Task[SilentCaptureSearch] | None = None
        """A search that outlasted its save. It keeps running, and the next save uses its result."""
        self.lost_batches: list[str] = []
        """The batches that the last save found missing from a sink that is not durable."""

        deadline = Deadline(clock, DEFAULT_TIMEOUT)
        # This store is a copy that shares its sink with the original. A pin keeps the original from sweeping
        # the batches that the copy needs.
        if self.external and self.ids.inherited:
            needed = {
                key for manifest in self.log.intact() if manifest.external for key in manifest.all_calls.keys
            }
            sharing.pin(Fetcher(self.sink, deadline), self.ids.own[0], sharing.foreign(needed, self.ids))
        # The disk is full, so garbage is deleted now, before anything else is written.
        if not has_reserve.result():
            self.sweeper.lacks_reserve = True
            with suppress(CheckpointError):
                self.find_kept_steps(deadline)
                self.sweep()
                self.sweeper.wait(Deadline(clock, CLOSE_TIMEOUT))

    def reader(self, deadline: Deadline) -> StoreReader:
        """Returns a reader of this store and its sink."""
        return StoreReader(self.store, self.log, self._given_sink, deadline)

    def prefixes(self, calls: ReceiptTable) -> Mapping[str, Prefix]:
        """Returns the prefixes of these calls, which are read from the sink on first use."""
        return lazy_prefixes(
            calls, [], Fetcher(self.sink, Deadline(self.clock, DEFAULT_TIMEOUT)), Freshness(), {}
        )

    def find_kept_steps(self, deadline: Deadline) -> dict[int, int]:
        """Returns the manifest number of each kept step, and reads them from the store the first time.

        It raises `DamagedError` if the newest manifest is damaged, and no older step has been restored.
        """
        if self.retention.steps is None:
            try:
                newest = self.log.newest()
            # A `StoreReader` is slower, but its error names the steps that can still be restored.
            except DamagedError:
                newest = None if self.is_cache else self.reader(deadline).read_step(None, lambda found: found)
            self.retention.steps = newest.steps if newest else {}
        return self.retention.steps

    def forward_from(self, policy_version: int | None, answered: Collection[str]) -> ForwardState:
        """Returns the part of a new manifest that says which later batches may roll forward.

        `answered` has the sources of the captures that have just reported for this checkpoint.
        """
        positions = self.incarnations.positions(answered)
        suspicions = self.incarnations.suspicions()
        epoch = 0 if self.copies_batches else self.log.epoch
        return ForwardState(policy_version, self.ids.own[0], epoch, positions, suspicions=suspicions)

    def commit_again(self, manifest: Manifest) -> None:
        """Commits a changed copy of a kept checkpoint as the newest.

        On a full disk, it sweeps and retries.
        """
        manifest = replace(manifest, kept=self.retention.kept_beside(manifest.step))
        try:
            self.checkpoint = self.retention.commit(manifest)
        except StorageError as error:
            if not is_out_of_space(error):
                raise
            self.sweep(sparing=NeededFiles.of(manifest))
            self.sweeper.wait(Deadline(self.clock, DEFAULT_TIMEOUT))
            forward = replace(manifest.forward, steps=replace(manifest.forward.steps, earlier={}))
            self.checkpoint = self.retention.commit(replace(manifest, forward=forward))

    def sweep(self, *, sparing: NeededFiles | None = None) -> None:
        """Starts to delete, in the background, what nothing needs any more. The kept steps must be known.

        Pass `sparing` only when the disk is full. The batches that could roll forward are then deleted too,
        except those that it names.
        """
        files = frozenset(file.name for file in self.state_files.values())
        in_use = NeededFiles.union(
            [NeededFiles(self.incarnations.in_use().union(self.later.keys), files), sparing or NeededFiles()]
        )
        judgement = self.retention.judge(in_use, self.incarnations.marks(), self.state.written)
        if sparing is not None:
            judgement = replace(judgement, spared=())
            self.catch_up.batches_swept()
            if self.is_cache:
                held = self.incarnations.held().union(self.later.keys, sparing.batches)
                judgement = replace(judgement, needs=judgement.needs._replace(batches=held))
        self.sweeper.request(judgement.targets(self.store, self.ids, self._outside_sink))
