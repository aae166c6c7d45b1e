"""Refuse a scenario that makes no sense, before any work is done."""

from dataclasses import replace

from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.scenario import (
    AUTOCAST_TYPES,
    FLOAT_TYPES,
    OFFLOADS,
    OPTIMIZERS,
    QUANTISATIONS,
    STRATEGIES,
    Scenario,
)

LARGEST_SIZE = 1 << 24
MOST_GPUS = 4096
ALL_THAT_CAN_BE = "auto"  # a bare `--offload`
_SHORT = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32"}
_SHORT |= {"f32": "float32", "fp64": "float64", "f64": "float64"}


def checked(scenario: Scenario, device: str, is_script: bool = False) -> Scenario:
    """With each name in its full spelling."""
    scenario = replace(
        scenario,
        dtype=_among(FLOAT_TYPES, "--dtype", scenario.dtype),
        autocast=_among(AUTOCAST_TYPES, "--autocast", scenario.autocast),
        optimizer=_among(OPTIMIZERS, "--optimizer", scenario.optimizer),
        strategy=_among(STRATEGIES, "--strategy", scenario.strategy) or "ddp",
        quantize=_among(QUANTISATIONS, "--quantize", scenario.quantize),
        offload=_offloaded(scenario),
    )
    is_sharded, workload = scenario.strategy != "ddp", "--generate" if scenario.generate else "--inference"
    if not scenario.trains and (scenario.optimizer or scenario.accumulate > 1 or scenario.checkpointing):
        raise UsageError(f"{workload} does not go with --optimizer, --accumulate or --checkpointing")
    if not scenario.trains and (scenario.strategy in ("zero1", "zero2") or scenario.offload == "optimizer"):
        raise UsageError(f"{workload} has no optimizer to partition or offload")
    if scenario.batch and scenario.accumulate > scenario.batch:
        raise UsageError(f"--accumulate splits the batch, so it can be at most {scenario.batch}")
    if scenario.lora_targets and not scenario.lora:
        raise UsageError("--lora-targets needs --lora RANK")
    if is_sharded and scenario.gpus == 1 and not scenario.offload:
        raise UsageError(f"--strategy {scenario.strategy} needs --gpus 2 or more")
    if scenario.offload == "parameters" and scenario.strategy in ("zero1", "zero2", "tp"):
        raise UsageError(f"--strategy {scenario.strategy} keeps the weights on the cards: it cannot offload them")
    if needs_cuda(scenario) and device != "cuda":
        raise UsageError("--gpus, --offload and --expandable-segments are for cuda")
    if is_script and (scenario.seq_len or not scenario.trains or is_sharded or scenario.offload):
        flags = "--seq-len, --inference, --generate, --offload and any --strategy but ddp"
        raise UsageError(f"{flags} do not go with --run: plan the model instead")
    return scenario


def needs_cuda(scenario: Scenario) -> bool:
    return scenario.gpus > 1 or bool(scenario.offload) or scenario.expandable_segments


def _offloaded(scenario: Scenario) -> str | None:
    if scenario.offload != ALL_THAT_CAN_BE:
        return _among(OFFLOADS, "--offload", scenario.offload)
    return "parameters" if scenario.strategy.lower() in ("fsdp", "zero3") or not scenario.trains else "optimizer"


def _among(known: tuple[str, ...], flag: str, name: str | None) -> str | None:
    if name is None:
        return None
    plain = name.lower().removeprefix("torch.")
    if (full := _SHORT.get(plain, plain)) not in known:
        raise unknown_name(flag, name, known, f"choose among {', '.join(known)}")
    return full
