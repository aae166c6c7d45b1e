"""Five dense layers from one flattened spectrogram to a flattened image. Do not run it: it asks for 1.4 TiB."""

import itertools

import torch
from torch import nn

INPUTS, OUTPUTS = 347904, 196608


class Funnel(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [int(INPUTS + step * (OUTPUTS - INPUTS) / 5) for step in range(6)]
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            self.layers.append(nn.Linear(before, after))  # error: oversized-tensor
            self.layers.extend([nn.BatchNorm1d(after), nn.LeakyReLU()])

    def forward(self, x):
        return self.layers(x)


if __name__ == "__main__":
    model = Funnel()
    print(model(torch.randn(4, INPUTS)).shape)
