"""A model is evaluated in training mode.

## Why it matters
`no_grad` does not switch modes. Dropout goes on dropping, so the score is noisy and too low, and batch norm learns its
statistics from the test data. A pass whose result goes into training, such as a teacher's, is not reported. Repeated
passes over one input, as in Monte Carlo dropout, get a note.

## Example
    with torch.no_grad():
        accuracy = (model(x).argmax(1) == y).float().mean()

## Instead
    model.eval()
    with torch.no_grad():
        accuracy = (model(x).argmax(1) == y).float().mean()
"""

import ast
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.records.loop import WrongMode
from torchdoctor.rules import _intent, rule
from torchdoctor.source import editing
from torchdoctor.source.code import LOOPS, Code, calls_at
from torchdoctor.source.editing import mend


@rule(Family.MODE)
def eval_in_training_mode(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(WrongMode):
        if seen.in_training_mode:
            yield Fault(
                f"`{seen.model}` is evaluated in training mode",
                at=seen.at,
                label=f"{' and '.join(seen.layers)} still {'acts' if len(seen.layers) == 1 else 'act'} as in training",
                related=(Related(seen.used, "the result is used here"), Related(seen.switched, "the mode is set here")),
                help="call `.eval()` before evaluating, and `.train()` before training goes on",
                severity=Severity.WARNING,
                meant=_intent.of_mode(seen),
                mends=_in_eval_mode(seen),
            )


def _in_eval_mode(seen: WrongMode) -> Iterator[Mend]:
    switch = next(calls_at(seen.switched), None)
    for call in calls_at(seen.at):
        blocks = [each for each in call.around(*LOOPS, ast.With) if not each.calls("backward", "step")]
        block, model = (blocks or [call.statement])[-1], call.of(call.node.func)
        if switch and switch.callee == "train" and block.holds(switch):
            yield from mend("remove the `train()` in the evaluation", editing.removed(switch.statement))
        else:
            # Training must get its mode back, even in an epoch that was not watched.
            is_set_anew = switch and (any(switch.around(*LOOPS)) or switch.scope not in (call.scope, call.module))
            is_last = call.scope == call.module and not any(block.around(*LOOPS)) and not _trains_later(block)
            can_follow = not any(block.within(ast.Return, ast.Yield))
            back = (
                [] if is_set_anew or is_last else editing.after(block, f"{model.text}.train()") if can_follow else None
            )
            yield from mend(
                "evaluate in eval mode", editing.before(block, f"{model.text}.eval()") if model.path else None, back
            )


def _trains_later(block: Code) -> bool:
    return any(call.span > block.span for call in block.module.calls("backward"))
