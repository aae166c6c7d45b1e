"""python describe_machine.py DEVICE OUTCOMES.json"""

import json
import platform
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    device, output = sys.argv[1:]
    machine = {"device": device, "torch": str(torch.__version__), "system": f"{platform.system()} {platform.machine()}"}
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        machine |= {"name": card.name, "capability": [card.major, card.minor], "memory": card.total_memory}
        machine |= {"gpus": torch.cuda.device_count(), "cuda": torch.version.cuda}
        machine |= {"cudnn": torch.backends.cudnn.version()}
    else:
        machine |= {"name": f"macOS {platform.mac_ver()[0]}", "gpus": 1, "memory": torch.mps.recommended_max_memory()}
    Path(output).write_text(json.dumps(machine))
