"""ResNet-50, at ImageNet's size."""

import torch
from torch import nn


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow = convolution(inputs, width, 1)
        self.mix = convolution(width, width, 3, stride)
        self.widen = convolution(width, 4 * width, 1)
        self.shortcut = convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return (self.widen(self.mix(self.narrow(x).relu()).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks, inputs = nn.Sequential(), 64
        for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
            for number in range(count):
                self.blocks.append(Bottleneck(inputs, width, 2 if width > 64 and not number else 1))
                inputs = 4 * width
        self.head = nn.Linear(inputs, 1000)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


def get_inputs():
    return [torch.randn(8, 3, 224, 224)]
