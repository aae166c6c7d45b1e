"""Describe this machine as torch sees it."""

import torch

from torchdoctor.records.job import DEVICES, Job
from torchdoctor.records.progress import Hardware
from torchdoctor.worker import channel, devices, guards


def describe(_: Job) -> None:
    real = tuple(filter(devices.is_present, DEVICES))
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "MPS" if torch.backends.mps.is_built() else "CPU"
    mps_memory = torch.mps.recommended_max_memory() if "mps" in real else None
    channel.send(Hardware(str(torch.__version__), build, real, mps_memory, guards.native_writes_are_stopped()))
