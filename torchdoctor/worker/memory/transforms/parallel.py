"""One rank's memory under data parallelism."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.units import MIB
from torchdoctor.worker import compat, patches
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.memory.transforms import checkpointing
from torchdoctor.worker.tracing.storages import storage_facts
from torchdoctor.worker.weightless import blanks
from torchdoctor.worker.weightless.recorder import Recorder

BUCKET = 25 * MIB
_NO_NCCL = "NCCL's own buffers are not counted"


def replicate(model: nn.Module, recorder: Recorder) -> Assumption:
    """DDP's reducer is C++ that needs real tensors. It keeps a second copy of the gradients, in buckets."""
    buckets = [0]
    for weight in reversed([weight for weight in model.parameters() if weight.requires_grad]):
        if buckets[-1] >= BUCKET:
            buckets.append(0)
        buckets[-1] += weight.numel() * weight.element_size()
    for number, size in enumerate(buckets):
        recorder.keep(("bucket", id(next(model.parameters(), None)), number), size, "gradients")
    return Assumption(f"DDP is a formula, not a trace: its buckets add one copy of the gradients; {_NO_NCCL}", "medium")


def _follow_resizes(recorder: Recorder) -> None:
    """FSDP frees a gathered weight by resizing its storage to nothing."""

    def resize(storage: torch.UntypedStorage, size: int) -> None:
        if size != storage.nbytes():
            blanks.resize(storage, size)
            recorder.resized(storage_facts(storage))

    patches.replace(torch.UntypedStorage, resize_=resize)


def act_as_first_rank(gpus: int, recorder: Recorder, assume: Callable[[Assumption], None]) -> None:
    """For a script that sets up its own ranks, under torchrun or `spawn`."""
    if gpus > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(gpus), LOCAL_WORLD_SIZE=str(gpus))

    @patches.around(torch.distributed, "init_process_group")
    def init_process_group(real: Any, *_: Any, world_size: int = -1, **__: Any) -> None:
        ranks = max(gpus, world_size)
        _follow_resizes(recorder)
        with patches.replace(torch.distributed, init_process_group=real):
            compat.join_fake_group(ranks)
        assume(Assumption(f"traced as rank 0 of {ranks} (--gpus), with collectives that do nothing", "medium"))

    def wrap(self: Any, module: nn.Module, *_: Any, **__: Any) -> None:
        nn.Module.__init__(self)
        self.module, self.require_backward_grad_sync = module, True
        assume(replicate(module, recorder))

    patches.replace(torch.multiprocessing, spawn=lambda fn, args=(), *_, **__: fn(0, *args))
    patches.replace(nn.parallel.DistributedDataParallel, __init__=wrap, forward=lambda m, *a, **k: m.module(*a, **k))


def shard(model: nn.Module, gpus: int, offload: bool, recorder: Recorder) -> Assumption:
    """FSDP2 itself, as rank 0 of a group whose collectives do nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    _follow_resizes(recorder)
    compat.join_fake_group(gpus)
    mesh = init_device_mesh(machine.kind, (gpus,))
    units = [block for _, found in checkpointing.repeated(model) for block in found]
    units = units or [child for child in model.children() if compat.has_forward(type(child))]
    for unit in *units, model:
        fully_shard(unit, mesh=mesh, offload_policy=CPUOffloadPolicy(False) if offload else OffloadPolicy())
    return Assumption(
        f"`fully_shard` wraps each block and the model, traced as rank 0 of {gpus} on one stream; "
        f"{'its shards stay on the host; ' * offload}{_NO_NCCL}",
        "medium",
    )
