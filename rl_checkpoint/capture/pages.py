"""Many growing buffers in one array, so that a decode step is one scatter and a batch is one gather.

This works like a paged KV cache. A *buffer* is one growing sequence of items, such as one call's tokens. Its
items lie in *pages* of a fixed size, which it takes from the pool as it grows, and returns when it is closed.
An item can have a part in each of several parallel arrays, the *planes*: a token has an id and a log-prob.

The buffer of a restored call begins with a *base*: items that stay in the `Block` into which the restore read
them. Its pages hold only the items after those, so restoring copies nothing.

Invariants:

1. A buffer holds the items below its entry in `lengths`, and these never change. A write goes beyond that
   entry, and counts only once the caller has raised the entry. So an interrupted write changes nothing.
2. Only `read` and `gather` may be used without the owner's lock, and only on buffers that stay open
   meanwhile. They fetch `_pages` and `_planes` in one statement, and `compact` replaces both in one
   statement, so a reader never sees one without the other.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rl_checkpoint.format.arrays import Numbers, Objects, bounds_of, numbers
from rl_checkpoint.format.codec import Bytes

_PAGE_ITEMS = 64
_LEAST_PAGE_BYTES = 256
_MOST_PAGE_BYTES = 4_096
_GATHER_BYTES = 2**20
"""A gather copies at most this many bytes at a time, so that they stay in the processor's cache."""
_SMALL_POOL_BYTES = 2**24
"""A pool up to this size is not worth compacting."""
_SMALL_BLOCK_BYTES = 2**16
"""A block up to this size is not worth compacting."""
_NO_PAGES = array("i")
"""The page table that all buffers without pages share. It must be replaced, and never added to."""


class Vector:
    """A growable array of integers, with two ways to reach the same memory.

    Use `array` for NumPy operations, and `view` for a single entry, which a memoryview reads and writes
    much faster.
    """

    __slots__ = ("array", "view")

    def __init__(self, dtype: type[Any] = np.int64) -> None:
        self.array: Numbers = np.zeros(0, dtype)
        self.view = self.array.data

    def reserve(self, size: int) -> None:
        """Grows to at least this many entries. The new ones are zero."""
        grown = enlarged(self.array, size, 0)
        # No function is called between these two statements, so Ctrl-C cannot separate them.
        self.array = grown
        self.view = grown.data


def enlarged(values: NDArray[Any], size: int, filler: Any) -> NDArray[Any]:
    """Returns the array with at least `size` rows, of which the new ones hold `filler`."""
    if size <= len(values):
        return values
    # Zeros take no memory until they are written. Many fields are all zeros, so column-major order keeps each
    # field on memory pages of its own.
    grown = np.zeros((size, *values.shape[1:]), values.dtype, order="F")
    grown[: len(values)] = values
    if values.dtype == object:
        grown[len(values) :].fill(filler)
    elif filler:
        grown[len(values) :] = filler
    return grown


class Block:
    """The items that some restored calls arrived with, laid end to end in each plane. They never change.

    Slot `i` has the items from `bounds[i]` to `bounds[i + 1]`. `read` needs no lock, because the planes and
    their bounds are kept in one attribute and replaced together.
    """

    __slots__ = ("_contents", "_is_open", "_open_items", "_width")

    def __init__(self, planes: Sequence[memoryview], bounds: Numbers, width: int) -> None:
        self._contents = (planes, bounds)
        self._width = width
        self._is_open = np.ones(len(bounds) - 1, np.bool_)
        self._open_items = int(bounds[-1])

    def read(self, slot: int, start: int, end: int, plane: int) -> memoryview:
        """Returns a view of some items of one slot."""
        planes, bounds = self._contents
        first = bounds.item(slot)
        return planes[plane][(first + start) * self._width : (first + end) * self._width]

    def close(self, slot: int) -> None:
        """Gives up a slot. Once three quarters of the items are given up, the rest move to smaller arrays.

        Without that, one long-lived call would keep the whole block in memory.
        """
        planes, bounds = self._contents
        self._is_open[slot] = False
        self._open_items -= bounds.item(slot + 1) - bounds.item(slot)
        if len(planes[0]) > max(_SMALL_BLOCK_BYTES, 4 * self._open_items * self._width):
            starts = bounds[:-1][self._is_open] * self._width
            ends = bounds[1:][self._is_open] * self._width
            pieces = list(map(slice, starts.tolist(), ends.tolist()))
            planes = [memoryview(b"".join([plane[piece] for piece in pieces])) for plane in planes]
            self._contents = planes, bounds_of(np.diff(bounds) * self._is_open)


