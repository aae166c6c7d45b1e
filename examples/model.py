"""A classifier that runs on a laptop, learns badly there, and crashes on a GPU."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self, width=64, classes=10):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = [nn.Conv2d(width, width, 3, padding=1) for _ in range(4)]
        self.head = nn.Linear(width, classes)

    def forward(self, image):
        x = self.stem(image)
        for block in self.blocks:
            x = x + block(x.relu())
        return self.head(x.mean((2, 3)))


if __name__ == "__main__":
    print(Classifier()(torch.randn(4, 3, 32, 32)).shape)
