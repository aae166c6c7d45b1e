"""Many small operations: a recurrent cell, applied a thousand times."""

import torch
from torch import nn


class Iterated(nn.Module):
    def __init__(self, times=1000):
        super().__init__()
        self.cell, self.times = nn.GRUCell(8, 8), times

    def forward(self, x):
        state = torch.zeros_like(x)
        for _ in range(self.times):
            state = self.cell(x, state)
        return state


def get_inputs():
    return [torch.randn(4, 8)]
