import pytest
import torch
from torch import nn

from torchdoctor.worker.analyses import independence
from torchdoctor.worker.subject.inputs import Inputs


@pytest.mark.parametrize("seed", range(5))
def test_every_value_of_a_replaced_sample_moves_far_and_stays_in_range(seed):
    batch = torch.rand(3, 200, generator=torch.Generator().manual_seed(seed)) * 8 - 3
    replaced = independence.with_sample_replaced(Inputs.of(nn.Identity(), (batch,), {}), 0, 0).lead
    assert (replaced[0] - batch[0]).abs().min() > 0.24 * (batch.max() - batch.min())
    assert batch.min() <= replaced.min() and replaced.max() <= batch.max()
    assert torch.equal(replaced[1:], batch[1:])
