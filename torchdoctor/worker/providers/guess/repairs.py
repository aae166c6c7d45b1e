"""Change a guess at the inputs so as to meet a requirement."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torchdoctor.records.inputs import TensorSpec
from torchdoctor.worker.blame.requirements import Requirement
from torchdoctor.worker.subject.inputs import map_leaves

Guess = tuple[Any, ...]  # a value for each slot
USUAL_SIDES = (28, 32, 48, 64, 84, 96, 112, 128, 160, 224, 256, 299, 320, 384, 512)
LARGE_ELEMENTS, MAX_ELEMENTS = 1 << 20, 1 << 28


def specs_in(guess: Guess) -> list[TensorSpec]:
    found: list[Any] = []
    map_leaves(guess, found.append)
    return [leaf for leaf in found if isinstance(leaf, TensorSpec)]


def edited(guess: Guess, edit: Callable[[TensorSpec], TensorSpec], slot: int | None = None) -> Guess:
    def apply(leaf: Any) -> Any:
        return edit(leaf) if isinstance(leaf, TensorSpec) else leaf

    return tuple(map_leaves(value, apply) if slot in (None, index) else value for index, value in enumerate(guess))


def _free_axes(spec: TensorSpec) -> list[int]:
    return [axis for axis in range(len(spec.shape)) if axis != spec.batch_axis]


def resized(guess: Guess, old: int, new: int, slot: int | None = None, only_axis: int | None = None) -> Guess:
    def resize(spec: TensorSpec) -> TensorSpec:
        if isinstance(spec.fill, tuple):  # lengths follow the axis that they count
            follows = spec.fill[0] == old and only_axis in (None, 1)
            return replace(spec, fill=tuple(max(new - n, 1) for n in range(len(spec.fill)))) if follows else spec
        axes = [axis for axis in _free_axes(spec) if spec.shape[axis] == old and only_axis in (None, axis)]
        return replace(spec, shape=tuple(new if axis in axes else size for axis, size in enumerate(spec.shape)))

    return edited(guess, resize, slot)


def rebatched(guess: Guess, batch: int) -> Guess:
    def resize(spec: TensorSpec) -> TensorSpec:
        if spec.batch_axis is None:
            return spec
        shape = tuple(batch if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape))
        fill = tuple(max(spec.fill[0] - n, 1) for n in range(batch)) if isinstance(spec.fill, tuple) else spec.fill
        return replace(spec, shape=shape, fill=fill)

    old = next((spec.shape[spec.batch_axis] for spec in specs_in(guess) if spec.batch_axis is not None), None)
    return _renumbered(edited(guess, resize), old, batch)


def _renumbered(guess: Guess, old: int | None, new: int) -> Guess:
    """An argument that is a plain number, and counts an axis."""
    return tuple(new if type(value) is int and value == old else value for value in guess)


def is_large(guess: Guess) -> bool:
    return any(math.prod(spec.shape) > LARGE_ELEMENTS for spec in specs_in(guess))


def shrunk(guess: Guess) -> Iterator[Guess]:
    """A repair of the channels may have enlarged the sides with them."""
    for side in (8, 32, 64) if is_large(guess) else ():
        yield edited(guess, lambda s: replace(s, shape=(*s.shape[:2], *(min(n, side) for n in s.shape[2:]))))  # noqa: B023
    for spec in specs_in(guess)[:1] if is_large(guess) else ():  # such as time, where frequency had to grow
        yield from (resized(guess, spec.shape[axis], 32, only_axis=axis) for axis in _free_axes(spec)[:0:-1])


def repaired(guess: Guess, requirements: list[Requirement], refused: int | None) -> Iterator[Guess]:
    """`refused` is the slot whose own tensor the operation refused, if that is known."""
    each = (candidate for requirement in requirements for candidate in _repairs(guess, requirement, refused))
    for candidate in (*_all_at_once(guess, requirements), *each):
        specs = specs_in(candidate)
        if all(min(spec.shape, default=1) > 0 and math.prod(spec.shape) <= MAX_ELEMENTS for spec in specs):
            yield candidate


def _all_at_once(guess: Guess, requirements: list[Requirement]) -> Iterator[Guess]:
    """A layer, or a broadcast, that fixes several sizes gets no further until every one is right."""
    ours = {spec.shape[axis] for spec in specs_in(guess) for axis in _free_axes(spec)}
    sizes = (requirement for requirement in requirements if requirement.kind == "size")
    fixed = [size for size in sizes if size.meaning or (size.got in ours and size.want not in ours)]
    if len({size.got for size in fixed}) > 1:
        for size in fixed:
            guess = resized(guess, size.got, size.want)
        yield guess


def _repairs(guess: Guess, requirement: Requirement, refused: int | None) -> Iterator[Guess]:
    specs = specs_in(guess)
    sizes = list(dict.fromkeys(spec.shape[axis] for spec in specs for axis in _free_axes(spec)[::-1]))
    if requirement.kind == "bound":
        yield edited(
            guess, lambda s: replace(s, below=min(s.below, requirement.want)) if s.dtype == "i64" and s.below else s
        )
    elif requirement.kind == "floats" and requirement.want and refused:  # features for each of the first input's tokens
        yield edited(guess, lambda s: TensorSpec("f32", (*s.shape, requirement.want), batch_axis=s.batch_axis), refused)
    elif requirement.kind == "grow":
        for size in sizes[:2]:
            yield resized(guess, size, 224 if size == 128 else 2 * size if size >= 32 else 32)
    elif requirement.kind == "size" and requirement.got and requirement.want:
        yield _renumbered(guess, requirement.got, requirement.want)
        if requirement.got in sizes:
            yield from _directly(guess, requirement, refused)
        yield from _indirectly(guess, requirement, sizes, specs)


def _directly(guess: Guess, requirement: Requirement, refused: int | None) -> Iterator[Guess]:
    if refused is not None and len(guess) > 1 and requirement.meaning == "features":
        for spec in specs_in((guess[refused],))[:1]:
            yield resized(guess, requirement.got, requirement.want, refused, len(spec.shape) - 1)
    if requirement.meaning == "channels":
        yield resized(guess, requirement.got, requirement.want, only_axis=1)
    yield resized(guess, requirement.got, requirement.want)
    for slot in range(len(guess)):
        yield resized(guess, requirement.got, requirement.want, slot)
        for spec in specs_in((guess[slot],)):
            yield from (
                resized(guess, requirement.got, requirement.want, slot, axis) for axis in _free_axes(spec)[::-1]
            )


def _indirectly(guess: Guess, requirement: Requirement, sizes: list[int], specs: list[TensorSpec]) -> Iterator[Guess]:
    """The size came from ours through a flatten, a stride or a concatenation."""
    ratio = requirement.want / requirement.got
    for size in sizes:
        repeats = max(sum(spec.shape[axis] == size for axis in _free_axes(spec)) for spec in specs)
        estimate = size * ratio ** (1 / repeats)
        usual = sorted(USUAL_SIDES, key=lambda side: abs(math.log(side / estimate)))
        is_exact = abs(estimate - round(estimate)) < 1e-6
        if repeats > 1:
            options = [round(estimate)] if is_exact and round(estimate) in USUAL_SIDES else []
            options += [usual[0], round(estimate), usual[1]]
        else:
            options = [round(estimate)] * is_exact + [size + requirement.want - requirement.got, round(estimate)]
        yield from (resized(guess, size, option) for option in options)
        if len(guess) > 1 and repeats == 1:
            yield from (
                resized(guess, size, size + requirement.want - requirement.got, slot) for slot in range(len(guess))
            )
