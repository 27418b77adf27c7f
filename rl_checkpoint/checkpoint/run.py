"""What `save`, `restore` and `recover` share: the state of one opening of a store for writing."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rl_checkpoint.capture.interface import CaptureInterface
from rl_checkpoint.checkpoint.incarnations import Incarnations, Search
from rl_checkpoint.checkpoint.lost_steps import CatchUp
from rl_checkpoint.checkpoint.results import lazily
from rl_checkpoint.config import CLOSE_TIMEOUT, DEFAULT_TIMEOUT
from rl_checkpoint.errors import CheckpointError, DamagedError, StorageError
from rl_checkpoint.format import event
from rl_checkpoint.format.manifest import Forward, Manifest, StateFile
from rl_checkpoint.format.prefix import Prefix
from rl_checkpoint.format.receipt import Table
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.freshness import Freshness
from rl_checkpoint.runtime.clock import Clock, Deadline
from rl_checkpoint.runtime.pool import Task, finish, spawn
from rl_checkpoint.sinks.base import Sink, is_durable, is_out_of_space, place_of
from rl_checkpoint.store import sharing
from rl_checkpoint.store.garbage import Needs
from rl_checkpoint.store.history import History
from rl_checkpoint.store.layout import Store
from rl_checkpoint.store.manifest_log import WritableLog
from rl_checkpoint.store.reader import Reader
from rl_checkpoint.store.retention import Retention
from rl_checkpoint.store.state import StateWriter
from rl_checkpoint.store.sweeper import Sweeper


class Run:
    """One epoch of a run. Making it fences every earlier writer. One operation at a time may use it."""

    def __init__(self, store: Store, sink: Sink | None, keep: int, catch_up_steps: int, clock: Clock) -> None:
        store.make()
        self.store, self.clock, self._given_sink = store, clock, sink
        self.sink = store.batches if sink is None else sink
        """Where the captures put their batches."""
        self._outside = None if place_of(self.sink) == place_of(store.batches) else sink
        self.external = self._outside is not None and is_durable(self.sink)
        """Whether the batches stay in a sink outside the store."""
        self.copies = self._outside is not None and not self.external
        """Whether each save must copy them into the store, because the sink is not durable."""

        self.log = WritableLog(store, clock)
        names, is_outside = self.log.id_names, self._outside is not None
        ids = spawn(sharing.claim_run_id, store, names, is_new=self.log.is_first, has_outside_sink=is_outside)
        has_reserve = spawn(lambda: not self.log.opened_on_full_disk and store.keep_reserve(names))
        finish(ids, has_reserve)
        self.ids = ids.result()
        self.retention = Retention(store, self.log, keep, clock)
        self.sweeper = Sweeper(store, clock)
        self.state = StateWriter(store.state, self.log.epoch)
        self.history = History(store, self.log.epoch, clock)
        self.incarnations = Incarnations(self.ids.own[0], self.log.epoch)

        self.is_cache = False
        """Whether going on matters more than the last checkpoint.

        A restore then commits nothing and loads no state, and a save replaces a damaged manifest. On a full
        disk, released calls are deleted before the commit that drops them, since that commit needs room.
        """
        self.names: set[str] = set()
        """The names that captures may have."""
        self.local_captures: list[CaptureInterface] = []
        self.on_close: dict[str, Callable[[], None]] = {}
        """For each host that was asked, what removes its published address."""
        self.state_files: dict[str, StateFile] = {}
        """What `UNCHANGED` stands for."""
        self.checkpoint: Manifest | None = None
        """The one that it has last saved or restored, with the positions of this epoch's captures."""
        self.later = Table()
        """The calls that a restore found to have begun after its checkpoint, and nobody has taken up."""
        self.catch_up = CatchUp(partial(self.history.add, event.CATCH_UP), catch_up_steps)
        self.spent: set[str] = set()
        """The calls that were trained or released in this catch-up. No lost step brings them back."""
        self.keeps_earlier_logs = False
        """Whether the trainer may restore an older step than the newest, and catch up from there."""
        self.log_is_behind = False
        """Whether the last report could not be committed, which is warned of only once."""
        self.has_begun = False
        """Whether it has restored, or tried to save."""
        self.slow_search: Task[Search] | None = None
        """A search that a save could not wait for. It goes on, and the next one takes up its result."""
        self.lost: list[str] = []
        """The batches that the last save found missing from a sink that is not durable."""

        deadline = Deadline(clock, DEFAULT_TIMEOUT)
        if self.external and self.ids.inherited:
            needed = {key for one in self.log.intact() if one.external for key in one.all_calls.keys}
            sharing.pin(Fetcher(self.sink, deadline), self.ids.own[0], sharing.foreign(needed, self.ids))
        if not has_reserve.result():
            self.sweeper.lacks_reserve = True
            with suppress(CheckpointError):
                self.find_kept_steps(deadline)
                self.sweep()
                self.sweeper.wait(Deadline(clock, CLOSE_TIMEOUT))

    def reader(self, deadline: Deadline) -> Reader:
        return Reader(self.store, self.log, self._given_sink, deadline)

    def prefixes(self, calls: Table) -> Mapping[str, Prefix]:
        """They are read from the sink when they are asked for."""
        return lazily(calls, [], Fetcher(self.sink, Deadline(self.clock, DEFAULT_TIMEOUT)), Freshness(), {})

    def find_kept_steps(self, deadline: Deadline) -> dict[int, int]:
        """Raises `DamagedError` if the newest manifest is damaged, and no older step has been restored."""
        if self.retention.steps is None:
            try:
                newest = self.log.newest()
            except DamagedError:  # A reader takes more round trips, and names the steps that still restore.
                newest = None if self.is_cache else self.reader(deadline).read_step(None, lambda found: found)
            self.retention.steps = newest.steps if newest else {}
        return self.retention.steps

    def forward_from(self, policy_version: int | None, answered: Collection[str]) -> Forward:
        """For a checkpoint that these sources have just answered for: which batches may be added to it."""
        positions, suspicions = self.incarnations.positions(answered), self.incarnations.suspicions()
        epoch = 0 if self.copies else self.log.epoch
        return Forward(policy_version, self.ids.own[0], epoch, positions, suspicions=suspicions)

    def commit_again(self, manifest: Manifest) -> None:
        """Commit a kept checkpoint as the newest, with what has been rolled forward."""
        manifest = replace(manifest, kept=self.retention.kept_beside(manifest.step))
        try:
            self.checkpoint = self.retention.commit(manifest)
        except StorageError as error:
            if not is_out_of_space(error):
                raise
            self.sweep(sparing=Needs.of(manifest))
            self.sweeper.wait(Deadline(self.clock, DEFAULT_TIMEOUT))
            forward = replace(manifest.forward, steps=replace(manifest.forward.steps, earlier={}))
            self.checkpoint = self.retention.commit(replace(manifest, forward=forward))

    def sweep(self, *, sparing: Needs | None = None) -> None:
        """Start deleting what nothing needs any more. The kept steps must be known.

        `sparing` is for a full disk. What could roll forward then goes too, unless it is named there.
        """
        files = frozenset(file.name for file in self.state_files.values())
        in_use = Needs.union(
            [Needs(self.incarnations.in_use().union(self.later.keys), files), sparing or Needs()]
        )
        judgement = self.retention.judge(in_use, self.incarnations.marks(), self.state.written)
        if sparing is not None:
            judgement = replace(judgement, spared=())
            self.catch_up.batches_swept()
            if self.is_cache:
                held = self.incarnations.held().union(self.later.keys, sparing.batches)
                judgement = replace(judgement, needs=judgement.needs._replace(batches=held))
        self.sweeper.request(judgement.targets(self.store, self.ids, self._outside))
