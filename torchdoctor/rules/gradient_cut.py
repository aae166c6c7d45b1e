"""Parameters shape the output, but the graph is cut before their gradient gets back to them.

## Why it matters
Nothing fails and the loss still falls a little, because the later layers learn. Everything before the cut keeps its
random weights. The graph is cut by `.data`, `detach()`, `no_grad`, NumPy, `.item()`, a re-wrap such as
`torch.tensor(x)`, and operations with no gradient such as `round` and `argmax`. A `detach` or `no_grad` is a note
when a flag turns it on, or when the part behind it has loaded weights, is held in eval mode, or only serves as a
target, as a teacher does.

## Example
    logits = self.head(features.data)

## Instead
    logits = self.head(features)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.gradient import GraphCut
from torchdoctor.rules import _intent, _mends, _wording, rule

_OR_FREEZE = "; if they should not learn, say so with `requires_grad_(False)`"
_CUTS = {
    "data": ("`.data`", "remove `.data`" + _OR_FREEZE),
    "detach": ("`{}`", "remove it" + _OR_FREEZE),
    "numpy": ("a trip through NumPy", "do the same with torch's own operations"),
    "python": ("turning a tensor into Python numbers", "keep it a tensor; `torch.stack` joins several"),
    "rewrap": ("wrapping a tensor in a new one", "use the tensor itself, or `.clone()` or `torch.stack`"),
    "no_grad": ("`no_grad`", "move this out of the `no_grad` block" + _OR_FREEZE),
    "function": ("a custom Function or reentrant checkpoint", "pass the parameters in, or use `use_reentrant=False`"),
    "flat": ("`{}`, whose gradient is zero", "pass the gradient straight through: `x + (f(x) - x).detach()`"),
    "discrete": (
        "`{}`, which has no gradient",
        "use a soft choice, such as `softmax` or `F.gumbel_softmax(hard=True)`",
    ),
}


@rule(Family.GRADIENT)
def gradient_cut(evidence: Evidence) -> Iterator[Fault]:
    for cut in evidence.of(GraphCut):
        culprit, remedy = _CUTS[cut.kind]
        yield Fault(
            f"gradient cut by {culprit.format(cut.operation.title)}",
            at=cut.operation.at,
            label=f"{cut.tensor} leaves the graph here",
            notes=(f"no gradient reached {_wording.names(cut.starved)}",),
            related=(Related(cut.starved[0].built, f"`{cut.starved[0].name}` is made here"),),
            help=remedy,
            meant=_intent.of_cut(cut, evidence),
            mends=_mends.uncut(cut.operation.at),
            for_any_input=cut.kind not in ("detach", "no_grad", "discrete"),
        )
