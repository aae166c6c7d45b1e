"""Real accelerators. What they raise is tried here from its text; the rest skips without the hardware."""

import pytest
import torch
from command import FIXTURES, ROOT, torchdoctor
from expectations import expected_in, found_in

from torchdoctor.records.device import Mismatch
from torchdoctor.worker import channel
from torchdoctor.worker.devices import limits, real_errors, violations
from torchdoctor.worker.tracing.events import Call, Origin
from torchdoctor.worker.tracing.storages import facts

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
REAL = [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


def complain(text, *placed):
    tensors = tuple(torch.ones(shape) for shape, _ in placed)
    for tensor, (_, device) in zip(tensors, placed, strict=True):
        facts(tensor).device = device
    error = RuntimeError(text)
    violations.forget()
    with channel.held_back() as seen:
        real_errors.RealErrors().failed(
            Call(torch.add, "add", tensors, {}, Origin("add", None, True, None), True), error
        )
    return seen, limits.reason_for(error)


@pytest.mark.parametrize(
    "text",
    [
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!",
        "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same",
        "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
        "Input and hidden tensors are not at the same device, found input tensor at cuda:0 and hidden tensor at cpu",
        "Placeholder storage has not been allocated on MPS device!",
    ],
)
def test_a_mismatch_names_the_tensor_that_was_left_behind(text):
    (seen,), reason = complain(text, ((2,), "cuda:0"), ((), "cpu"), ((3,), "cpu"))
    assert isinstance(seen, Mismatch) and (seen.stray.device, seen.stray.shape) == ("cpu", (3,))
    assert (reason.code, reason.detail) == ("device-refused", "add")


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.", "needs-cpu"),
        ("'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor", "needs-cpu"),
        ("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.", "float64"),
        ("The operator 'aten::linalg_eig' is not currently implemented for the MPS device.", "missing-kernel"),
        ("cudnn RNN backward can only be called in training mode", "cudnn-eval"),
        ("Expected a 'cuda' device type for generator but found 'cpu'", "unsupported"),
        ("\"addmm_cuda\" not implemented for 'Long'", "unsupported"),
    ],
)
def test_a_refusal_is_of_the_kind_that_the_simulator_reports(text, kind):
    (seen,), reason = complain(text, ((2,), "cuda:0"))
    assert seen.kind == kind and reason


@pytest.mark.parametrize(
    "text",
    [
        "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
        "Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be the same",
    ],
)
def test_other_errors_stay_the_models_own(text):
    assert complain(text, ((2,), "cuda:0"), ((2,), "cuda:0")) == ([], None)


@pytest.mark.parametrize("device", REAL)
def test_a_sound_model_passes_on_hardware_and_agrees_with_the_cpu(device):
    result = torchdoctor("check", FIXTURES / "devices/device-disagreement/mended_layers.py", "--device", device)
    text = " ".join(result.out.split())
    assert result.status == 0, result.out
    assert f"{device} (real) passed" in text and "agree with those on cpu" in text and "measured on" in text


@needs_cuda
@pytest.mark.parametrize(
    "rule", ["device-mismatch", "needs-cpu", "gpu-unsupported", "half-overflow", "half-unsupported"]
)
def test_hardware_gives_the_simulators_findings(rule):
    path = FIXTURES / "check" / rule / "faulty.py"
    report = torchdoctor("check", path, "--format", "json").json
    assert found_in(report, path.relative_to(ROOT).as_posix()) == expected_in(path)
