"""What only a real accelerator can tell: the memory that training took, and whether it agrees with the CPU."""

import contextlib

import torch

from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.records.units import format_size
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.probes import agreement
from torchdoctor.worker.probes.agreement import Side
from torchdoctor.worker.subject.subject import Subject


def probe(subject: Subject) -> None:
    """After training."""
    if machine.simulated or machine.kind == HOST:
        return
    channel.send(Remark(memory_used()))
    # TF32, the default for convolutions, keeps three digits: enough to tip ReLUs and so to move gradients.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    compare(subject, Side(HOST), Side(machine.kind))


def compare(subject: Subject, reference: Side, other: Side) -> None:
    channel.stage(f"comparing {other} with {reference}")
    try:
        with channel.held_back():
            found = agreement.compare(subject, reference, other)
    except agreement.Unsteady:
        channel.send(Remark(f"{other} was not compared with {reference}: the output is random, even in eval mode"))
    except (Exception, SystemExit) as error:
        channel.debug(error)
        channel.send(
            Gap("probe-failed", detail=f"the comparison with {reference}", cause=failures.reason(error), minor=True)
        )
    else:
        channel.send(found or Remark(f"outputs and gradients on {other} agree with those on {reference}"))


def memory_used() -> str:
    if machine.kind == "mps":
        held, allowed = torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
        return f"measured on mps with the probes' batch: Metal holds {format_size(held)} of {format_size(allowed)}"
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    text = f"measured on {torch.cuda.get_device_name()} with the probes' batch: "
    text += f"{format_size(allocated)} allocated and {format_size(reserved)} reserved at the peak"
    with contextlib.suppress(Exception):  # NVML is missing on Jetson and ROCm, and refuses under MIG
        text += f"; NVML counts {format_size(torch.cuda.device_memory_used())} in use by all processes"
    return text
