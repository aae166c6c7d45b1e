"""A convolutional autoencoder, for a Mac's GPU."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self, widths=(3, 8, 16)):
        super().__init__()
        pairs = itertools.pairwise(widths)
        self.encoder = [nn.Conv2d(a, b, 4, 2, 1) for a, b in pairs]  # error: unregistered-module
        self.decoder = nn.ConvTranspose2d(widths[-1], widths[0], 4, stride=4)

    def forward(self, image):
        for layer in self.encoder:
            image = layer(image).relu()
        return self.decoder(image)


if __name__ == "__main__":
    device = "mps" if torch.backends.mps.is_available() else "cpu"
    model = Autoencoder().to(device)
    images = torch.rand(4, 3, 32, 32, device=device)
    F.mse_loss(model(images), images).backward()
