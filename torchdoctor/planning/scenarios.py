"""Refuse a scenario that makes no sense, before any work is done."""

from dataclasses import replace

from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.scenario import AUTOCAST_TYPES, FLOAT_TYPES, OPTIMIZERS, STRATEGIES, Scenario

LARGEST_SIZE = 1 << 24
MOST_GPUS = 4096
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
    )
    is_sharded = scenario.strategy == "fsdp"
    if scenario.inference and (scenario.optimizer or scenario.accumulate > 1 or scenario.checkpointing):
        raise UsageError("--inference does not go with --optimizer, --accumulate or --checkpointing")
    if scenario.batch and scenario.accumulate > scenario.batch:
        raise UsageError(f"--accumulate splits the batch, so it can be at most {scenario.batch}")
    if is_sharded and scenario.gpus == 1:
        raise UsageError("--strategy fsdp needs --gpus 2 or more")
    if scenario.gpus > 1 and device != "cuda":
        raise UsageError("--gpus is for cuda")
    if is_script and (scenario.seq_len or scenario.inference or is_sharded):
        raise UsageError("--seq-len, --inference and --strategy fsdp do not go with --run: plan the model instead")
    return scenario


def _among(known: tuple[str, ...], flag: str, name: str | None) -> str | None:
    if name is None:
        return None
    plain = name.lower().removeprefix("torch.")
    if (full := _SHORT.get(plain, plain)) not in known:
        raise unknown_name(flag, name, known, f"choose among {', '.join(known)}")
    return full
