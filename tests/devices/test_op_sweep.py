"""PyTorch's `op_db` on the simulator. `make sweep` runs every sample, and the default suite a few of each operator."""

import functools

import pytest
from device_outcomes import run_script

pytestmark = pytest.mark.xdist_group("op-sweep")
AMOUNTS = [pytest.param("2", marks=pytest.mark.lengthy), pytest.param("all", marks=pytest.mark.slow)]
# Without a GPU to ask, `op_db` assumes one that is too old for bfloat16 products, or for a float16 FFT.
NEEDS_AMPERE = {"addbmm", "baddbmm", "bmm", "matmul", "__rmatmul__", "nn.functional.bilinear"}
# It lists no integers for these, whose samples copy their input or leave it as it is.
NOT_LISTED_FOR_INTEGERS = ("dropout", "nn.functional.embedding", "masked.median")


@functools.cache
def sweep(kind, amount):
    return run_script("op_sweep.py", kind, amount)


def found(kind, amount, *headings):
    return {name: what for heading in headings for name, what in sweep(kind, amount)["found"].get(heading, {}).items()}


@pytest.mark.parametrize("amount", AMOUNTS)
def test_no_false_finding_and_no_misplaced_output_on_cuda(amount):
    assert sweep("cuda", amount)["counts"]["operators"] > 600
    assert found("cuda", amount, "forward", "backward", "misplaced", "raised") == {}


@pytest.mark.parametrize("amount", AMOUNTS)
def test_only_runtime_compilation_and_unpivoted_lu_need_a_gpu(amount):
    assert [name for name in found("cuda", amount, "needs a GPU") if "jiterator" not in name and "lu" not in name] == []


@pytest.mark.parametrize("amount", AMOUNTS)
def test_device_errors_are_caught(amount):
    assert sweep("cuda", amount)["counts"]["device errors"] >= 10
    assert found("cuda", amount, "error missed") == {}


@pytest.mark.parametrize("amount", AMOUNTS)
def test_dtypes_are_those_of_cuda(amount):
    assert found("cuda", amount, "dtype refused") == {}
    passed = [name.split() for name in found("cuda", amount, "dtype let through")]
    assert [(name, dtype) for name, dtype in passed if not _is_excused(name, dtype)] == []


def _is_excused(name, dtype):
    if dtype == "torch.int64":
        return any(word in name for word in NOT_LISTED_FOR_INTEGERS)
    return name in NEEDS_AMPERE if dtype == "torch.bfloat16" else name.startswith("fft.")


@pytest.mark.slow
@pytest.mark.parametrize("amount", AMOUNTS)
def test_what_is_refused_on_mps_is_what_pytorch_expects_to_fail_there(amount):
    refused = found("mps", amount, "forward", "backward")
    assert "linalg.eig" in refused and set(refused) == set(sweep("mps", amount)["doubted on mps"])
    assert found("mps", amount, "misplaced", "raised") == {}
