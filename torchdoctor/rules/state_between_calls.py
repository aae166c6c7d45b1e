"""A prediction depends on the call before it.

## Why it matters
What one batch leaves in the model leaks into the next, which is about other samples. Results change with the order of
the data, and one user's input colours another's answer. It is a note if other code resets the state, and for a
recurrence that predicts for each step, whose batches may continue one stream.

## Example
    output, self.hidden = self.lstm(x, self.hidden)

## Instead
    output, _ = self.lstm(x)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.records.state import Trace
from torchdoctor.rules import _intent, _wording, rule


@rule(Family.STATE)
def state_between_calls(evidence: Evidence) -> Iterator[Fault]:
    for trace in evidence.of(Trace):
        is_told = evidence.first(CarriedGraph) and not trace.is_a_collection  # and its mend comes first
        if not (trace.is_saved or trace.spoils_training or is_told):
            yield Fault(
                "a prediction depends on the call before it"
                + (f", through `{trace.attribute}`" if trace.attribute else ""),
                at=trace.written,
                label="this outlives the call"
                if trace.attribute
                else "this reads what an earlier call left outside the model",
                notes=(f"after a call on other data, the output moved by {trace.change:.2g} of its largest value",)
                * bool(trace.change),
                related=(
                    *_wording.at(trace.first, "{} is the first to differ"),
                    Related(trace.reset, "it is reset here"),
                ),
                help="start it afresh in each forward, or take it as an argument and return it",
                severity=Severity.WARNING,
                meant=_intent.of_trace(trace),
            )
