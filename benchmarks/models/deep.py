"""Many small operations: three hundred narrow residual blocks."""

import torch
from torch import nn


class Deep(nn.Module):
    def __init__(self, depth=300):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def get_inputs():
    return [torch.randn(4, 16)]
