"""`torchdoctor env`."""

import platform

import psutil

from torchdoctor import __version__
from torchdoctor.planning import local_gpus
from torchdoctor.records.job import DEVICES
from torchdoctor.records.progress import Hardware
from torchdoctor.records.units import format_size
from torchdoctor.supervisor.hardware import inspect_hardware


def env() -> None:
    """Show the torch build, this machine's memory and devices, and what will be simulated.

    \b
    Example:
      torchdoctor env
    """
    hardware, memory = inspect_hardware(), psutil.virtual_memory()
    rows = [
        ("torchdoctor", __version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("torch", f"{hardware.torch_version} ({hardware.build} build)"),
        ("host memory", f"{format_size(memory.available)} free of {format_size(memory.total)}"),
        *((device, state) for device in DEVICES for state in _states(device, hardware)),
        ("your files", _protection(hardware)),
    ]
    for name, value in rows:
        print(f"{name:<13}{value}")


def _states(device: str, hardware: Hardware) -> list[str]:
    gpus = local_gpus.find() if device == "cuda" else []
    described = [f"{gpu.name}, {format_size(gpu.free)} free of {format_size(gpu.total)}" for gpu in gpus]
    if failures := [each for each in hardware.failures if each.device == device]:
        return [f"simulated: {failures[0].explanation}"]
    if device not in hardware.real_devices:
        return [f"simulated: this torch cannot use {gpu}" for gpu in described] or ["simulated"]
    if device == "mps" and hardware.mps_memory:
        described = [f"up to {format_size(hardware.mps_memory)}"]
    return [f"real: {gpu}" for gpu in described] or ["real"]


def _protection(hardware: Hardware) -> str:
    if hardware.native_writes_guarded:
        return "Python's writes are diverted, and Landlock stops all others"
    return "Python's writes are diverted; native code and child processes can still write (no Landlock here)"
