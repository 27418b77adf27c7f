"""Searching the sink for what silent captures streamed after their last answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from rl_checkpoint.checkpoint.handles import Handle, SilentError
from rl_checkpoint.checkpoint.incarnations import Incarnation
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import Streamed, find_streamed
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.pool import spawn


def search(
    run: Run,
    is_silent: Callable[[Incarnation], bool],
    call_ids: list[str],
    workers: Sequence[Handle],
    reading: Deadline,
    limit: Deadline | None = None,
) -> dict[str, str]:
    """Tell the run's incarnations what is found of these calls, and return the calls that met damage.

    Progress renews `reading`. The search also ends at `limit`, if there is one, and has then changed nothing.
    """
    fetcher = Fetcher(run.sink, reading)
    unreported = run.incarnations.unreported(spawn(fetcher.listing).result(limit))
    silent = run.incarnations.select(is_silent)
    keys = {one.source: unreported[one.source] for one in silent if one.source in unreported}
    if not keys or not call_ids:
        return {}

    def find() -> Streamed:
        for worker in workers[:1]:  # A worker does the reading if it can, to keep tokens out of the driver.
            with suppress(SilentError):
                return worker.find_streamed(keys, call_ids, reading)
        return find_streamed(fetcher, keys, call_ids)

    found = spawn(find).result(limit)
    for source, table in found.tables.items():
        run.incarnations.of(source).learn(table)
    return found.problems
