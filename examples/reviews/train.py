"""A project as it is cloned: `data/` is not in the repository."""

import json
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader


def load(path):
    with open(path) as file:
        rows = [json.loads(line) for line in file]
    words = ([zlib.crc32(word.encode()) % 1000 for word in row["text"].split()] + [0] * 64 for row in rows)
    return [(torch.tensor(ids[:64]), row["label"]) for ids, row in zip(words, rows, strict=True)]


device = "cuda" if torch.cuda.is_available() else "cpu"
loader = DataLoader(load("data/reviews.jsonl"), batch_size=32, shuffle=True)
model = nn.Sequential(nn.EmbeddingBag(1000, 16, padding_idx=0), nn.Linear(16, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(10):
    for words, labels in loader:
        loss = nn.functional.cross_entropy(model(words.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
