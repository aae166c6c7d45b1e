"""An encoder that runs the same depthwise convolutions and self-attention seven times."""

import torch
from torch import nn


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.to_query = nn.Parameter(torch.empty(width, width))  # error: uninitialised-parameter
        self.to_key_value = nn.Parameter(torch.empty(width, 2 * width))

    def forward(self, x):
        shape = (*x.shape[:2], self.heads, -1)
        query = (x @ self.to_query).view(shape).transpose(1, 2)
        key, value = (x @ self.to_key_value).chunk(2, dim=-1)  # warning: zero-gradient
        key = key.reshape(shape)
        value = key.reshape(shape)
        weights = (query @ key.permute(0, 2, 3, 1) / query.size(-1) ** 0.5).softmax(-1)
        return (weights @ value.transpose(1, 2)).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.depthwise = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.pointwise = nn.Conv1d(width, width, 1)
        self.attention = SelfAttention(width, heads)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        x = x + self.pointwise(self.depthwise(x.transpose(1, 2))).relu().transpose(1, 2)
        return self.norm(x + self.attention(x))


class Encoder(nn.Module):
    def __init__(self, width=64, heads=4, repeats=7):
        super().__init__()
        self.block = Block(width, heads)
        self.repeats = repeats

    def forward(self, x):
        for _ in range(self.repeats):
            x = self.block(x)  # note: activation-growth
        return x


if __name__ == "__main__":
    batch_size = 8
    encoder = Encoder()
    encoder(torch.randn(batch_size, 50, 64)).sum().backward()
