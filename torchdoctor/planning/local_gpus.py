"""This machine's NVIDIA GPUs, as the driver describes them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LocalGpu:
    name: str
    free: int
    total: int


def find() -> list[LocalGpu]:
    """Empty where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        memories = [(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)) for handle in handles]
    except pynvml.NVMLError:
        return []
    return [LocalGpu(name, memory.free, memory.total) for name, memory in memories]
