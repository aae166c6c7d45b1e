"""Low-rank adapters on frozen, perhaps quantised, linear layers: as peft builds and runs them."""

from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.reasons import CannotPlan
from torchdoctor.records.scenario import Scenario
from torchdoctor.records.units import listing
from torchdoctor.worker.subject import linear_layers
from torchdoctor.worker.weightless.cuda import quantised
from torchdoctor.worker.weightless.cuda.quantised import Packed


def is_quantised(model: nn.Module) -> bool:
    return any(isinstance(layer, Packed) for layer in model.modules())


def quantise(model: nn.Module, scenario: Scenario) -> Assumption:
    if is_quantised(model):
        raise CannotPlan("it is quantised already, by its `quantization_config`: leave out --quantize")
    layers = linear_layers.all_but_the_head(model).values()
    frozen = [layer for layer in layers if scenario.lora or not scenario.trains or not layer.weight.requires_grad]
    if not frozen:
        raise CannotPlan(
            "--quantize is for frozen linear layers, and there are none: add --lora, --inference or --generate"
        )
    for layer in frozen:
        quantised.pack(layer, quantised.nf4() if scenario.quantize == "nf4" else quantised.INT8)
    how = "nf4 with double quantisation" if scenario.quantize == "nf4" else "int8"
    return Assumption(f"frozen linear layers in bitsandbytes' {how}; the output head is not quantised")


def adapt(model: nn.Module, scenario: Scenario) -> Assumption:
    assert scenario.lora
    targets = [name.strip() for name in (scenario.lora_targets or "").split(",") if name.strip()]
    known = linear_layers.every(model)
    if not known:
        raise CannotPlan("--lora needs linear layers, and the model has none")
    if missing := [each for each in targets if not any(linear_layers.is_among(name, [each]) for name in known)]:
        names = list(dict.fromkeys(name.rpartition(".")[2] for name in known))
        raise CannotPlan(f"--lora-targets: no linear layer is named `{missing[0]}`; there are {listing(names, 12)}")
    named = {name: layer for name, layer in known.items() if linear_layers.is_among(name, targets)}
    model.requires_grad_(False)
    # A sharded block is gathered in one dtype, so there TRL and peft's own examples widen nothing.
    if upcast := scenario.trains and is_quantised(model) and not scenario.shards_weights:
        model.float()
    for layer in (named or linear_layers.all_but_the_head(model)).values():
        dtype = getattr(layer, "compute", layer.weight.dtype) if scenario.shards_weights else torch.float32
        attach(layer, scenario.lora, dtype)
        layer.register_forward_hook(_add_adapter)
    where = listing(targets, 12) or "every linear layer but the head"
    also = "; what is not quantised is in float32, as `prepare_model_for_kbit_training` leaves it" * upcast
    return Assumption(f"adapters in {dtype} with no dropout on {where}, and the rest frozen{also}")


def attach(layer: Any, rank: int, dtype: torch.dtype) -> None:
    inputs, outputs = quantised.features_of(layer) or (0, 0)
    layer.lora_A = nn.Parameter(quantised.blank(layer.weight, rank, inputs, dtype=dtype))
    layer.lora_B = nn.Parameter(quantised.blank(layer.weight, outputs, rank, dtype=dtype))


def _add_adapter(layer: Any, args: Any, result: torch.Tensor) -> torch.Tensor:
    data = args[0] if isinstance(layer, Packed) and torch.is_autocast_enabled() else args[0].to(layer.lora_A.dtype)
    update = nn.functional.linear(nn.functional.linear(data, layer.lora_A), layer.lora_B) * 2.0
    return result + update.to(result.dtype) if isinstance(layer, Packed) else (result + update).to(result.dtype)
