"""GPT-2's smallest size: 124 million parameters, and its full context."""

import torch
from gpt import GPT


def build():
    model = GPT(vocabulary=50257, context=1024, width=768, layers=12, heads=12)
    model.head.weight = model.tokens.weight
    return model


def get_inputs():
    return [torch.randint(50257, (4, 1024))]
