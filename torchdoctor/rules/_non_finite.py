"""How a NaN or Inf is described, whatever input provoked it."""

from torchdoctor.records.fault import Fault, Related, Severity
from torchdoctor.records.numerics import NonFinite
from torchdoctor.rules import _stable
from torchdoctor.source import places

_REMEDIES = {
    ("div", "reciprocal"): "add a small epsilon to the divisor, or clamp it; `F.normalize` does that for a norm",
    ("sqrt", "rsqrt", "pow", "std", "norm"): "add a small epsilon under the root, or clamp what goes in above zero",
    ("log",): "use `log_softmax` or `logsigmoid` on the scores, or clamp what goes in above zero",
    ("exp",): "subtract the maximum first, or use `softmax` or `logsumexp`",
    ("acos", "asin", "atanh", "acosh"): "clamp what goes in to just inside its domain",
}
_FOR_MASKS = "mask with `torch.finfo(scores.dtype).min` instead of -inf, or keep one position of every row visible"


def fault(seen: NonFinite, severity: Severity) -> Fault:
    born = seen.born
    doer = f"the backward of `{born.title}`" if seen.in_backward else f"`{born.title}`"
    steps = [f"`{step.title}` ({places.line(step.at)})" for step in seen.path if step.at]
    path = (f"through {', '.join(steps)}, " if steps else "") + f"it reaches {seen.reached}"
    if seen.in_backward:
        label = "forward is finite here, but its gradient is not"
    else:
        label = f"given {seen.operands}" if seen.operands else f"{seen.value} is born here"
    when = f" at step {seen.step}" if seen.step else ""
    notes, remedy = [path], _FOR_MASKS if seen.mask else _remedy(seen)
    if seen.losses:
        notes.append(f"training had diverged: the loss grew from {seen.losses[0]:.3g} to {seen.losses[1]:.3g}")
        remedy = "lower the learning rate, normalise the data, or clip the gradients"
    mask = (Related(seen.mask.at, "the infinity is written here"),) if seen.mask else ()
    return Fault(
        f"{seen.value} is born in {doer}" + (f" for {seen.edge}" if seen.edge else "") + when,
        at=born.at,
        label=label,
        notes=tuple(notes),
        related=(*mask, Related(seen.optimizer, "the learning rate is set here")),
        help=remedy,
        severity=severity,
        mends=() if seen.losses else _stable.mends(seen),
    )


def _remedy(seen: NonFinite) -> str:
    overflows = "pow" in seen.born.name and seen.value == "Inf" and not seen.in_backward  # a power, and no root
    for name in () if overflows else (seen.born.name, seen.kernel):
        for words, remedy in _REMEDIES.items():
            if any(word in name for word in words):
                return remedy
    if seen.dtype == "f16":
        return "float16 ends at 65504: compute this in float32, or use bfloat16"
    return "keep its operands in range, by clamping or normalising them"
