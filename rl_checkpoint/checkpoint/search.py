"""Searching the sink for what silent captures streamed after their last answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from rl_checkpoint.checkpoint.handles import Handle, SilentError
from rl_checkpoint.checkpoint.incarnations import Incarnation, Search
from rl_checkpoint.checkpoint.run import Run
from rl_checkpoint.errors import CheckpointError, TimedOutError
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import find_streamed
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

    Progress renews `reading`. At `limit` this raises, but the search goes on, so that even on a slow sink
    a later save gains by it.
    """
    if limit and run.slow_search:
        if not run.slow_search.wait(limit):
            raise TimedOutError("an earlier save's search of the sink is still under way")
        earlier, run.slow_search = run.slow_search, None
        with suppress(CheckpointError):
            earlier.result().apply()
    fetcher = Fetcher(run.sink, reading)
    unreported = run.incarnations.unreported(spawn(fetcher.listing).result(limit))
    silent = {one: one.heard for one in run.incarnations.select(is_silent) if one.source in unreported}
    keys = {one.source: unreported[one.source] for one in silent}
    if not keys or not call_ids:
        return {}

    def find() -> Search:
        for worker in workers[:1]:  # A worker does the reading if it can, to keep tokens out of the driver.
            with suppress(SilentError):
                return Search(worker.find_streamed(keys, call_ids, reading), silent)
        return Search(find_streamed(fetcher, keys, call_ids), silent)

    task = spawn(find)
    if not task.wait(limit):
        run.slow_search = task
        raise TimedOutError("the sink did not answer within the save's timeout")
    found = task.result()
    found.apply()
    return found.streamed.problems
