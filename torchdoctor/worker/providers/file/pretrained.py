"""Let a model that would download its weights be built with random ones: no probe depends on what they are."""

import importlib
import os
import re
import tempfile
from typing import Any

import torch
from torch import nn

from torchdoctor.records.progress import Remark
from torchdoctor.worker import channel, patches
from torchdoctor.worker.tracing import layers

_REMARK = Remark("pretrained weights were not downloaded: random ones stand in for them")


def install() -> None:
    skipped = []

    def download_nothing(url: str, destination: str, *args: Any, **kwargs: Any) -> None:
        channel.send(_REMARK)
        skipped.append(url)
        torch.save({}, destination)  # into the worker's scratch folder

    @patches.around(nn.Module, "load_state_dict")
    def load_state_dict(real: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        is_stand_in = skipped and not state_dict
        return real(module, state_dict, strict=False) if is_stand_in else real(module, state_dict, *args, **kwargs)

    patches.replace(torch.hub, download_url_to_file=download_nothing)
    patches.when_imported("timm.models._builder", _patch_timm)
    patches.when_imported("transformers.configuration_utils", _patch_configs)
    patches.when_imported("transformers.modeling_utils", _patch_models)


def _as_if_loaded(model: nn.Module) -> nn.Module:
    channel.send(_REMARK)
    return layers.mark_loaded(model)


def _patch_timm(builder: Any) -> None:
    patches.replace(builder, load_pretrained=lambda model, *args, **kwargs: _as_if_loaded(model))


def _patch_configs(module: Any) -> None:
    read = module.PretrainedConfig.get_config_dict.__func__

    def get_config_dict(kind: type, name: Any, **kwargs: Any) -> Any:
        try:
            return read(kind, name, **kwargs)
        except OSError:
            if os.path.exists(name) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(name)):
                raise
        if (config := _documented_config(str(name))) is None:
            raise OSError(f"the architecture of `{name}` is not on this machine: run `hf download {name} config.json`")
        channel.send(Remark(f"`{name}` was not downloaded: the defaults of `{type(config).__name__}` stand in for it"))
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            return read(kind, folder, **kwargs)

    patches.replace(module.PretrainedConfig, get_config_dict=classmethod(get_config_dict))


def _documented_config(name: str) -> Any:
    """A config class's docstring names the checkpoint whose architecture its defaults describe."""
    checkpoint, classes = name.rpartition("/")[2], importlib.import_module("transformers").CONFIG_MAPPING
    for kind in (classes[key] for key in classes.keys() if checkpoint.startswith(key)):  # noqa: SIM118
        if re.search(rf"[\[/]{re.escape(checkpoint)}\]", kind.__doc__ or ""):
            return kind()
    return None


def _patch_models(module: Any) -> None:
    load = module.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(kind, name, *args, **kwargs)
        except OSError:
            if kwargs.get("quantization_config"):  # its layers would be of another kind
                raise
        chosen = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype", "attn_implementation") if key in kwargs}
        config = kwargs.pop("config", None)
        if not isinstance(config, kind.config_class):
            config, _ = kind.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
        chosen = {key: value for key, value in chosen.items() if value != "auto"}
        return _as_if_loaded(kind._from_config(config, **chosen)).eval()

    patches.replace(module.PreTrainedModel, from_pretrained=classmethod(from_pretrained))
