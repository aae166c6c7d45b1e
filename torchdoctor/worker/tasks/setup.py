"""Turn a fresh worker into one on which the user's code can be run."""

from torchdoctor.worker import devices, guards
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.loading.subject import working_limit
from torchdoctor.worker.tracing import tracer
from torchdoctor.worker.tracing.widening import Widening
from torchdoctor.worker.weightless.kernel import weightless


def prepare(device: str, simulate: bool, retarget: bool) -> None:
    """In this order, as each lies beneath the next."""
    tracer.install()
    tracer.tracer.add(Widening())
    weightless.install(working_limit())
    devices.install(device, simulate, retarget)
    if device == "cpu" or machine.simulated:
        guards.limit_memory()
