"""Let a model whose weights cannot be downloaded be built with random ones."""

import functools
import importlib
import inspect
import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchdoctor.records.progress import Remark
from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import channel, patches
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.subject import linear_layers
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.weightless.cuda.quantised import AdamW8bit
from torchdoctor.worker.weightless.kernel import weightless

Consent = Callable[[str, str, MadeUp], bool]  # told what is missing and what would stand in for it
RANDOM = "random weights"
_SMALL = {"num_hidden_layers": 2}
_NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
WIDEST = 1024
MOST_DRAWN = 600_000_000


def _remark(what: str, gave: str, _: MadeUp) -> bool:
    """No probe of `check` depends on what the weights are."""
    about_weights = "pretrained weights were not downloaded: random ones stand in for them"
    channel.send(Remark(about_weights if gave == RANDOM else f"`{what}` was not downloaded: {gave} stand in for it"))
    return True


def install(consent: Consent = _remark, at_any_size: bool = False) -> None:
    skipped = []

    @patches.around(torch.hub, "download_url_to_file")
    def download(real: Any, url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        try:
            real(url, dst, *args, **kwargs)
        except OSError:
            if not consent(url, RANDOM, MadeUp.VALUES):
                raise
            skipped.append(url)
            torch.save({}, dst)  # into the worker's scratch folder

    @patches.around(nn.Module, "load_state_dict")
    def load_state_dict(real: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        is_stand_in = skipped and not state_dict
        return real(module, state_dict, strict=False) if is_stand_in else real(module, state_dict, *args, **kwargs)

    patches.when_imported("timm.models._builder", functools.partial(_patch_timm, consent))
    patches.when_imported("transformers.configuration_utils", functools.partial(_patch_configs, consent, at_any_size))
    patches.when_imported("transformers.modeling_utils", functools.partial(_patch_models, consent))
    patches.when_imported("transformers.trainer", _patch_trainer)
    patches.when_imported("bitsandbytes.optim", _patch_8_bit_optimizers)


def _patch_timm(consent: Consent, builder: Any) -> None:
    @patches.around(builder, "load_pretrained")
    def load_pretrained(real: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        try:
            real(model, *args, **kwargs)
        except (OSError, RuntimeError):
            if not consent(getattr(model, "pretrained_cfg", {}).get("architecture", "weights"), RANDOM, MadeUp.VALUES):
                raise
        layers.mark_loaded(model)


def _patch_configs(consent: Consent, at_any_size: bool, module: Any) -> None:
    read = module.PretrainedConfig.get_config_dict.__func__

    def get_config_dict(kind: type, name: Any, **kwargs: Any) -> Any:
        try:
            return read(kind, name, **kwargs)
        except OSError:
            is_on_the_hub = not os.path.exists(name) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(name))
            if config := is_on_the_hub and _documented_config(str(name)):
                gave, level = f"the defaults of `{type(config).__name__}`", MadeUp.VALUES
            elif config := at_any_size and _small_config(kind, str(name)):
                gave, level = f"a `{type(config).__name__}` of two layers", MadeUp.SIZES
            elif is_on_the_hub:
                hint = f"run `hf download {name} config.json`"
                raise OSError(f"the architecture of `{name}` is not on this machine: {hint}") from None
            if not config or not consent(str(name), gave, level):
                raise
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            return read(kind, folder, **kwargs | {"subfolder": ""})

    patches.replace(module.PretrainedConfig, get_config_dict=classmethod(get_config_dict))


def _documented_config(name: str) -> Any:
    """A config class's docstring names the checkpoint whose architecture its defaults describe."""
    checkpoint, classes = name.rpartition("/")[2], importlib.import_module("transformers").CONFIG_MAPPING
    for kind in (classes[key] for key in classes.keys() if checkpoint.startswith(key)):  # noqa: SIM118
        if re.search(rf"[\[/]{re.escape(checkpoint)}\]", kind.__doc__ or ""):
            return kind()
    return None


def _small_config(kind: Any, name: str) -> Any:
    """Of the family that the class belongs to, or that the checkpoint is named after."""
    classes = importlib.import_module("transformers").CONFIG_MAPPING
    family = kind.model_type or max((key for key in classes.keys() if key in name.lower()), key=len, default=None)  # noqa: SIM118
    if family not in classes:
        return None
    usual = classes[family]()
    sizes = _SMALL | (_NARROW if getattr(usual, "hidden_size", 0) > WIDEST else {})
    return classes[family](**{key: size for key, size in sizes.items() if hasattr(usual, key)})


def _patch_models(consent: Consent, module: Any) -> None:
    load = module.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name, quantisation = pretrained_model_name_or_path, kwargs.pop("quantization_config", None)
        if not (quantisation or weightless.only_sizes):  # quantising takes a GPU, and sizes need no values
            try:
                return load(kind, name, *args, **kwargs)
            except OSError:
                if not consent(f"the weights of {name}", RANDOM, MadeUp.VALUES):
                    raise
        elif not (weightless.only_sizes or consent(f"the weights of {name}", RANDOM, MadeUp.VALUES)):
            raise OSError(f"the weights of {name} cannot be quantised here")
        chosen = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype", "attn_implementation") if key in kwargs}
        config, device_map = kwargs.pop("config", None), kwargs.pop("device_map", None)
        own = {}
        if not isinstance(config, kind.config_class):
            config, _ = kind.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
        else:
            own = {key: value for key, value in kwargs.items() if key in inspect.signature(kind.__init__).parameters}
        quantisation = vars(config).pop("quantization_config", None) or quantisation
        chosen = {key: "sdpa" if "flash" in str(value) else value for key, value in chosen.items() if value != "auto"}
        with patches.replace(weightless, ceiling=0 if _is_large(config) else weightless.ceiling):
            model = kind(config, *args, **own) if args else kind._from_config(config, **chosen, **own)
        layers.mark_loaded(model)
        if quantisation:
            _quantise(model, quantisation)
        places = (
            list(device_map.values()) if isinstance(device_map, dict) else [device_map or (quantisation and "auto")]
        )
        is_moved = machine.kind != HOST and any(str(place) not in ("None", "cpu", "meta", "disk") for place in places)
        return (model.to(machine.kind) if is_moved else model).eval()

    patches.replace(module.PreTrainedModel, from_pretrained=classmethod(from_pretrained))


def _is_large(config: Any) -> bool:
    """So that drawing its random weights would take minutes."""
    text = config.get_text_config()
    return bool(12 * getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0) ** 2 > MOST_DRAWN)


def _quantise(model: Any, config: Any) -> None:
    """peft reads the flag."""
    if weightless.only_sizes:
        linear_layers.quantise_as_configured(model, config)
    else:
        channel.send(Remark("quantised layers were run as frozen ones of full precision"))
        for layer in linear_layers.all_but_the_head(model).values():
            layer.requires_grad_(False)
    model.is_loaded_in_4bit = True


def _patch_8_bit_optimizers(module: Any) -> None:
    """Their kernels need a GPU."""
    names = (name for name in vars(module) if re.fullmatch(r"(Paged)?AdamW?8bit", name))
    patches.replace(module, **dict.fromkeys(names, AdamW8bit))


def _patch_trainer(module: Any) -> None:
    choose = module.Trainer.get_optimizer_cls_and_kwargs

    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> Any:
        name = str(getattr(args.optim, "value", args.optim))
        if not re.fullmatch(r"(paged_)?adamw_(bnb_)?(8|32)bit", name):
            return choose(args, model)
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return (AdamW8bit, options) if "8bit" in name else (torch.optim.AdamW, options | {"fused": True})

    patches.replace(module.Trainer, get_optimizer_cls_and_kwargs=staticmethod(get_optimizer_cls_and_kwargs))
