"""Torch's attention layer beside a hand-written one, both given batch-first data."""

import math

import torch
from torch import nn


class Library(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.MultiheadAttention(width, num_heads=2)  # error: sequence-first

    def forward(self, x):
        return self.attend(x, x, x, need_weights=False)[0]


class HandWritten(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, dim=-1)
        return (query @ key.mT / query.size(-1) ** 0.5).softmax(-1) @ value


if __name__ == "__main__":
    batch_size, steps, width = 4, 6, 8
    library, hand_written = Library(width), HandWritten(width)
    x = torch.randn(batch_size, steps, width)
    print(library(x).shape, hand_written(x).shape)
    poisoned = x.index_fill(0, torch.tensor(0), math.nan)
    for model in library, hand_written:
        print(type(model).__name__, "gives NaN in samples", model(poisoned).isnan().flatten(1).any(1).tolist())
