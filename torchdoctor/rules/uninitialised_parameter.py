"""A parameter is made with `torch.empty` or `torch.Tensor(...)` and never filled.

## Why it matters
It holds whatever was in that memory: zeros on one run, and 1e38 or NaN on the next. It is a note if the file
loads a checkpoint that may fill it, and does not train.

## Example
    self.weight = nn.Parameter(torch.empty(8, 8))

## Instead
    self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(8, 8)))
"""

from collections.abc import Iterator

from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.fixes import Mend
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.units import listing
from torchdoctor.rules import _intent, rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend, ref


@rule(Family.NUMERICS)
def uninitialised_parameter(evidence: Evidence) -> Iterator[Fault]:
    by_line = {seen.weight.built: seen for seen in list(evidence.of(Uninitialised))[::-1]}
    if not by_line:
        return
    first, *others = list(by_line.values())[::-1]
    names = listing([seen.weight.name for seen in (first, *others)])
    yield Fault(
        f"{names} {'are' if others else 'is'} never initialised",
        at=first.weight.built,
        label=f"{first.count:,} of {first.total:,} values are whatever was in memory",
        related=tuple(Related(other.weight.built, f"so is `{other.weight.name}`") for other in others),
        help="fill it in `__init__`, with `nn.init.xavier_uniform_` or `nn.init.zeros_`",
        meant=_intent.of_uninitialised(first),
        for_any_input=True,
        mends=_filled([seen.weight.built for seen in (first, *others)]),
    )


def _filled(places: list[Span | None]) -> Iterator[Mend]:
    """Only matrices. Whether a vector should start at 0 or at 1 is the author's to say."""
    edits = []
    for code in (code for at in places for code in code_at(at)):
        if not (pair := code.assigned) or not (made := pair[1].calls("empty", "Tensor", "FloatTensor")):
            return
        sizes = getattr(made[0].operands[0].node, "elts", made[0].operands) if made[0].operands else ()
        line = f"{ref('torch.nn.init.xavier_uniform_')}({pair[0].text})"
        edits.append(editing.after(code.statement, line) if len(sizes) > 1 else None)
    yield from mend("initialise it", *edits)
