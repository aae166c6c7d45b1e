"""One parameter or activation is larger than the memory budget, or than 16 GiB when none is given.

## Why it matters
The process runs out of memory, or seems to hang: on the CPU, torch fills such a tensor page by page inside C code,
where Ctrl+C cannot reach it. The usual causes are a `Linear` after flattening a large feature map, and a broadcast
that pairs every row with every other. torchdoctor sizes the tensor without allocating it.

## Example
    self.fc = nn.Linear(32 * 512 * 512, 4096)

## Instead
    self.pool = nn.AdaptiveAvgPool2d(4)
    self.fc = nn.Linear(32 * 4 * 4, 4096)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.memory import LargeTensor, Parameters
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.records.units import GIB, format_size
from torchdoctor.rules import rule

LIMIT_WITHOUT_BUDGET = 16 * GIB


def oversized(evidence: Evidence) -> LargeTensor | None:
    """A weight before an activation, which is often only as large as the weight that it feeds."""
    limit = evidence.options.budget or LIMIT_WITHOUT_BUDGET
    too_large = (large for large in evidence.of(LargeTensor) if large.size > limit)
    return max(too_large, key=lambda large: (large.is_weight, large.size), default=None)


@rule(Family.MEMORY, rests_on=MadeUp.SIZES)
def oversized_tensor(evidence: Evidence) -> Iterator[Fault]:
    if not (large := oversized(evidence)):
        return
    tensor, total, budget = large.tensor, evidence.first(Parameters), evidence.options.budget
    notes = [f"the budget is {format_size(budget)}"] if budget else []
    if large.is_weight and total:
        notes.append(f"the whole model has {total.count:,} parameters, {format_size(total.size)}")
        notes.append("training with Adam needs four times that: weights, gradients and two moments")
    subject = f"`{tensor.name}`" if tensor.name else f"the result of `{large.made.title}`"
    yield Fault(
        f"{subject} needs {format_size(large.size)}",
        at=large.made.at,
        label=f"{' × '.join(map(str, _as_written(large)))} {tensor.dtype} = {format_size(large.size)}",
        notes=tuple(notes),
        help="narrow the layer, pool or project before it, or factor it through a small hidden size"
        if large.is_weight
        else "compute it in chunks, use a fused form (`torch.cdist`, a matrix product), or shrink the batch",
        for_any_input=large.is_weight,
    )


def _as_written(large: LargeTensor) -> tuple[int, ...]:
    """`nn.Linear(a, b)` stores b × a."""
    is_linear = large.is_weight and large.made.layer and large.made.layer.kind == "Linear"
    return large.tensor.shape[::-1] if is_linear else large.tensor.shape
