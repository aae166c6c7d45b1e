"""Turn a fresh worker into one on which the user's code can be run."""

import torch

from torchdoctor.worker import devices, guards
from torchdoctor.worker.devices.breakdowns import Breakdowns
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.subject.capacity import working_limit
from torchdoctor.worker.tracing import tracer
from torchdoctor.worker.tracing.float64 import Float64Origins
from torchdoctor.worker.weightless.kernel import weightless

USUAL_THREADS = torch.get_num_threads()  # read before the warm worker lowers it


def prepare(device: str, simulate: bool, retarget: bool, is_scripts: bool = False) -> None:
    """In this order, as each lies beneath the next."""
    tracer.install()
    tracer.tracer.add(Float64Origins())
    weightless.install(working_limit())
    devices.install(device, simulate, retarget)
    if device == "cpu" or machine.simulated:
        guards.limit_memory()
    else:
        Breakdowns(device, is_scripts).install()
