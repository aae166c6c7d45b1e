"""A step's time: once the host has queued a kernel, it takes the longer of its arithmetic and its traffic."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchdoctor.records.allocations import Kernel, Pass, Traced
from torchdoctor.records.plan import StepTime
from torchdoctor.records.scenario import Card, Rates, Scenario

ERROR = "its median error is 8% on the published times that it was fitted to, and 22% on a source left out"
_ON_CUDNN = ("convolution", "transposing", "grouped")


@dataclass(frozen=True)
class Efficiency:
    """What kernels reach in practice. `benchmarks/plans.py fit` finds these from published step times."""

    float32: float = 0.74  # shares of the peak rate of arithmetic
    desktop_tensor_cores: float = 0.98
    server_tensor_cores: float = 0.49
    low_power: float = 0.6  # of that again, for a card that is held to 70 W
    attention: float = 0.63  # the same
    stream: float = 0.95  # shares of the bandwidth
    strided: float = 0.34
    reduce: float = 0.54
    grouped: float = 0.63
    transposes: float = 1.29  # further passes over a convolution's operands
    launch_microseconds: float = 12.6
    convolution_launch_microseconds: float = 172.0  # cuDNN's descriptors and plan


def of(traced: Traced, card: Card | None, scenario: Scenario, reached: Efficiency = Efficiency()) -> StepTime | None:
    """None too for bfloat16 on a card that only emulates it."""
    work = traced.work
    if not (work and card and card.rates) or (traced.uses_bfloat16 and card.capability < (8, 0)):
        return None
    spent: Counter[Any] = Counter()
    for each in work.passes:
        for bound, seconds in _spent(each, card.rates, reached).items():
            spent[bound] += seconds * each.times  # type: ignore[assignment]
    if not (total := float(spent.total())):
        return None
    pace = (1 if scenario.strategy == "tp" else scenario.gpus) / total
    samples, tokens = (count * pace if count else None for count in (work.samples, work.tokens))
    epoch = traced.most_samples / samples if traced.most_samples and samples else None
    return StepTime(total, spent.most_common(1)[0][0], samples, tokens, epoch)


def _spent(one: Pass, rates: Rates, reached: Efficiency) -> dict[str, float]:
    """On each bound. `launches` is the time for which the card waits for the host."""
    costs = {kernel: _cost(kernel, rates, reached) for kernel in set(one.kernels)}
    spent, queued, done = {"compute": 0.0, "memory": 0.0, "launches": 0.0}, 0.0, 0.0
    for kernel in one.kernels:
        seconds, bound = costs[kernel]
        queued += (
            reached.convolution_launch_microseconds if kernel.kind in _ON_CUDNN else reached.launch_microseconds
        ) / 1e6
        spent["launches"] += max(queued - done, 0)
        spent[bound] += seconds
        done = max(queued, done) + seconds
    return spent


def _cost(kernel: Kernel, rates: Rates, reached: Efficiency) -> tuple[float, str]:
    peak = getattr(rates, kernel.precision)
    on_tensor_cores = peak > rates.float32
    share = reached.desktop_tensor_cores if rates.kind == "desktop" else reached.server_tensor_cores
    share = share if on_tensor_cores else reached.float32
    share *= (reached.low_power if rates.kind == "low-power" else 1) * (
        reached.attention if kernel.kind == "attention" else 1
    )
    flow = getattr(reached, kernel.kind if kernel.kind in ("strided", "reduce", "grouped") else "stream")
    compute, traffic = kernel.operations / (peak * share * 1e12), kernel.moved / (rates.bandwidth * flow * 1e9)
    transposes = reached.transposes * traffic if kernel.kind == "transposing" and on_tensor_cores else 0
    return max(compute, traffic) + transposes, "compute" if compute > traffic else "memory"
