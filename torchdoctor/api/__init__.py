"""`torchdoctor.check` and `torchdoctor.memplan`: the commands, for a model that is already in memory."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch

from torchdoctor import config, diagnosis
from torchdoctor.api.results import CheckResult, Finding, MemplanResult
from torchdoctor.api.shipping import Shipment
from torchdoctor.config import values
from torchdoctor.diagnosis import plans
from torchdoctor.planning import cards, planner, scenarios
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import DEVICES, Options
from torchdoctor.records.scenario import STEPS, Card, Scenario
from torchdoctor.records.units import parse_size
from torchdoctor.supervisor import checking

__all__ = ["CheckResult", "Finding", "MemplanResult", "UsageError", "check", "memplan"]

Model: TypeAlias = torch.nn.Module | Callable[[], torch.nn.Module]
Inputs: TypeAlias = torch.Tensor | str | Sequence[Any] | Mapping[str, Any] | None


def check(
    model: Model,
    inputs: Inputs = None,
    *,
    device: str | Sequence[str] | None = None,
    simulate: bool = False,
    autocast: str | torch.dtype | None = None,
    steps: int | None = None,
    timeout: float | None = None,
    gpu: str | None = None,
    gpu_memory: str | int | None = None,
    select: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] | None = None,
    fail_on: Literal["error", "warning"] | None = None,
    allow_unchecked: bool | None = None,
) -> CheckResult:
    """Probe a copy of the model on cpu, cuda and mps, in another process, as `torchdoctor check` does.

    `model` is a module, or a function of no arguments that builds one. `inputs` is a tensor, a tuple of forward's
    arguments, a dict of its keywords, or text such as "f32[8,3,224,224]"; with None they are guessed. The other
    arguments are the command's options, and fall back on `[tool.torchdoctor]`.
    """
    settings = config.load()
    policy = settings.policy(select, ignore, fail_on, allow_unchecked)
    # The baseline's peaks were measured with other inputs, so only its findings apply.
    policy = replace(settings, max_growth=None).with_baseline(policy)
    named = values.devices(device) if device is not None else settings.device
    card = _card(settings, gpu, gpu_memory, None)
    half = values.autocast(_spelt(autocast), named or DEVICES)
    with Shipment(model, inputs, sys._getframe(1), with_values=True) as shipment:
        options = Options(
            devices=named or DEVICES,
            devices_chosen=named is not None,
            simulate=simulate,
            autocast=half,
            steps=_positive("steps", steps) or settings.steps,
            steps_chosen=steps is not None or settings.steps != Options.steps,
            timeout=_positive("timeout", timeout) or settings.timeout,
            inputs=shipment.specs,
            budget=card.memory if card else None,
            card=card,
            rules=policy.wanted_rules(),
        )
        gathered = checking.gather([shipment.target], options, lambda _: None)
        report = diagnosis.diagnose("check", [shipment.evidence_of(evidence) for evidence in gathered], policy)
        return CheckResult(shipment.with_cell_names(report))


def memplan(
    model: Model,
    inputs: Inputs = None,
    *,
    device: str | None = None,
    gpu: str | None = None,
    gpu_memory: str | int | None = None,
    batch: int | None = None,
    seq_len: int | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    optimizer: str | None = None,
    accumulate: int = 1,
    checkpointing: bool = False,
    inference: bool = False,
    gpus: int = 1,
    strategy: Literal["ddp", "fsdp", "zero1", "zero2", "zero3", "tp"] = "ddp",
    timeout: float | None = None,
) -> MemplanResult:
    """Predict the memory that training the model needs, as `torchdoctor memplan` does.

    `model` and `inputs` are as for `check`, and may be on the meta device. The other arguments are the command's.
    """
    settings = config.load()
    counts = {"batch": batch, "seq_len": seq_len, "accumulate": accumulate, "gpus": gpus}
    for name, count in counts.items():
        _positive(name, count)
    if device is not None and len(values.devices(device)) > 1:
        raise UsageError("a plan is for one device: cuda, mps or cpu")
    device = device and values.devices(device)[0]
    card = _card(settings, gpu, gpu_memory, device)
    device = card.device if card else device or "cuda"
    types = _spelt(dtype), _spelt(autocast)
    asked = Scenario(batch, seq_len, *types, optimizer, accumulate, checkpointing, inference, gpus, strategy)
    scenario = scenarios.checked(asked, device)
    limit = _positive("timeout", timeout) or settings.timeout
    with Shipment(model, inputs, sys._getframe(1), with_values=False) as shipment:
        options = Options((device,), True, True, STEPS, limit, inputs=shipment.specs, card=card)
        planned = planner.plan([f"{shipment.target.file}:{shipment.target.name}"], options, scenario, lambda _: None)
        planned = replace(planned, plans=tuple(map(shipment.plan_of, planned.plans)))
        return MemplanResult(shipment.with_cell_names(plans.judge(planned, options, settings.policy())))


def _card(settings: config.Settings, gpu: str | None, memory: str | int | None, device: str | None) -> Card | None:
    gpu, size = settings.budget(gpu, None if memory is None else str(memory))
    return cards.card_for(gpu, parse_size(size) if size else None, device)


def _spelt(dtype: str | torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _positive(name: str, number: Any) -> Any:
    if number is not None and not 0 < number <= scenarios.LARGEST_SIZE:
        raise UsageError(f"`{name}` must be above 0 and up to {scenarios.LARGEST_SIZE:,}, not {number}")
    return number
