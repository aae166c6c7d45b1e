"""Checkpoints and pretrained weights that cannot be had: the architecture keeps its random ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.providers.file import pretrained
from torchdoctor.worker.script.stand_ins import asking
from torchdoctor.worker.script.stand_ins.unknown import Unknown
from torchdoctor.worker.tracing import layers


def install_pretrained(at_any_size: bool) -> None:
    pretrained.install(_stand_in, at_any_size)
    if at_any_size:
        patches.when_imported("diffusers.models.autoencoders.autoencoder_kl", _patch_autoencoder)


def _patch_autoencoder(module: Any) -> None:
    """Latent diffusion is trained behind Stable Diffusion's autoencoder, with 4 channels at an eighth the side."""
    load = module.AutoencoderKL.from_pretrained.__func__

    def from_pretrained(kind: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(kind, name, *args, **kwargs)
        except OSError:
            if not _stand_in(str(name), "a narrow autoencoder with random weights", MadeUp.SIZES):
                raise
        return layers.mark_loaded(kind(3, 3, ("DownEncoderBlock2D",) * 4, ("UpDecoderBlock2D",) * 4, (32,) * 4)).eval()

    patches.replace(module.AutoencoderKL, from_pretrained=classmethod(from_pretrained))


def install() -> None:
    patches.around(nn.Module, "load_state_dict")(_load_module)
    for kind in torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler:
        patches.around(kind, "load_state_dict")(
            lambda real, self, state: None if _is_made_up(state) else real(self, state)
        )


def _stand_in(what: str, gave: str, level: MadeUp) -> bool:
    if request := asking.ask(what):
        request.gave(gave, level)
    return bool(request)


def _is_made_up(state: Any) -> bool:
    """A script often renames or filters the keys of a checkpoint before it loads it."""
    parts = [state, *state.values()] if isinstance(state, Mapping) else [state]
    for part in (part for part in parts if isinstance(part, Unknown)):
        part.stands_for("random weights")
        return True
    return False


def _load_module(real: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    is_filtered_away = not state_dict and asking.level()
    if _is_made_up(state_dict) or is_filtered_away:
        return real(module, module.state_dict())
    return real(module, state_dict, *args, **kwargs)
