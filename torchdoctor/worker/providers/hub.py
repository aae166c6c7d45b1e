"""A transformers model from its configuration alone, and the inputs that training would give it."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.reasons import CannotPlan
from torchdoctor.worker import compat
from torchdoctor.worker.subject import linear_layers
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.tracer import unobserved

LONGEST_DEFAULT = 2048
MANY_BLOCKS = 16
_AUTOMATIC = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")


def configuration(file: str, overrides: dict[str, Any]) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(file, trust_remote_code=False, local_files_only=True, **overrides)
    if "flash" in (config._attn_implementation or ""):  # a package of its own, which allocates as torch's kernel does
        config._attn_implementation = "sdpa"
    return config


def shorten(config: Any, depth: int) -> tuple[str, int] | None:
    """If it has one long list of blocks, all alike: gives the list's path, and the length that it had."""
    count = getattr(config, "num_hidden_layers", 0)
    for_each = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == count}
    if count < MANY_BLOCKS or any(each != value[0] for value in for_each.values() for each in value):
        return None
    with unobserved(), compat.modes_removed(), compat.functions_on(), torch.device("meta"):
        model = _class_for(config)._from_config(copy.deepcopy(config))
        lists = [
            (name, part)
            for name, part in model.named_modules()
            if isinstance(part, nn.ModuleList) and len(part) == count
        ]
        if len(lists) != 1 or len({_form_of(block, index) for index, block in enumerate(lists[0][1])}) > 1:
            return None
    config.update({"num_hidden_layers": depth} | {name: value[:depth] for name, value in for_each.items()})
    return lists[0][0], count


def _form_of(block: nn.Module, index: int) -> tuple[Any, ...]:
    def settings(part: nn.Module) -> Iterator[Any]:
        plain = ((name, value) for name, value in vars(part).items() if isinstance(value, int | str | None))
        return ((name, value) for name, value in plain if name[0] != "_" and not ("layer" in name and value == index))

    return *((type(part), *settings(part)) for part in block.modules()), *(each.shape for each in block.parameters())


def build(config: Any) -> tuple[nn.Module, Assumption]:
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else getattr(torch, config.dtype or "float32")
    kind, quantisation = _class_for(config), vars(config).pop("quantization_config", None)
    sites.adopt(inspect.getfile(kind))
    model = kind._from_config(config, dtype=dtype)
    layers.name_layers(model)
    built = f"`{kind.__name__}`, built in the config's {dtype}"
    if not quantisation:
        return model, Assumption(built)
    scheme = linear_layers.quantise_as_configured(model, quantisation)
    is_exact = scheme.name in ("nf4", "int8")
    how = f"{built}, with its `quantization_config` of {scheme.name}" + ", whose kernels are taken to be nf4's" * (
        not is_exact
    )
    return model, Assumption(how, "high" if is_exact else "medium")


def positions_of(model: Any) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions and positions - 2 * (positions % 8 == 2)  # RoBERTa's first two positions are padding


def inputs_for(model: Any, spare: int = 0) -> Inputs:
    """`spare` positions are left for new tokens."""
    return Inputs.of(model, (), _inputs(model, model.config, spare))


def _class_for(config: Any) -> Any:
    import transformers

    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    usual = (getattr(transformers, name)._model_mapping.get(type(config), None) for name in _AUTOMATIC)
    return next(filter(None, named), None) or next(filter(None, usual))


def _inputs(model: Any, config: Any, spare: int) -> dict[str, torch.Tensor]:
    name, accepted = type(model).__name__, inspect.signature(model.forward).parameters
    if model.main_input_name == "input_ids":
        ids = torch.randint(5, 10, (1, max(min((positions_of(model) or 512) - spare, LONGEST_DEFAULT), 1)))
        inputs = {"input_ids": ids}
        if "labels" in accepted and not name.endswith(("Classification", "Choice", "PreTraining", "Answering")):
            return {**inputs, "labels": ids}
        return {**inputs, "decoder_input_ids": ids} if "decoder_input_ids" in accepted else inputs
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else tuple(side)
        return {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)}
    raise CannotPlan(f"`{name}` takes `{model.main_input_name}`: give its inputs with --input")
