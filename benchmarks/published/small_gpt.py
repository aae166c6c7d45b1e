"""The GPT-2 of 124 million parameters whose peaks are published, with a switch for each step of its optimisation.

The order of operations and the life of each variable follow the measured program, since both decide the peak.
"""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LENGTH, WORDS, DROPOUT = 768, 12, 1024, 50257, 0.1


class NormByHand(nn.LayerNorm):
    def forward(self, x):
        centre, spread = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0)
        standard = (x - centre) / (spread + self.eps).sqrt()
        return self.weight * standard + self.bias


class GeluByHand(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + (0.7979 * (x + 0.044715 * x**3)).tanh())


class AttentionByHand(nn.Module):
    def __init__(self, stores_mask):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in "kqv")
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.ones(LENGTH, LENGTH).triu(1) if stores_mask else None)

    def forward(self, x):
        keys, queries, values = (part(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.projections)
        scores = queries @ keys.mT
        mask = x.new_ones(LENGTH, LENGTH, dtype=torch.bool).triu(1) if self.mask is None else self.mask.bool()
        scores.masked_fill_(mask, -torch.inf)
        shares = functional.dropout((scores / 8).softmax(-1), DROPOUT)
        return self.merge((shares @ values).transpose(1, 2).flatten(2))


class FlashAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.merge = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.projection(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(*parts, dropout_p=DROPOUT, is_causal=True)
        return self.merge(heads.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    def __init__(self, norm, *layers):
        super().__init__()
        self.body, self.norm = nn.Sequential(*layers), norm

    def forward(self, x):
        return functional.dropout(self.body(self.norm(x)), DROPOUT) + x


class SmallGpt(nn.Module):
    def __init__(self, mask_buffer=False, native=False, flash=False):
        super().__init__()
        norm, gelu = (nn.LayerNorm, nn.GELU("tanh")) if native else (NormByHand, GeluByHand())
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential()
        for _ in range(12):
            self.layers.append(Residual(norm(WIDTH), FlashAttention() if flash else AttentionByHand(mask_buffer)))
            self.layers.append(Residual(norm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), gelu, nn.Linear(4 * WIDTH, WIDTH)))
        self.layers.extend([norm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)])

    def forward(self, ids):
        words, places = self.words(ids), self.places(torch.arange(LENGTH, device=ids.device))
        return self.layers(functional.dropout(words + places, DROPOUT))
