"""The model of the caching allocator: torch's constants, and what holds for any sequence of requests."""

import contextlib
import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdoctor.planning import replay
from torchdoctor.planning.allocator import CachingAllocator, ExpandableAllocator, OutOfMemory
from torchdoctor.records.allocations import EMPTY_CACHE, AllocationLog, Block
from torchdoctor.records.scenario import Card
from torchdoctor.records.units import MIB

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
sizes = st.one_of(st.integers(1, 2000), st.integers(MIB - 600, MIB + 600), st.integers(1, 40 * MIB))


@st.composite
def logs(draw):
    blocks, events, live = [], [], []
    for size, choice in draw(st.lists(st.tuples(sizes, st.integers(0, 99)), min_size=1, max_size=50)):
        blocks.append(Block(size, "activations", 0, 0))
        events.append(len(blocks))
        live.append(len(blocks))
        if choice < 60:
            events.append(-live.pop(choice % len(live)))
    return AllocationLog(tuple(blocks), (*events, *(-number for number in live)))


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (513, 1024, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a remainder of 1 MiB is not split off
    ],
)
def test_one_request(size, allocated, reserved):
    allocator = CachingAllocator()
    allocator.allocate(size)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_the_smallest_free_piece_that_fits_is_reused():
    allocator = CachingAllocator()
    large, small = allocator.allocate(40 * MIB), allocator.allocate(20 * MIB)
    allocator.free(large)
    allocator.free(small)
    assert allocator.allocate(15 * MIB) is small


def test_a_full_card_gives_back_free_segments_but_not_pinned_ones():
    allocator = CachingAllocator(capacity=50 * MIB)
    allocator.free(allocator.allocate(30 * MIB))
    allocator.free(allocator.allocate(40 * MIB))
    assert allocator.reserved == 40 * MIB
    allocator.allocate(2 * MIB)
    with pytest.raises(OutOfMemory):
        allocator.allocate(45 * MIB)


def test_an_optional_workspace_never_runs_out():
    blocks = Block(20 * MIB, "activations", 0, 0), Block(90 * MIB, "temporaries", 0, 0, optional=True)
    log = AllocationLog(blocks, (1, 2, -2, -1))
    assert replay.fits(log, Card(None, 30 * MIB, 0))
    assert replay.replay(log, "cuda").peak_allocated == 110 * MIB


@quick
@given(logs())
def test_pieces_never_overlap_and_the_counters_add_up(log):
    allocator, live = CachingAllocator(), {}
    for event in log.events:
        if event > 0:
            live[event] = piece = allocator.allocate(size := log.blocks[event - 1].size)
            assert size <= piece.size < size + MIB + 512
            assert piece.size % 512 == 0
        else:
            allocator.free(live.pop(-event))
        spans = sorted((piece.address, piece.address + piece.size) for piece in live.values())
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        assert sum(piece.size for piece in live.values()) == allocator.allocated <= allocator.reserved


@quick
@given(logs())
def test_the_cache_only_grows_and_all_of_it_can_be_given_back(log):
    *growing, last = replay.replay(AllocationLog(log.blocks, (*log.events, EMPTY_CACHE)), "cuda").reserved
    assert growing == sorted(growing)
    assert last == 0


@quick
@given(logs(), st.integers(1, 200))
def test_a_budget_is_kept_and_the_shortfall_is_enough(log, mebibytes):
    card, unbounded = Card(None, mebibytes * MIB + 7, 7), replay.replay(log, "cuda")
    bounded = replay.replay_on(log, card)
    assert bounded.peak_reserved <= mebibytes * MIB
    if bounded.refused is None:
        assert replay.replay(log, "cpu").peak_allocated <= mebibytes * MIB
    else:
        assert unbounded.peak_reserved > mebibytes * MIB
        assert replay.fits(log, Card(None, card.memory + replay.shortfall(log, card, unbounded), 7))


def test_expandable_segments_join_what_separate_segments_cannot():
    blocks = tuple(Block(size * MIB, "activations", 0, 0) for size in (30, 30, 30, 2, 80))
    log = AllocationLog(blocks, (1, 2, 3, -1, -2, -3, 4, 5))
    assert not replay.fits(log, card := Card(None, 104 * MIB, 0))
    assert replay.fits(replace(log, expandable=True), card)


@quick
@given(logs(), st.integers(40, 200))
def test_expandable_segments_account_for_every_page(log, capacity):
    allocator, pieces = ExpandableAllocator(capacity * MIB), {}
    for event in log.events:
        if event > 0:
            with contextlib.suppress(OutOfMemory):
                pieces[event] = allocator.allocate(log.blocks[event - 1].size)
        elif -event in pieces:
            allocator.free(pieces.pop(-event))
        free = sum(size for pool in allocator._pools.values() for size, _, _ in pool)
        assert allocator.allocated + free == allocator.reserved <= capacity * MIB
    allocator.empty_cache()
    assert allocator.reserved == 0
