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

from torchdoctor.records.common import Span
from torchdoctor.records.device import Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.rules import _mends, _unregistered, rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend, ref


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
            mends=_mends.in_containers(holder.at, "ParameterList", "ParameterDict", "register the parameters")
            if holder.container
            else _as_parameter(holder.at),
        )


def _as_parameter(at: Span | None) -> Iterator[Mend]:
    for _, value in filter(None, (code.assigned for code in code_at(at))):
        opening, inner = f"{ref('torch.nn.Parameter')}(", next(iter(value.calls("Parameter")), None)
        if inner and inner == value.receiver and value.callee in ("cuda", "to", "cpu"):
            choices = [("let it move with the model", [editing.reduced_to(value, inner)])]
        else:
            choices = []
        if inner and (data := inner.argument(0, "data")):
            moved = value.text.replace(inner.text, data.as_operand, 1)
            choices.append(("make `nn.Parameter` the outermost call", [editing.replaced(value, f"{opening}{moved})")]))
        elif value.callee == "requires_grad_" and value.receiver:
            choices.append(("wrap it in `nn.Parameter`", [editing.replaced(value, f"{opening}{value.receiver.text})")]))
        else:
            flag = editing.without_keyword(value, "requires_grad") if value.argument(None, "requires_grad") else []
            choices.append(("wrap it in `nn.Parameter`", [flag, editing.wrapped(value, opening)]))
        for message, edits in choices:
            # Arithmetic on a parameter now gives its first value, so outputs for the same weights are not comparable.
            keeps = Keeps.NOTHING if "outermost" in message else Keeps.OUTPUTS
            yield from mend(message, *edits, keeps=keeps, caution=_mends.NEW_KEYS)
