"""Values for the results of an imitated kernel, which allocates them with `empty`."""

from collections.abc import Callable, Sequence

import torch

from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved
from torchdoctor.worker.weightless import blanks


def fill(
    results: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    compute: Callable[[], Sequence[torch.Tensor]] | None = None,
) -> None:
    """Blank if anything is. Otherwise what `compute` gives, since a branch may read it; gradients get zeros."""
    with unobserved():
        if any(facts(tensor).blank for tensor in (*inputs, *results)):
            for result in results:
                blanks.release(result)
        elif compute:
            for result, values in zip(results, compute(), strict=True):
                result.copy_(values)
        else:
            for result in results:
                result.zero_()
