"""A call in eval mode changes the model.

## Why it matters
Statistics that are updated in validation carry its data into the checkpoint, and make scores depend on the order of the
batches. A setting that is overwritten, such as a dropout rate, stays so when training goes on. A counter or a cache
that no output shows is not reported.

## Example
    self.mean.lerp_(x.mean(0), 0.1)

## Instead
    if self.training:
        self.mean.lerp_(x.mean(0), 0.1)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.state import Trace
from torchdoctor.rules import _intent, _wording, rule


@rule(Family.STATE)
def evaluation_changes_model(evidence: Evidence) -> Iterator[Fault]:
    for trace in evidence.of(Trace):
        if trace.is_saved or trace.spoils_training:
            later = "the next training step" if trace.spoils_training else "the next prediction"
            yield Fault(
                f"a call in eval mode changes `{trace.attribute}`" + f", and with it {later}" * bool(trace.change),
                at=trace.written,
                label="this runs in eval mode too",
                notes=(f"the output of {later} moved by {trace.change:.2g} of its largest value",) * bool(trace.change),
                related=_wording.at(trace.first, "{} is the first to differ"),
                help="keep the value in a local variable"
                if trace.spoils_training and not trace.is_saved
                else "update it only `if self.training`",
                severity=Severity.WARNING,
                meant=_intent.of_trace(trace),
            )
