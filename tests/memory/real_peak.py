"""Print the peak that the CPU's allocator reports to the profiler, for each model of a file under the default loop."""

import itertools
import json
import sys

import torch
from torch.profiler import ProfilerActivity, profile

sys.path.insert(0, sys.argv[1])
from models import Encoder, Perceptron


def peak(kind, *shape):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model, batch = kind(), torch.randn(shape)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(batch).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


print(json.dumps({"Perceptron": peak(Perceptron, 2048, 512), "Encoder": peak(Encoder, 8, 256, 128)}))
