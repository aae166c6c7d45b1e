"""The layers that adapters and quantisation apply to."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torchdoctor.records.reasons import CannotPlan
from torchdoctor.worker.weightless.cuda import quantised


def every(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if quantised.features_of(layer)}


def all_but_the_head(model: Any) -> dict[str, Any]:
    """The head is the one that the model names; else the last, unless that is one of a list of blocks."""
    found = every(model)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    last = next(reversed(found), "")
    is_in_a_block = any(part.isdigit() for part in last.split(".")[:-1])
    head = head or (found[last] if len(found) > 1 and not is_in_a_block else None)
    return {name: layer for name, layer in found.items() if layer is not head}


def is_among(name: str, names: Iterable[str]) -> bool:
    """As peft and transformers match them: by whole parts of the path."""
    return any(f".{each}." in f".{name}." for each in names)


def quantise_as_configured(model: nn.Module, config: Any) -> quantised.Scheme:
    """By a `quantization_config` of transformers. One that is not modelled is refused by its name."""
    settings = config if isinstance(config, dict) else config.to_dict()
    method = str(getattr(method := settings.get("quant_method", "bitsandbytes"), "value", method))
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        compute = getattr(torch, str(settings.get("bnb_4bit_compute_dtype") or "float32").removeprefix("torch."))
        scheme = quantised.nf4(bool(settings.get("bnb_4bit_use_double_quant")), compute)
    elif method == "bitsandbytes":
        scheme = quantised.INT8
    elif method in ("gptq", "awq") and all(weight.dim() < 3 for weight in model.parameters()):  # no fused experts
        bits, group = settings.get("bits", 4), settings.get("group_size", 128)
        scheme = quantised.Scheme(method, bits, (2 + bits / 8) / group if group > 0 else 0)  # a scale and a zero point
    else:
        raise CannotPlan(f"its `quantization_config` asks for `{method}`, which is not modelled for this model")
    skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert") or ()
    for name, layer in all_but_the_head(model).items():
        if not is_among(name, skipped):
            quantised.pack(layer, scheme)
    return scheme
