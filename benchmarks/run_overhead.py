"""What watching costs: a ResNet-18 training step under `torchdoctor run`, against the same step under Python.

This file is also the script that is timed. It reports the CPU time of each step, so start-up is left out.
"""

import json
import os
import statistics
import subprocess
import sys
import time

import torch
from torch import nn

STEPS, ROUNDS, LIMIT = 12, 3, 2.0
BATCHES = [(16, 32), (4, 224)]  # samples, and the side of each image
MARK = "step seconds: "


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(*convolution(before, after, 3, stride), nn.ReLU(), *convolution(after, after, 3, 1))
        self.skip = nn.Sequential(*convolution(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.skip(x)).relu()


def convolution(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


def train(samples: int, side: int) -> None:
    device, widths = "cuda" if torch.cuda.is_available() else "cpu", [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).to(device)
    optimizer, seconds = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for _ in range(STEPS):
        start = time.process_time()
        images, labels = torch.randn(samples, 3, side, side), torch.randint(1000, (samples,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        seconds.append(time.process_time() - start)
    print(MARK + json.dumps(seconds), file=sys.stderr)


def step_seconds(command: list[str]) -> list[float]:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True, check=True)
    return list(json.loads(done.stderr.partition(MARK)[2].splitlines()[0]))


def main() -> None:
    worst = 0.0
    for samples, side in BATCHES:
        sizes = [str(samples), str(side)]
        watch = ["-m", "torchdoctor", "run", "--simulate", __file__, "--", *sizes]
        pairs = [(step_seconds([__file__, *sizes]), step_seconds(watch)) for _ in range(ROUNDS)]
        typical = statistics.median(statistics.median(watched) / statistics.median(plain) for plain, watched in pairs)
        overall = statistics.median(sum(watched) / sum(plain) for plain, watched in pairs)
        print(f"f32[{samples},3,{side},{side}]: the median step {typical:.2f}×, all {STEPS} steps {overall:.2f}×")
        worst = max(worst, typical, overall)
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
