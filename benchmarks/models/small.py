import torch
from torch import nn


class Small(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(depth)))
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.blocks(x))


def get_inputs():
    return [torch.randn(8, 32)]
