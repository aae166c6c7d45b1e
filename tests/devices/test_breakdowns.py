"""A GPU that is present and gives out. These pretend that there is one, whose start raises what a real one does."""

import pytest
from command import as_a_process, with_site, write_files

from torchdoctor.worker.devices.breakdowns import breakdown_in

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver"
FULL = "CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 has a total capacity of 23.64 GiB"
ASSERTION = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported"
PRESENT = """
from torchdoctor.worker import patches

def pretend(devices):
    import torch

    def start():
        raise RuntimeError({text!r})

    patches.replace(torch.cuda, is_available=lambda: True, _lazy_init=start)

patches.when_imported("torchdoctor.worker.devices", pretend)
"""
SCRIPT = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x){}

model = Net().cuda()
model(torch.randn(3, 4).cuda()).sum().backward()
"""


@pytest.mark.parametrize(
    "text, cause",
    [
        (OLD_DRIVER, "unusable"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "unusable"),
        ("CUDA error: no kernel image is available for execution on the device", "unusable"),
        (FULL, "full"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "full"),
        ("MPS backend out of memory (MPS allocated: 0 bytes, other allocations: 0 bytes)", "full"),
        (ASSERTION, "assertion"),
        ("Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!", None),
    ],
)
def test_the_cause_is_read_from_the_error(text, cause):
    assert getattr(breakdown_in(RuntimeError(text), "cuda"), "cause", None) == cause


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "command, text, ending, status, said",
    [
        ("check", OLD_DRIVER, " + torch.ones(4)", 1, "cannot be used (The NVIDIA driver on your system is too old"),
        ("run", FULL, "", 0, "ran out of memory (CUDA out of memory), so it was simulated"),
        ("check", ASSERTION, "", 2, "failed an assertion"),
    ],
    ids=["old", "full", "assertion"],
)
def test_the_job_is_done_again_by_simulation(command, text, ending, status, said, tmp_path):
    write_files(tmp_path, {"model.py": SCRIPT.format(ending)})
    env = with_site(tmp_path, PRESENT.format(text=text))
    result = as_a_process(command, "model.py", "--format", "json", cwd=tmp_path, env=env)
    (target,) = result.json["targets"]
    assert result.status == status and said in " ".join(target["notes"]), target
    assert all(each["simulated"] for each in target["devices"] if each["device"] == "cuda")
    assert [found["rule"] for found in result.json["findings"]] == ["device-mismatch"] * (status == 1)
    assert all(each["outcome"] == "passed" for each in target["devices"] if each["device"] == "cpu")


@pytest.mark.lengthy
def test_env_says_why(tmp_path):
    result = as_a_process("env", env=with_site(tmp_path, PRESENT.format(text=OLD_DRIVER)))
    assert "simulated: the real cuda device cannot be used (The NVIDIA driver" in result.out
