"""A dtype, device, size, optimizer or card means what its writer meant, as torch or its libraries spell it."""

import pytest
from command import as_a_process, write_files

from torchdoctor.config import values
from torchdoctor.planning import cards, scenarios
from torchdoctor.records.common import UsageError
from torchdoctor.records.inputs import parse_input
from torchdoctor.records.scenario import Scenario
from torchdoctor.records.units import parse_size
from torchdoctor.source import environment

INPUTS = {
    "f32[2,8]": "float32[2,8] torch.float32[2,8] fp32[2,8] F32[2,8] 2x8 2×8 float[2x8] torch.Size([2,8]) randn(2,8)",
    "i64[2,8]": "long[2,8] torch.int64[2,8] torch.LongTensor(2,8)",
    "x=bf16[2,3,4]": "x=torch.bfloat16[2,3,4] x=BF16[2X3X4]",
    "size='2x8'": "size='2x8'",
    "n=16": "n=0x10",
}
CARDS = {
    "NVIDIA A100-SXM4-80GB": "a100-80gb",
    "A100 40GB PCIe": "a100-40gb",
    "NVIDIA H100 80GB HBM3": "h100",
    "Tesla P100-PCIE-16GB": "p100",
    "NVIDIA RTX 6000 Ada Generation": "rtx6000ada",
    "RTX 4090 24GB": "rtx4090",
}


@pytest.mark.parametrize("meant", INPUTS)
def test_inputs(meant):
    assert {str(parse_input(text)) for text in INPUTS[meant].split()} == {meant}


def test_devices_sizes_and_cards():
    assert values.devices(["CPU, cuda:0", "GPU", "mps:0"]) == ("cpu", "cuda", "mps")
    assert values.autocast("torch.half", ("cuda",)) == "float16"
    assert {parse_size(text) for text in ("24 GB", "24g", "2.4e10", "24_000_000_000", "24,000MB")} == {24 * 10**9}
    assert {name: cards.named(name).name for name in CARDS} == CARDS


def test_what_a_plan_is_asked():
    spelt = Scenario(dtype="torch.bfloat16", autocast="bf16-mixed", optimizer="bnb.optim.AdamW8bit", gpus=2)
    spelt = Scenario(**vars(spelt) | {"strategy": "deepspeed_stage_3", "quantize": "4-bit"})
    found = scenarios.checked(spelt, "cuda").flags()
    assert found.split()[1::2] == ["bfloat16", "bfloat16", "adamw-8bit", "2", "zero3", "nf4"]


@pytest.mark.parametrize(
    "read, text",
    [(parse_input, "real[2]"), (parse_size, "2,5GB"), (cards.named, "RTX 3060 6GB"), (values.devices, "tpu")],
)
def test_what_means_something_else_is_refused(read, text):
    with pytest.raises(UsageError):
        read(text)


@pytest.mark.lengthy
def test_a_variable_that_is_set_before_torch_is_imported_takes_effect(tmp_path):
    script = """
        import os
        os.environ["OMP_NUM_THREADS"] = "2"
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        if os.sep == "?":
            os.environ["TORCH_HOME"] = "elsewhere"
        import torch
        os.environ["PYTORCH_JIT"] = "0"
        print("threads:", torch.get_num_threads())
    """
    write_files(tmp_path, {"train.py": script})
    assert environment.set_before_torch(str(tmp_path / "train.py")) == (("OMP_NUM_THREADS", "2"),)
    assert "threads: 2" in as_a_process("run", "train.py", cwd=tmp_path).err
