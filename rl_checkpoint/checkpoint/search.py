"""Starts searches of the sink for the tokens that captures streamed and never reported to the driver.

`save` and `recover` search for the calls of captures that do not answer, and `restore` searches for what
rolls forward. This file chooses the batches and shares them out among workers. `read/streamed_records.py`
reads them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from rl_checkpoint.checkpoint.handles import CaptureHandle, SilentError
from rl_checkpoint.checkpoint.incarnations import Incarnation, SilentCaptureSearch
from rl_checkpoint.checkpoint.run import WritableRun
from rl_checkpoint.errors import CheckpointError, TimedOutError
from rl_checkpoint.read.fetch import Fetcher
from rl_checkpoint.read.streamed_records import StreamedCalls, StreamedQuery, find_streamed
from rl_checkpoint.runtime.clock import Deadline
from rl_checkpoint.runtime.threads import spawn

# Each searcher is sent all the known chains, so their number is limited.
_MAX_SEARCHERS = 16


def search(
    run: WritableRun,
    is_silent: Callable[[Incarnation], bool],
    call_ids: list[str],
    workers: Sequence[CaptureHandle],
    reading: Deadline,
    limit: Deadline | None = None,
) -> dict[str, str]:
    """Searches the silent captures' batches for these calls, and adds what it finds to `run.incarnations`.

    It returns the problems of the calls that met a damaged batch. `reading` bounds each wait for the sink. At
    `limit`, this raises `TimedOutError` while the search goes on in the background, so that even on a slow
    sink a later save gets its result.
    """
    if limit and run.slow_search:
        if not run.slow_search.wait(limit):
            raise TimedOutError("an earlier save's search of the sink is still under way")
        earlier = run.slow_search
        run.slow_search = None
        with suppress(CheckpointError):
            earlier.result().apply()
    fetcher = Fetcher(run.sink, reading)
    unreported = run.incarnations.unreported(spawn(fetcher.listing).result(limit))
    silent = {
        incarnation: incarnation.report_number
        for incarnation in run.incarnations.select(is_silent)
        if incarnation.source in unreported
    }
    keys = {incarnation.source: unreported[incarnation.source] for incarnation in silent}
    if not keys or not call_ids:
        return {}

    task = spawn(
        lambda: SilentCaptureSearch(find_through(workers, fetcher, StreamedQuery(keys, call_ids)), silent)
    )
    if not task.wait(limit):
        run.slow_search = task
        raise TimedOutError("the sink did not answer within the save's timeout")
    found = task.result()
    found.apply()
    return found.streamed.problems


def find_through(workers: Sequence[CaptureHandle], fetcher: Fetcher, query: StreamedQuery) -> StreamedCalls:
    """Shares a search out among the workers, by source, to keep the tokens out of the driver.

    The driver searches a share itself if there is no worker, or if that share's worker does not answer.
    """
    sources = list(query.keys)
    count = min(len(sources), len(workers) or 1, _MAX_SEARCHERS)

    def find(index: int) -> StreamedCalls:
        share = query._replace(keys={source: query.keys[source] for source in sources[index::count]})
        for worker in workers[index : index + 1]:
            with suppress(SilentError):
                return worker.find_streamed(share, fetcher.deadline)
        return find_streamed(fetcher, share)

    combined = StreamedCalls.nothing()
    for task in [spawn(find, index) for index in range(count)]:
        # Every field of a `StreamedCalls` is a dict, so the shares are merged field by field.
        for merged, part in zip(combined, task.result(), strict=True):
            merged.update(part)  # type: ignore[attr-defined]
    return combined
