"""An optimizer as DeepSpeed's ZeRO keeps it: each rank steps a float32 copy of its own part of the weights."""

from collections.abc import Iterator
from typing import Any

import torch

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.scenario import Scenario
from torchdoctor.worker import compat
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.memory import optimizers
from torchdoctor.worker.weightless.cuda.quantised import blank
from torchdoctor.worker.weightless.recorder import Recorder

# DeepSpeed's defaults, in elements: `reduce_bucket_size` and `sub_group_size`.
BUCKET, SUB_GROUP = 500_000_000, 1_000_000_000


def is_wanted(scenario: Scenario) -> bool:
    """FSDP's own offloading needs no other optimizer: its shards are on the host."""
    is_fsdps = scenario.offload == "parameters" and scenario.strategy != "zero3"
    return scenario.trains and (scenario.strategy.startswith("zero") or (bool(scenario.offload) and not is_fsdps))


def assumption(scenario: Scenario) -> Assumption:
    where = "the host" if scenario.offload else "each card"
    kept = f"{where} keeps a float32 copy of its part of the weights, with fused optimizer state"
    return Assumption(f"as DeepSpeed's ZeRO with its default buckets: {kept}", "medium")


class Partitioned(torch.optim.Optimizer):
    def __init__(self, weights: list[torch.Tensor], scenario: Scenario, recorder: Recorder) -> None:
        super().__init__(weights, {})
        ranks = 1 if scenario.shards_weights or scenario.strategy == "tp" else scenario.gpus
        self._most = SUB_GROUP if scenario.shards_weights else float("inf")
        self._copies: dict[Any, torch.Tensor] = {}
        for weight in weights:
            local = compat.local_part(weight).detach()
            home = torch.empty(0, device=HOST) if scenario.offload else local
            self._copies[weight] = blank(home, -(-local.numel() // ranks), dtype=torch.float32)
        name = scenario.optimizer if scenario.optimizer not in (None, "adam", "adamw") else "adamw-fused"
        self._inner = optimizers.make(name, list(self._copies.values()))
        if scenario.shards_weights:
            return
        count, width = sum(weight.numel() for weight in weights), weights[0].element_size()
        recorder.keep("bucket", min(count, BUCKET) * width, "gradients")
        if scenario.strategy != "zero1":  # a gradient is freed as soon as it has been sent to its owners
            recorder.keep("partition", 0 if scenario.offload else count * width // ranks, "gradients")
            for weight in weights:
                weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))

    def step(self, closure: Any = None) -> None:
        for group in self._groups():
            for copy in group:
                copy.grad = blank(copy, len(copy), dtype=copy.dtype)
            self._inner.step()
            self._inner.zero_grad()
        for weight, copy in self._copies.items():
            self.state[weight] = {"copy": copy, **self._inner.state[copy]}

    def _groups(self) -> Iterator[list[torch.Tensor]]:
        group, count = [], 0
        for copy in self._copies.values():
            group.append(copy)
            if (count := count + len(copy)) >= self._most:
                yield group
                group, count = [], 0
        yield group
