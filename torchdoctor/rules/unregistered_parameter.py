"""A tensor that is meant to learn is not among the model's parameters.

## Why it matters
`nn.Parameter(...).cuda()` returns a plain tensor computed from the parameter, and so does any arithmetic on it. No
optimizer sees it, so it never changes. The same goes for parameters in a plain list, and for a bare tensor with
`requires_grad=True`. With `.cuda()` or `.to(device)` the fault shows only on the GPU.

## Example
    self.query = nn.Parameter(torch.randn(32)).cuda()

## Instead
    self.query = nn.Parameter(torch.randn(32))
"""

from collections.abc import Iterator

from torchdoctor.records.device import Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.rules import _unregistered, rule


@rule(Family.DEVICE)
def unregistered_parameter(evidence: Evidence) -> Iterator[Fault]:
    for stray in evidence.of(Unregistered):
        holder = stray.holder
        if holder.kind == "derived":
            label = f"`{stray.made_by}` returns a plain tensor, not the parameter"
            remedy = "make `nn.Parameter(...)` the outermost call, and move the whole model with `.to(device)`"
        elif holder.kind == "parameter" and holder.container:
            label, remedy = f"a plain {holder.container}", "use `nn.ParameterList` or `nn.ParameterDict`"
        elif holder.kind == "parameter":
            label, remedy = "it needs a gradient, but is no `nn.Parameter`", "wrap it in `nn.Parameter`"
        else:
            continue
        yield Fault(
            f"`{holder.path}` is not a parameter of the model, so it never learns",
            at=holder.at,
            label=label,
            related=_unregistered.struck(evidence, holder),
            help=remedy,
            for_any_input=True,
        )
