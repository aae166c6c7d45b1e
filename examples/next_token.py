import torch
import torch.nn.functional as F
from torch import nn


class NextToken(nn.Module):
    def __init__(self, words=100, width=32, longest=64):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(longest, width)
        self.split, self.head = nn.Linear(width, 3 * width), nn.Linear(width, words)

    def forward(self, ids):
        steps = torch.arange(ids.size(1), device=ids.device)
        x = self.words(ids) + self.places(steps)
        q, k, v = self.split(x).chunk(3, -1)
        visible = steps[None] <= steps[:, None] + 1
        return self.head(x + F.scaled_dot_product_attention(q, k, v, attn_mask=visible))


if __name__ == "__main__":
    NextToken()(torch.randint(100, (4, 12)))
