"""The same mapping, through narrow hidden layers."""

import itertools

import torch
from torch import nn

INPUTS, OUTPUTS = 347904, 196608


class Funnel(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [INPUTS, 16, 16, 16, 16, OUTPUTS]
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            self.layers.append(nn.Linear(before, after))
            self.layers.extend([nn.BatchNorm1d(after), nn.LeakyReLU()])

    def forward(self, x):
        return self.layers(x)


if __name__ == "__main__":
    model = Funnel()
    print(model(torch.randn(4, INPUTS)).shape)
