"""The training loop that a row of cuda_peaks.jsonl describes. The row is the only argument."""

import copy
import importlib
import json
import sys

import torch

row = json.loads(sys.argv[1])
package = row["model"].partition(".")[0]
library = importlib.import_module(package)
if package == "timm":
    library.layers.set_fused_attn(False)  # it was measured in 2021
dtype, shape = getattr(torch, row["dtype"]), row["input"]
model = eval(row["model"], {package: library}).to(dtype).cuda().train()
average = copy.deepcopy(model) if row["average"] else None
optimizer = getattr(torch.optim, row["optimizer"])(model.parameters(), **row["options"])


def clear(moment):
    if row["zero_grad"] == moment:
        optimizer.zero_grad()


for step in range(row["steps"]):
    clear("start")
    is_text = len(shape) == 2
    x = (torch.randint(1000, shape) if is_text else torch.randn(shape, dtype=dtype)).cuda()
    y = torch.randint(10, shape if is_text else shape[:1]).cuda()
    with torch.autocast("cuda", getattr(torch, row["autocast"] or "float16"), enabled=bool(row["autocast"])):
        if package == "transformers":
            output = model(input_ids=x, attention_mask=torch.ones_like(x), labels=y)
            loss = output.loss
        else:
            output = model(x)
            loss = torch.nn.functional.cross_entropy(output.flatten(0, -2), y.flatten())
    if not row["keeps_output"]:
        del output
    clear("before_backward")
    loss.backward()
    if step % row["accumulate"] == 0:
        optimizer.step()
        clear("after_step")
