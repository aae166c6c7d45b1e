"""A model of CUDA's caching allocator with its default settings, on one stream.

The constants are those of `c10/core/AllocatorConfig.h`, and the policy is that of `c10/cuda/CUDACachingAllocator.cpp`.
"""

import bisect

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
        if rest >= GRAIN if piece.is_small else rest > LARGEST_SMALL:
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

    def _new_segment(self, size: int) -> Piece:
        segment = segment_for(size)
        if self._capacity is not None and self.reserved + segment > self._capacity:
            self.empty_cache()
            if self.reserved + segment > self._capacity:
                raise OutOfMemory
        self.reserved += segment
        self._floor -= segment
        return Piece(self._floor, segment, size <= LARGEST_SMALL)

    def _split(self, piece: Piece, size: int) -> None:
        rest = Piece(piece.address + size, piece.size - size, piece.is_small)
        rest.before, rest.after = piece, piece.after
        if piece.after:
            piece.after.before = rest
        piece.size, piece.after = size, rest
        self._offer(rest)

    @staticmethod
    def _join(first: Piece, second: Piece) -> Piece:
        first.size, first.after = first.size + second.size, second.after
        if second.after:
            second.after.before = first
        return first

    def _offer(self, piece: Piece) -> None:
        bisect.insort(self._pools[piece.is_small], (piece.size, piece.address, piece))

    def _take(self, piece: Piece) -> Piece:
        pool = self._pools[piece.is_small]
        return pool.pop(bisect.bisect_left(pool, (piece.size, piece.address)))[2]


class ExactAllocator(CachingAllocator):
    """Neither rounds nor caches: the CPU's, and the stand-in for Metal's, which is not modelled."""

    def allocate(self, size: int) -> Piece:
        if self._capacity is not None and self.allocated + size > self._capacity:
            raise OutOfMemory
        self.reserved = self.allocated = self.allocated + size
        return Piece(0, size, False)

    def free(self, piece: Piece) -> None:
        self.reserved = self.allocated = self.allocated - piece.size
