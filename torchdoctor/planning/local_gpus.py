"""This machine's NVIDIA GPUs, as the driver describes them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LocalGpu:
    name: str
    free: int
    total: int
    capability: tuple[int, int] = (8, 0)


def find() -> list[LocalGpu]:
    """Empty where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = []
        for handle in handles:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpus.append(LocalGpu(pynvml.nvmlDeviceGetName(handle), memory.free, memory.total, tuple(capability)))
    except pynvml.NVMLError:
        return []
    return gpus
