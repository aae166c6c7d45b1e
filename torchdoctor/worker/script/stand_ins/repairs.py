"""Let the error say which guess to change."""

import itertools
import math
import re
from collections.abc import Iterator

from torchdoctor.records.stand_ins import BATCH_CAP, FILES, ROWS, Choices
from torchdoctor.worker.blame import failures
from torchdoctor.worker.blame.requirements import requirements_of
from torchdoctor.worker.script.stand_ins import arguments, batches, choices, hub_sets, last_resort, tables, text

MOST_CHANGES, MOST_NUMBERS = 60, 8
LARGEST_SIZE = 200_000
_TOO_FEW = re.compile(
    r"num_samples|__len__|empty|by zero|larger (than|sample)|at least one|0 sample|low >= high|size \(0\)"
)
_OUT_OF_RANGE = re.compile(r"out of (bounds|range)|Class values|between 0 and 1|smaller than")
_INDEX = re.compile(r"index (\d+) is out of bounds for \w+ \d+ with size (\d+)")
_RANK = re.compile(r"(\d) were indexed|values to unpack \(expected (\d)|len\(dims\) = (\d)|[Ee]xpected (\d)-?[Dd]")


def changes(error: BaseException | None) -> tuple[Choices, ...]:
    """What another attempt might do differently, the likeliest first."""
    sources = tables.repairs, hub_sets.repairs, text.repairs, last_resort.repairs, _of_sizes, _of_values
    found = [change for source in sources for change in source(error)] if error else []
    return tuple(dict.fromkeys([*found, *choices.alternatives()]))[:MOST_CHANGES]


def _of_sizes(error: BaseException) -> Iterator[Choices]:
    required = [(each.got, each.want) for each in requirements_of(error) if each.kind == "size"]
    numbers = list(dict.fromkeys(map(int, re.findall(r"(?<![\w.])\d{1,9}(?![\w.])", failures.text_of(error)))))
    said = list(itertools.permutations(numbers[:MOST_NUMBERS], 2))
    cap = choices.learned(BATCH_CAP, batches.CAPS[0])
    if cap in numbers and set(batches.capped).intersection(numbers):
        yield ((BATCH_CAP, None),)
    if index := _INDEX.search(failures.text_of(error)):
        enough = sorted(number for number in arguments.numbers if number > int(index[1]))[:2]
        said = [(int(index[2]), size) for size in enough or [2 * int(index[1])]]
    for got, want in required or said[:2]:  # arrays that belong together, such as inputs and targets
        alike = tuple((name, want) for name, size in choices.sizes() if size == got > 2 and want not in (0, cap))
        yield from [alike] * (len(alike) > 1 and want <= LARGEST_SIZE)
    for pairs, derive in (required, _same), (required, _derived), (said, _same), (said, _derived):
        for (got, want), (name, size) in itertools.product(pairs, choices.sizes()):
            is_telling = size > 2 and got > 2 and want not in (0, cap)
            for new in derive(size, got, want, name.startswith("side")) if is_telling else ():
                if 0 < new <= LARGEST_SIZE and new != size:
                    yield ((name, new),)


def _same(size: int, got: int, want: int, _: bool) -> Iterator[int]:
    if got == size:
        yield want


def _derived(size: int, got: int, want: int, is_side: bool) -> Iterator[int]:
    """The size reached the failure with a column more or less, or through a flatten or a stride."""
    if 0 < abs(got - size) <= 2:
        yield size + want - got
    if is_side and (side := size * math.sqrt(want / got)).is_integer():
        yield int(side)
    if (got % size == 0 or (is_side and size % got == 0)) and size * want % got == 0:
        yield size * want // got


def is_of_too_few(error: BaseException) -> bool:
    return bool(_TOO_FEW.search(failures.text_of(error))) or isinstance(error, StopIteration)


def _of_values(error: BaseException) -> Iterator[Choices]:
    said = failures.text_of(error)
    if rank := _RANK.search(said):
        forms = (change for change in choices.alternatives() if change[0][0].startswith("form of"))
        yield from (change for change in forms if change[0][1] == f"f{rank[rank.lastindex or 0]}")
    if is_of_too_few(error):
        yield from (change for change in choices.alternatives() if change[0][0].startswith("answer") and change[0][1])
        yield from choices.others(ROWS)[:2] + choices.others(FILES)
    if "index k out of range" in said:
        yield from choices.others("classes")[:1]
    elif _OUT_OF_RANGE.search(said):
        yield from (
            choices.others("first label")
            if "-1" in said
            else choices.others("classes")[:1] * (choices.learned("classes", 2) > 2)
        )
        yield from choices.others("ids")[:1]
