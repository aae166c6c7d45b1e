"""Backward runs through a recurrent layer that was in eval mode.

## Why it matters
cuDNN keeps what backward needs only in training mode, and fails with "cudnn RNN backward can only be called in
training mode". The CPU does not mind.

## Example
    self.rnn.eval()
    output, _ = self.rnn(x)

## Instead
    output, _ = self.rnn(x)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.rules import _refusals, rule


@rule(Family.DEVICE)
def cudnn_eval_backward(evidence: Evidence) -> Iterator[Fault]:
    return _refusals.faults(evidence, "cudnn-eval")
