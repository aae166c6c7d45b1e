"""The result of a softmax or sigmoid goes into a loss, or another activation, that expects raw scores.

## Why it matters
`CrossEntropyLoss` and `BCEWithLogitsLoss` apply their own, and `NLLLoss` wants logarithms. Squashed twice, the scores
cannot move far apart: the model learns slowly, and its loss levels off well above zero.

## Example
    loss = F.cross_entropy(self.head(x).softmax(-1), target)

## Instead
    loss = F.cross_entropy(self.head(x), target)
"""

import ast
import re
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.fixes import Mend
from torchdoctor.records.mode import DoubleActivation
from torchdoctor.rules import _mends, _wording, rule
from torchdoctor.source import editing
from torchdoctor.source.code import calls_at, code_at
from torchdoctor.source.editing import mend


@rule(Family.MODE)
def double_activation(evidence: Evidence) -> Iterator[Fault]:
    for squashed in evidence.of(DoubleActivation):
        wants_logs = re.match("nll|kl|ctc", squashed.second.name, re.IGNORECASE)
        expected = "log-probabilities" if wants_logs else "raw scores"
        yield Fault(
            f"`{squashed.second.title}` expects {expected}, and gets the result of a {squashed.activation}",
            at=squashed.first.cause if squashed.first.title in ("nn.Softmax", "nn.Sigmoid") else squashed.first.at,
            label=f"the {squashed.activation} is applied here",
            related=_wording.at(squashed.second, "{} takes it here"),
            help="use `log_softmax`"
            if wants_logs
            else f"pass on the raw scores; apply {squashed.activation} only to predict",
            for_any_input=True,
            mends=_in_logs(squashed) if wants_logs else _raw(squashed),
        )


def _in_logs(squashed: DoubleActivation) -> Iterator[Mend]:
    caution = "whatever else reads this result now gets logarithms: `.exp()` gives the probabilities"
    for call in calls_at(squashed.first.cause):
        if name := {"softmax": "log_softmax", "Softmax": "LogSoftmax"}.get(call.callee):
            yield from mend(f"use `{name}`", editing.renamed(call, name), caution=caution)


def _raw(squashed: DoubleActivation) -> Iterator[Mend]:
    """Not where a threshold may be applied to the probabilities: raw scores would pass it silently."""
    for code in code_at(squashed.second.at):
        limits = (each.node.value for test in code.module.within(ast.Compare) for each in test.within(ast.Constant))
        if not code.module.calls("round") and not any(isinstance(limit, float) and 0 < limit < 1 for limit in limits):
            caution = f"whatever else reads this result now gets raw scores: apply the {squashed.activation} there"
            yield from _mends.without_activation(squashed.first, caution)
