"""Describe this machine as torch sees it."""

import torch

from torchdoctor.records.job import DEVICES, Job
from torchdoctor.records.progress import Hardware
from torchdoctor.worker import channel, devices, guards
from torchdoctor.worker.devices import breakdowns


def describe(_: Job) -> None:
    trials = {kind: breakdowns.trial(kind) for kind in DEVICES if devices.is_present(kind)}
    real, failures = tuple(kind for kind in trials if not trials[kind]), tuple(filter(None, trials.values()))
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "MPS" if torch.backends.mps.is_built() else "CPU"
    mps_memory = torch.mps.recommended_max_memory() if "mps" in real else None
    is_guarded = guards.native_writes_are_stopped()
    channel.send(Hardware(str(torch.__version__), build, real, mps_memory, is_guarded, failures))
