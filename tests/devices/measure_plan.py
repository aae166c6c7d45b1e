"""Run the loop that `memplan` assumes on one model, and write the memory that CUDA's allocator reports.

python measure_plan.py plain|simulated MODEL.py OUTCOMES.json
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from device_driver import observe

STEPS = 2


def measure(file):
    flags = Path(file).read_text().partition("\n")[0].split()
    dtype = getattr(torch, flags[-1]) if "--autocast" in flags else None
    names = runpy.run_path(file)
    model = names["Model"]().cuda()
    inputs = [tensor.cuda() for tensor in names["get_inputs"]()]
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = model(*inputs).float().square().mean()
        loss.backward()
        del loss
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return {
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "context_bytes": total - free - torch.cuda.memory_reserved(),  # with other processes' memory, if there are any
    }


if __name__ == "__main__":
    mode, file, output = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        if mode == "simulated":
            observe("cuda", True, folder)
        Path(output).write_text(json.dumps(measure(file)))
