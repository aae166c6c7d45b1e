"""Tensors that change device out of sight of the function mode: in checkpoints, queues and DataParallel."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn

from torchdoctor.records.progress import Remark
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.devices.legacy import tag_for
from torchdoctor.worker.devices.machine import (
    ACCELERATORS,
    HOST,
    device_of,
    is_accelerator,
    machine,
    place,
    place_storage,
)
from torchdoctor.worker.tracing.storages import storage_facts


def install() -> None:
    torch.serialization.register_package(1, _location, _restore)
    patches.replace(nn.DataParallel, __init__=_init_one_replica, forward=_forward_one_replica)
    if machine.simulated:
        for kind in torch.Tensor, nn.Parameter:
            ForkingPickler.register(kind, _reduce_with_tag)


def _location(storage: Any) -> str | None:
    return tag if machine.simulated and is_accelerator(tag := storage_facts(storage).device) else None


def _restore(storage: Any, saved_on: str) -> Any:
    if not saved_on.startswith(ACCELERATORS):
        return None
    if not machine.simulated:
        return storage.to(device=torch.device(machine.kind))
    place_storage(storage_facts(storage), tag_for(saved_on))
    return storage


def _reduce_with_tag(tensor: torch.Tensor) -> Any:
    """CUDA tensors stay on their device when they are sent to another process."""
    with compat.functions_off():
        reduced, tag = compat.reduce_for_process(tensor), device_of(tensor)
    return reduced if tag == HOST else (_rebuild_with_tag, (tag, *reduced))


def _rebuild_with_tag(tag: str, rebuild: Any, args: Any) -> torch.Tensor:
    tensor = rebuild(*args)
    with compat.functions_off():
        place(tensor, tag)
    return tensor


def _init_one_replica(
    self: Any, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
) -> None:
    nn.Module.__init__(self)
    self.module, self.dim, self.device_ids = module, dim, []
    if machine.kind != "cuda":  # torch itself only passes the call on
        return
    devices = [torch.device(tag_for(device)) for device in device_ids or range(machine.device_count())]
    self.device_ids = list(dict.fromkeys(device.index or 0 for device in devices))
    self.src_device_obj = devices[0]
    self.output_device = (
        self.device_ids[0] if output_device is None else torch.device(tag_for(output_device)).index or 0
    )
    if len(self.device_ids) == 1:
        module.to(self.src_device_obj)
    else:
        channel.send(Remark("DataParallel ran as one replica: what goes wrong only among several was not checked"))


def _forward_one_replica(self: Any, *args: Any, **kwargs: Any) -> Any:
    if not self.device_ids:
        return self.module(*args, **kwargs)
    args, kwargs = _moved((args, kwargs), self.src_device_obj)
    output = self.module(*args, **kwargs)
    return output if len(self.device_ids) == 1 else _moved(output, self.output_device)


def _moved(values: Any, device: Any) -> Any:
    return compat.tree_map(lambda value: value.to(device) if isinstance(value, torch.Tensor) else value, values)
