"""A model of CUDA's caching allocator on one stream, with its default settings or `expandable_segments`.

The constants are those of `c10/core/AllocatorConfig.h`, and the policy is that of `c10/cuda/CUDACachingAllocator.cpp`.
"""

import bisect
from collections.abc import Callable

from torchdoctor.records.units import MIB, rounded_up

GRAIN = 512
LARGEST_SMALL = MIB
SMALL_SEGMENT = 2 * MIB
SMALLEST_ALONE = 10 * MIB
SHARED_SEGMENT = 20 * MIB
LARGE_GRAIN = 2 * MIB


class OutOfMemory(Exception):
    pass


def segment_for(size: int) -> int:
    if size <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if size < SMALLEST_ALONE else rounded_up(size, LARGE_GRAIN)


class Piece:
    """A part of a segment, linked to its neighbours in it."""

    __slots__ = "address", "after", "before", "is_free", "is_small", "size"

    def __init__(self, address: int, size: int, is_small: bool) -> None:
        self.address, self.size, self.is_small = address, size, is_small
        self.is_free = True
        self.before: Piece | None = None
        self.after: Piece | None = None


class CachingAllocator:
    def __init__(self, capacity: int | None = None) -> None:
        self.allocated = self.reserved = 0
        self._capacity = capacity
        self._pools: dict[bool, list[tuple[int, int, Piece]]] = {True: [], False: []}  # by size, then address
        self._floor = 0  # the driver hands out falling addresses, which decides between pieces of equal size

    def allocate(self, size: int) -> Piece:
        size = rounded_up(size, GRAIN)
        pool = self._pools[size <= LARGEST_SMALL]
        best = bisect.bisect_left(pool, (size,))
        piece = pool.pop(best)[2] if best < len(pool) else self._new_segment(size)
        rest = piece.size - size
        if self._is_worth_keeping(rest, piece.is_small):
            self._split(piece, size)
        piece.is_free = False
        self.allocated += piece.size
        return piece

    def free(self, piece: Piece) -> None:
        self.allocated -= piece.size
        piece.is_free = True
        if piece.after and piece.after.is_free:
            self._join(piece, self._take(piece.after))
        if piece.before and piece.before.is_free:
            piece = self._join(self._take(piece.before), piece)
        self._offer(piece)

    def empty_cache(self) -> None:
        """Only a segment that is wholly free can go back to the driver."""
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, piece in pool if not (piece.before or piece.after))
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]

    def _is_worth_keeping(self, rest: int, is_small: bool) -> bool:
        return rest >= GRAIN if is_small else rest > LARGEST_SMALL

    def _make_room(self, needed: Callable[[], int]) -> int:
        """What is needed may change as the cache is given back."""
        if self._capacity is not None and self.reserved + needed() > self._capacity:
            self.empty_cache()
            if self.reserved + needed() > self._capacity:
                raise OutOfMemory
        self.reserved += (size := needed())
        return size

    def _new_segment(self, size: int) -> Piece:
        segment = self._make_room(lambda: segment_for(size))
        self._floor -= segment
        return Piece(self._floor, segment, size <= LARGEST_SMALL)

    def _split(self, piece: Piece, size: int) -> None:
        rest = Piece(piece.address + size, piece.size - size, piece.is_small)
        rest.before, rest.after = piece, piece.after
        if piece.after:
            piece.after.before = rest
        piece.size, piece.after = size, rest
        self._offer(rest)

    def _join(self, first: Piece, second: Piece) -> Piece:
        first.size, first.after = first.size + second.size, second.after
        if second.after:
            second.after.before = first
        return first

    def _offer(self, piece: Piece) -> None:
        bisect.insort(self._pools[piece.is_small], (piece.size, piece.address, piece))

    def _take(self, piece: Piece) -> Piece:
        pool = self._pools[piece.is_small]
        return pool.pop(bisect.bisect_left(pool, (piece.size, piece.address)))[2]


class ExpandableAllocator(CachingAllocator):
    """Each pool has one segment, which grows by pages at its end. Any page that is wholly free can be given back.

    Torch may map such a page again, where this takes a new one: the sizes come to nearly the same.
    """

    def __init__(self, capacity: int | None = None) -> None:
        super().__init__(capacity)
        self._ends = {True: 0, False: 0}
        self._last: dict[bool, Piece | None] = {True: None, False: None}

    def _is_worth_keeping(self, rest: int, is_small: bool) -> bool:
        return rest >= GRAIN

    def _new_segment(self, size: int) -> Piece:
        is_small = size <= LARGEST_SMALL

        def missing() -> int:
            last = self._last[is_small]
            return rounded_up(size - (last.size if last and last.is_free else 0), _page(is_small))

        grown = self._make_room(missing)
        piece, last = Piece(self._ends[is_small], grown, is_small), self._last[is_small]
        self._ends[is_small] += grown
        self._last[is_small], piece.before = piece, last
        if last:
            last.after = piece
        return self._join(self._take(last), piece) if last and last.is_free else piece

    def _split(self, piece: Piece, size: int) -> None:
        super()._split(piece, size)
        if self._last[piece.is_small] is piece:
            self._last[piece.is_small] = piece.after

    def _join(self, first: Piece, second: Piece) -> Piece:
        if self._last[first.is_small] is second:
            self._last[first.is_small] = first
        return super()._join(first, second)

    def empty_cache(self) -> None:
        for piece in [piece for pool in self._pools.values() for _, _, piece in pool]:
            page, end = _page(piece.is_small), piece.address + piece.size
            low, high = rounded_up(piece.address, page), end - end % page
            if low < high:
                self._unmap(self._take(piece), low, high)

    def _unmap(self, piece: Piece, low: int, high: int) -> None:
        """What is left on each side of the hole stays with its own neighbour."""
        self.reserved -= high - low
        left = Piece(piece.address, low - piece.address, piece.is_small)
        right = Piece(high, piece.address + piece.size - high, piece.is_small)
        left.before, right.after = piece.before, piece.after
        if piece.before:
            piece.before.after = left if left.size else None
        if piece.after:
            piece.after.before = right if right.size else None
        for rest in (rest for rest in (left, right) if rest.size):
            self._offer(rest)
        if self._last[piece.is_small] is piece:
            self._ends[piece.is_small] = low
            self._last[piece.is_small] = left if left.size else piece.before


def _page(is_small: bool) -> int:
    return SMALL_SEGMENT if is_small else SHARED_SEGMENT


class ExactAllocator(CachingAllocator):
    """Neither rounds nor caches: the CPU's, and the stand-in for Metal's, which is not modelled."""

    def allocate(self, size: int) -> Piece:
        if self._capacity is not None and self.allocated + size > self._capacity:
            raise OutOfMemory
        self.reserved = self.allocated = self.allocated + size
        return Piece(0, size, False)

    def free(self, piece: Piece) -> None:
        self.reserved = self.allocated = self.allocated - piece.size
