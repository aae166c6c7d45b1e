"""Refuse a scenario that makes no sense, before any work is done."""

import re
from dataclasses import replace

from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.inputs import DTYPES, dtype_named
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
# As transformers, Lightning, DeepSpeed and bitsandbytes name them, in lower case and without punctuation.
_OTHER_NAMES = {
    "adamwtorch": "adamw", "adamwtorchfused": "adamw-fused", "fusedadamw": "adamw-fused", "adamwbnb8bit": "adamw-8bit",
    "pagedadamw8bit": "adamw-8bit", "adam8bit": "adamw-8bit", "4bit": "nf4", "8bit": "int8", "fsdp2": "fsdp",
    "distributeddataparallel": "ddp", "fullyshardeddataparallel": "fsdp", "fullyshard": "fsdp", "tensorparallel": "tp",
    "16mixed": "float16", "bf16mixed": "bfloat16", "param": "parameters", "params": "parameters",
    **{f"{name}{stage}": f"zero{stage}" for name in ("zerostage", "deepspeedstage") for stage in "123"},
}  # fmt: skip


def checked(scenario: Scenario, device: str, is_script: bool = False) -> Scenario:
    """With each name in its full spelling."""
    scenario = replace(
        scenario,
        dtype=among(FLOAT_TYPES, "--dtype", scenario.dtype),
        autocast=among(AUTOCAST_TYPES, "--autocast", scenario.autocast),
        optimizer=among(OPTIMIZERS, "--optimizer", scenario.optimizer),
        strategy=among(STRATEGIES, "--strategy", scenario.strategy) or "ddp",
        quantize=among(QUANTISATIONS, "--quantize", scenario.quantize),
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
        return among(OFFLOADS, "--offload", scenario.offload)
    is_sharded = among(STRATEGIES, "--strategy", scenario.strategy) in ("fsdp", "zero3")
    return "parameters" if is_sharded or not scenario.trains else "optimizer"


def among(known: tuple[str, ...], flag: str, name: str | None) -> str | None:
    if name is None:
        return None
    plain = re.sub(r"^.*\.|[\s_-]", "", name.lower())
    names = {each.replace("-", ""): each for each in known} | _OTHER_NAMES
    if (full := names.get(plain) or DTYPES.get(dtype_named(name) or "")) not in known:
        raise unknown_name(flag, name, known, f"choose among {', '.join(known)}")
    return full
