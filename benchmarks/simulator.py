"""What the simulator adds to one operator and to a training step, as ratios of CPU time within one run."""

import time
from collections.abc import Callable

import torch
from torch import nn

from torchdoctor.worker import channel, compat
from torchdoctor.worker.tasks.setup import prepare


def workloads(device: str) -> dict[str, tuple[Callable[[], object], int]]:
    def training(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
        optimizer, batch = torch.optim.AdamW(model.to(device).parameters()), batch.to(device)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    x = torch.ones(4, device=device)
    blocks = (nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(6))
    layers = (nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2))
    return {
        "one addition of 4 numbers": (lambda: x + x, 2000),
        "a step of a tiny transformer": (training(nn.Sequential(*layers), torch.randn(2, 8, 32)), 10),
        "a step of a small CNN": (training(nn.Sequential(*blocks), torch.randn(8, 32, 32, 32)), 3),
    }


def seconds(work: Callable[[], object], count: int) -> float:
    rounds = []
    for _ in range(7):
        start = time.process_time()
        for _ in range(count):
            work()
        rounds.append((time.process_time() - start) / count)
    return min(rounds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    compat.keep_dynamo_out()
    plain = {name: seconds(*workload) for name, workload in workloads("cpu").items()}
    channel.connect(print)
    prepare("cuda", simulate=True, retarget=True)
    for name, workload in workloads("cuda").items():
        simulated = seconds(*workload)
        print(f"{name:<30}{plain[name] * 1e6:>9,.1f} us{simulated * 1e6:>10,.1f} us{simulated / plain[name]:>7.1f}x")
