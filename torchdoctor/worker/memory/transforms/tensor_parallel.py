"""One rank's part of each linear layer."""

import fnmatch
import functools
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.reasons import CannotPlan
from torchdoctor.worker.memory.transforms import adapters
from torchdoctor.worker.subject import linear_layers
from torchdoctor.worker.weightless.cuda import quantised


def split(model: Any, gpus: int) -> Assumption:
    """By transformers' plan, if there is one. Any other layer is split by its outputs, which are then gathered."""
    config: Any = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    plan = getattr(config, "base_model_tp_plan", None) or {}
    if plan and (heads := getattr(config, "num_key_value_heads", None) or config.num_attention_heads) % gpus:
        raise CannotPlan(f"--strategy tp needs --gpus to divide the {heads} key and value heads")
    layers = linear_layers.every(model)
    tied = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    styles = {name: next((plan[key] for key in plan if fnmatch.fnmatchcase(name, f"*{key}")), "") for name in layers}
    if not set(styles.values()) <= {"", "colwise", "rowwise"}:  # the halves of a pair go together
        styles = dict.fromkeys(layers, "")
    for name, layer in ((name, layer) for name, layer in layers.items() if id(layer.weight) not in tied):
        inputs, outputs = quantised.features_of(layer) or (0, 0)
        _resize(layer, *((inputs // gpus, outputs) if styles[name] == "rowwise" else (inputs, -(-outputs // gpus))))
        if not styles[name]:
            layer.register_forward_hook(functools.partial(_gathered, gpus, outputs))
    how = "by the model's own plan" if any(styles.values()) else "by their outputs, so activations stay whole"
    return Assumption(
        f"linear layers are split {how}, and other weights are not; NCCL's buffers are not counted", "medium"
    )


def _resize(layer: Any, inputs: int, outputs: int) -> None:
    def like(weight: nn.Parameter, *shape: int) -> nn.Parameter:
        return nn.Parameter(quantised.blank(weight, *shape, dtype=weight.dtype), weight.requires_grad)

    if isinstance(layer, quantised.Packed):
        layer.pack(inputs, outputs)
    else:
        layer.__class__ = type(layer) if isinstance(layer, nn.Linear) else nn.Linear
        layer.in_features, layer.out_features = inputs, outputs
        layer.weight = like(layer.weight, outputs, inputs)
    layer.bias = None if layer.bias is None else like(layer.bias, outputs)
    if hasattr(layer, "lora_A"):
        adapters.attach(layer, len(layer.lora_A), layer.lora_A.dtype)


def _gathered(gpus: int, outputs: int, _: nn.Module, __: Any, part: torch.Tensor) -> torch.Tensor:
    return torch.cat([part, *[part.detach()] * (gpus - 1)], -1)[..., :outputs].contiguous()
