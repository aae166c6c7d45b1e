"""Let a model that would download its weights be built with random ones: no probe depends on what they are."""

import sys
from typing import Any

import torch
from torch import nn

from torchdoctor.records.progress import Remark
from torchdoctor.worker import channel

_REMARK = Remark("pretrained weights were not downloaded: random ones stand in for them")


def install() -> None:
    real_load, skipped = nn.Module.load_state_dict, []

    def download_nothing(url: str, destination: str, *args: Any, **kwargs: Any) -> None:
        channel.send(_REMARK)
        skipped.append(url)
        torch.save({}, destination)  # into the worker's scratch folder

    def load_state_dict(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if skipped and not state_dict:
            return real_load(module, state_dict, strict=False)
        return real_load(module, state_dict, *args, **kwargs)

    torch.hub.download_url_to_file, nn.Module.load_state_dict = download_nothing, load_state_dict
    if builder := sys.modules.get("timm.models._builder"):
        builder.load_pretrained = lambda *args, **kwargs: channel.send(_REMARK)  # type: ignore[attr-defined]
