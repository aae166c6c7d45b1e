"""Run the loop that `memplan` assumes on one model, and write its memory and its time.

python measure_plan.py cuda|mps plain|simulated MODEL.py AUTOCAST OUTCOMES.json
"""

import json
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from device_driver import observe

STEPS, TIMED_STEPS = 2, 15


def measure(device, file, dtype, is_timed):
    names, backend = runpy.run_path(file), getattr(torch, device)
    model = names["Model"]().to(device)
    inputs = [tensor.to(device) for tensor in names["get_inputs"]()]
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        start = time.perf_counter()
        with torch.autocast(device, dtype, enabled=dtype is not torch.float32):
            loss = model(*inputs).float().square().mean()
        loss.backward()
        del loss
        optimizer.step()
        optimizer.zero_grad()
        backend.synchronize()
        return time.perf_counter() - start

    for _ in range(STEPS):
        step()
    measured = memory_of(device)
    return measured | {"step_seconds": statistics.median(step() for _ in range(TIMED_STEPS)) if is_timed else None}


def memory_of(device):
    if device == "mps":
        return {"peak_reserved_bytes": torch.mps.driver_allocated_memory()}
    free, total = torch.cuda.mem_get_info()
    return {
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "context_bytes": total - free - torch.cuda.memory_reserved(),  # with other processes' memory, if there are any
    }


if __name__ == "__main__":
    device, mode, file, autocast, output = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        if mode == "simulated":
            observe(device, True, folder, with_values=False)
        Path(output).write_text(json.dumps(measure(device, file, getattr(torch, autocast), mode == "plain")))