class PagePool:
    """Buffers whose items take `width` bytes in each of `planes` parallel arrays. A buffer is an index."""

    def __init__(self, width: int, planes: int = 1) -> None:
        self.width = width
        item_bytes = width or 1
        wanted_items = max(_PAGE_ITEMS, _LEAST_PAGE_BYTES // item_bytes)
        self._page_items = max(1, min(wanted_items, _MOST_PAGE_BYTES // item_bytes))
        """How many items a page holds."""
        self._item = np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")
        self.lengths = Vector()
        """How many items each buffer holds."""
        self.page_ends = Vector()
        """The length at which each buffer's current page is full. 0 means that the page must be looked up."""
        self.offsets = Vector()
        """While a buffer is shorter than its page end, its next item goes to its offset plus its length."""
        self._bases = Vector()
        """How many items each buffer's base has."""
        self._blocks: Objects = np.empty(0, object)
        """The block that holds each buffer's base, or None."""
        self._block_slots = Vector(np.int32)
        self.capacity = 0
        """How many buffers the vectors have entries for."""
        self._pages: list[array[int]] = []
        """Each buffer's page table: the numbers of its pages, in order."""
        self._closed_buffers: list[int] = []
        self._planes = [np.empty(0, np.uint8) for _ in range(planes)]
        self._free_pages = array("i")
        self._pages_used = 0
        """How many pages have ever been handed out, including those that are free again."""
        self._page_numbers = array("i")
        """The numbers 0, 1, 2, ... of all the pages, from which page tables are sliced."""
        self._make_views()

    @property
    def is_empty(self) -> bool:
        return len(self._closed_buffers) == len(self._pages)

    def reserve(self, buffers: int) -> None:
        """Makes room for this many more buffers."""
        if (needed := len(self._pages) - len(self._closed_buffers) + buffers) > self.capacity:
            size = max(needed, 2 * self.capacity + 8)
            for vector in (self.lengths, self.page_ends, self.offsets, self._bases, self._block_slots):
                vector.reserve(size)
            self._blocks = enlarged(self._blocks, size, None)
            self.capacity = size

    def open(self) -> int:
        """Returns a new, empty buffer."""
        if self._closed_buffers:
            return self._closed_buffers.pop()
        self.reserve(1)
        self._pages.append(_NO_PAGES)
        return len(self._pages) - 1

    def open_many(self, count: int) -> Numbers:
        """Returns this many new, empty buffers."""
        self.reserve(count)
        reused = [self._closed_buffers.pop() for _ in range(min(count, len(self._closed_buffers)))]
        first = len(self._pages)
        self._pages += [_NO_PAGES] * (count - len(reused))
        return np.concatenate([numbers(reused), np.arange(first, len(self._pages))])

    def set_bases(self, buffers: Numbers, planes: Sequence[NDArray[Any]], bounds: Numbers) -> None:
        """Starts new buffer `i` with items `bounds[i]` to `bounds[i + 1]` of `planes`, without a copy.

        The arrays must never change afterwards.
        """
        views = [plane.reshape(-1).view(np.uint8).data for plane in planes]
        self._blocks[buffers] = Block(views, bounds, self.width)
        self._block_slots.array[buffers] = np.arange(len(buffers))
        self._bases.array[buffers] = self.lengths.array[buffers] = bounds[1:] - bounds[:-1]

    def close(self, buffer: int) -> None:
        """Frees a buffer's pages, and lets its index be reused."""
        pages = self._pages[buffer]
        self._pages[buffer] = _NO_PAGES
        block = self._blocks[buffer]
        self._blocks[buffer] = None
        self.lengths.view[buffer] = self.page_ends.view[buffer] = self._bases.view[buffer] = 0
        self._free_pages += pages
        self._closed_buffers.append(buffer)
        if block:
            block.close(self._block_slots.view[buffer])

    @property
    def is_sparse(self) -> bool:
        """Whether the pool is large and over three quarters free, so that `compact` is worth calling."""
        used_bytes = self._pages_used * self._page_items * self.width
        return 4 * len(self._free_pages) > 3 * self._pages_used and used_bytes > _SMALL_POOL_BYTES

    def compact(self) -> None:
        """Moves the open buffers into smaller arrays. A read that has already begun keeps the old ones."""
        moved = np.frombuffer(b"".join(self._pages), np.int32)
        page_bytes = self._page_items * self.width
        planes = [plane.reshape(-1, page_bytes).take(np.append(moved, 0), axis=0) for plane in self._planes]
        planes = [plane.reshape(-1) for plane in planes]
        free = array("i")
        in_order = self._page_numbers[: len(moved)]
        bounds = [0, *accumulate(map(len, self._pages))]
        pages = [in_order[first:end] or _NO_PAGES for first, end in pairwise(bounds)]
        used = len(moved)
        self.page_ends.array[:] = 0
        try:
            self._drop_views()
            # No function is called among these statements, so neither Ctrl-C nor a reader can come between.
            self._pages, self._planes = pages, planes  # Invariant 2 needs a single statement.
            self._page_numbers = in_order
            self._free_pages = free
            self._pages_used = used
            self._make_views()
        except BaseException:
            self._make_views()
            raise

    # Pages.

    def keep_spare_pages(self) -> None:
        """Adds free pages ahead of a long read, since growing while a reader holds the arrays copies them."""
        if len(self._page_numbers) - self._pages_used + len(self._free_pages) < self._pages_used // 16:
            self._resize(self._pages_used + self._pages_used // 8)

    def _allocate_pages(self, count: int) -> "array[int]":
        reused = min(count, len(self._free_pages))
        if (end := self._pages_used + count - reused) > len(self._page_numbers):
            self._resize(end + end // 8)
        pages = self._page_numbers[self._pages_used : end]
        self._pages_used = end
        if reused:
            pages = self._free_pages[-reused:] + pages
            del self._free_pages[-reused:]
        return pages

    def _resize(self, pages: int) -> None:
        page_bytes = self._page_items * self.width
        # The extra page is for `gather`, which reads up to a page past the end of what it needs.
        nbytes = (pages + 1) * page_bytes
        used = self._pages_used * page_bytes
        try:
            self._drop_views()
            for at in range(len(self._planes)):
                if not (used < nbytes <= 2 * used and self._grow_in_place(at, nbytes)):
                    plane = np.empty(nbytes, np.uint8)
                    plane[:used] = self._planes[at][:used]
                    self._planes[at] = plane
            self._page_numbers.frombytes(np.arange(len(self._page_numbers), pages, dtype=np.int32).tobytes())
            self._make_views()
        except BaseException:
            self._make_views()
            raise

    def _grow_in_place(self, at: int, nbytes: int) -> bool:
        """Tries to grow a plane by remapping it, with no copy. NumPy refuses while it is being read."""
        self._planes[at].flags.writeable = False  # NumPy would otherwise fill the new part with zeros.
        try:
            self._planes[at].resize(nbytes)
        except ValueError:
            return False
        return True

    def _drop_views(self) -> None:
        """Drops the memoryviews of the planes, since NumPy cannot resize an array that has any."""
        self._views: list[memoryview] = []

    def _make_views(self) -> None:
        for plane in self._planes:
            plane.flags.writeable = True
        self._views = [plane.data for plane in self._planes]

    def _pages_of(self, buffer: int, count: int) -> "array[int]":
        """Returns a buffer's page table, after adding pages until it has at least `count`."""
        pages = self._pages[buffer]
        if count > len(pages):
            if pages:
                pages += self._allocate_pages(count - len(pages))
            else:
                pages = self._pages[buffer] = self._allocate_pages(count)
        return pages

    def advance_page(self, buffer: int) -> int:
        """Finds or allocates the page for a buffer's next item, sets its offset, and returns its page end."""
        size = self._page_items
        base = self._bases.view[buffer]
        page_index = (self.lengths.view[buffer] - base) // size
        page = self._pages_of(buffer, page_index + 1)[page_index]
        self.offsets.view[buffer] = (page - page_index) * size - base
        page_end = self.page_ends.view[buffer] = base + (page_index + 1) * size
        return page_end

    def advance_pages(self, buffers: Numbers) -> None:
        """Does `advance_page` for many buffers at once."""
        size = self._page_items
        bases = self._bases.array[buffers]
        tables = self._pages
        page_indices = (self.lengths.array[buffers] - bases) // size
        listed = buffers.tolist()
        page_counts = np.fromiter(map(len, map(tables.__getitem__, listed)), np.int64, len(listed))
        is_full = page_counts == page_indices
        full = buffers[is_full].tolist()
        pages = np.empty(len(listed), np.int64)
        taken = self._allocate_pages(len(full))
        for buffer, page in zip(full, taken, strict=True):
            if table := tables[buffer]:
                table.append(page)
            else:
                tables[buffer] = array("i", (page,))
        pages[is_full] = taken
        if len(full) < len(listed):
            others = zip(buffers[~is_full].tolist(), page_indices[~is_full].tolist(), strict=True)
            pages[~is_full] = [tables[buffer][page_index] for buffer, page_index in others]
        self.offsets.array[buffers] = (pages - page_indices) * size - bases
        self.page_ends.array[buffers] = bases + (page_indices + 1) * size

    # Writing.

    def write(self, buffer: int, count: int, *planes: Sequence[Bytes]) -> None:
        """Writes `count` items after a buffer's last, and leaves raising its length to the caller.

        Each plane's bytes may come in several pieces.
        """
        if not (count and self.width):
            return
        size = self._page_items
        start = self.lengths.view[buffer] - self._bases.view[buffer]
        first = start // size
        end = (start + count - 1) // size + 1
        pages = self._pages_of(buffer, end)
        page = pages[first]
        skipped = start % size * self.width
        size *= self.width
        # Pages that are adjacent in the pool are written as one range.
        if end - first == 1 or pages[first:end] == self._page_numbers[page : page + end - first]:
            for view, pieces in zip(self._views, planes):  # noqa: B905
                at = page * size + skipped
                for piece in pieces:
                    view[at : (at := at + len(piece))] = piece
            return
        for view, pieces in zip(self._views, planes, strict=True):
            data = memoryview(b"".join(pieces))
            at = -skipped
            for page in pages[first:end]:
                part = data[max(at, 0) : at + size]
                target = page * size - min(at, 0)
                view[target : target + len(part)] = part
                at += size

    def scatter(self, buffers: Numbers, lengths: Numbers, *planes: NDArray[Any]) -> None:
        """Writes one item after the last of each of these distinct buffers, which have these `lengths`."""
        if not self.width:
            return
        if len(at_page_end := np.flatnonzero(lengths >= self.page_ends.array[buffers])):
            self.advance_pages(buffers[at_page_end])
        positions = self.offsets.array[buffers] + lengths
        for plane, values in zip(self._planes, planes, strict=True):
            plane.view(self._item)[positions] = values.reshape(-1).view(self._item)

    # Reading.

    def read(self, buffer: int, start: int, end: int, plane: int = 0) -> memoryview:
        """Returns a read-only copy of items `start` to `end` of one buffer."""
        if not (end > start and self.width):
            return memoryview(b"")
        if start < (base := self._bases.view[buffer]):
            first = self._blocks[buffer].read(self._block_slots.view[buffer], start, min(end, base), plane)
            return memoryview(b"".join([first, self.read(buffer, base, end, plane)]))
        start -= base
        end -= base
        size = self._page_items
        width = self.width
        tables, planes = self._pages, self._planes  # Invariant 2 needs a single statement.
        pages = np.frombuffer(tables[buffer][start // size : (end - 1) // size + 1], np.int32)
        data = planes[plane].reshape(-1, size * width).take(pages, axis=0).reshape(-1).data
        skipped = start % size * width
        return data[skipped : skipped + (end - start) * width].toreadonly()

    def gather(self, buffers: Numbers, starts: Numbers, ends: Numbers) -> memoryview:
        """Returns a copy of a range of each buffer, laid end to end, and plane after plane.

        To do this in one NumPy assignment, the wanted part of each page is copied as if it were a whole page
        long. The parts are copied in order, so each one overwrites the excess of the one before.
        """
        size = self._page_items
        width = self.width
        counts = ends - starts
        if not (total := int(counts.sum())):
            return memoryview(b"")
        if not counts.all():
            buffers, starts, ends, counts = (values[counts > 0] for values in (buffers, starts, ends, counts))
        bases = self._bases.array[buffers]
        if (starts < bases).any():  # Only a record that is written again reaches into a base.
            wanted = list(zip(buffers.tolist(), starts.tolist(), ends.tolist(), strict=True))
            copies = [self.read(*piece, plane) for plane in range(len(self._planes)) for piece in wanted]
            return memoryview(b"".join(copies))
        starts = starts - bases
        ends = ends - bases
        firsts = starts // size
        lasts = (ends - 1) // size + 1
        skipped = starts % size
        page_ranges = zip(buffers.tolist(), firsts.tolist(), lasts.tolist(), strict=True)
        tables, planes = self._pages, self._planes  # Invariant 2 needs a single statement.
        pages = np.frombuffer(b"".join([tables[buffer][a:b] for buffer, a, b in page_ranges]), np.int32)
        # `sources` and `targets` give, for each page, the item at which its copy starts in the plane and in
        # the result. Only the first page of a range skips any items.
        page_counts = lasts - firsts
        first_pages = np.cumsum(page_counts) - page_counts
        sources = pages * np.int64(size)
        targets = np.repeat(np.cumsum(counts) - counts - skipped - first_pages * size, page_counts)
        targets += np.arange(0, len(pages) * size, size)
        sources[first_pages] += skipped
        targets[first_pages] += skipped
        data = np.empty((len(planes) * total + size) * width, np.uint8)
        step = _GATHER_BYTES // (size * width)
        for at, plane in enumerate(planes):
            source = self._windows(plane)
            target = self._windows(data[at * total * width :])
            for first in range(0, len(pages), step):
                target[targets[first : first + step]] = source[sources[first : first + step]]
        return data[: -size * width].data.toreadonly()

    def _windows(self, data: NDArray[np.uint8]) -> NDArray[np.void]:
        """Returns a view whose entry `i` is a page's worth of bytes, starting at item `i`."""
        count = len(data) // self.width - self._page_items + 1
        return np.ndarray(count, f"V{self._page_items * self.width}", data, strides=(self.width,))


class TokenPool(PagePool):
    """The pool of token ids and log-probs.

    `ids` and `logprobs` are typed views of the two planes. They are replaced when the pool grows, so do not
    keep them across a call that may allocate a page.
    """

    def __init__(self) -> None:
        super().__init__(4, planes=2)

    def _drop_views(self) -> None:
        super()._drop_views()
        self.ids = self.logprobs = cast(Any, None)

    def _make_views(self) -> None:
        super()._make_views()
        self.ids = self._views[0].cast("I")
        self.logprobs = self._views[1].cast("f")


class ColumnPool(PagePool):
    """The rows of one column, for all calls in which it has one dtype and row shape."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._buffers: Numbers = np.full(1, -1)
        """Each call's buffer, by its row in the call table, or -1. The last entry is always -1, so that
        `buffers_of` can clip any higher row to it."""

    def buffers_of(self, rows: Numbers) -> Numbers:
        """Returns the buffer of the call in each row, or -1 where it has none."""
        return self._buffers.take(rows, mode="clip")

    def buffer_of(self, row: int) -> int:
        """Returns the buffer of the call in this row, and opens one if it has none."""
        if row + 1 >= len(self._buffers):
            self._buffers = enlarged(self._buffers, 2 * row + 2, -1)
        if self._buffers[row] < 0:
            self._buffers[row] = self.open()
        return int(self._buffers[row])

    def close_buffer_of(self, row: int) -> None:
        """Frees the buffer of the call in this row."""
        buffer = int(self._buffers[row])
        self._buffers[row] = -1
        self.close(buffer)
