"""The result of a softmax or sigmoid goes into a loss, or another activation, that expects raw scores.

## Why it matters
`CrossEntropyLoss` and `BCEWithLogitsLoss` apply their own, and `NLLLoss` wants logarithms. Squashed twice, the scores
cannot move far apart: the model learns slowly, and its loss levels off well above zero.

## Example
    loss = F.cross_entropy(self.head(x).softmax(-1), target)

## Instead
    loss = F.cross_entropy(self.head(x), target)
"""

import re
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.mode import DoubleActivation
from torchdoctor.rules import _wording, rule


@rule(Family.MODE)
def double_activation(evidence: Evidence) -> Iterator[Fault]:
    for squashed in evidence.of(DoubleActivation):
        wants_logs = re.match("nll|kl|ctc", squashed.second.name, re.IGNORECASE)
        expected = "log-probabilities" if wants_logs else "raw scores"
        layer = squashed.first.layer
        built = layer.built if layer and layer.kind in ("Softmax", "Sigmoid") and not squashed.first.direct else None
        yield Fault(
            f"`{squashed.second.title}` expects {expected}, and gets the result of a {squashed.activation}",
            at=built or squashed.first.at,
            label=f"the {squashed.activation} is applied here",
            related=_wording.at(squashed.second, "{} takes it here"),
            help="use `log_softmax`"
            if wants_logs
            else f"pass on the raw scores; apply {squashed.activation} only to predict",
            for_any_input=True,
        )
