"""Through the command: what needs a real GPU, what a script is told, and a torch that lacks something."""

import functools
import importlib.util
import os

import pytest
from command import FIXTURES, ROOT, torchdoctor
from expectations import expected_in, found_in

pytestmark = pytest.mark.xdist_group("device-commands")
NEEDS_GPU, SCRIPTS = FIXTURES / "devices" / "needs-gpu", FIXTURES / "devices" / "scripts"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton comes with CUDA builds")


@functools.cache
def unsimulated():
    return torchdoctor("check", *sorted(NEEDS_GPU.glob("*.py")), "--simulate", "--device", "cuda", "--format", "json")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        pytest.param("triton_kernel", "the Triton kernel `double_kernel` needs a real GPU", marks=needs_triton),
        ("inline_extension", "the CUDA extension `fused_relu` needs a real GPU"),
        ("asserts_cuda", "code that takes only CUDA tensors"),
        ("falls_back", "the operator `falls_back::relu` needs a real GPU"),
    ],
)
def test_what_only_a_gpu_can_run_is_neither_a_finding_nor_a_pass(name, reason):
    result = unsimulated()
    (target,) = (target for target in result.json["targets"] if target["file"].endswith(f"{name}.py"))
    assert target["status"] == "partial" and reason in target["reason"]
    assert (result.status, result.json["findings"]) == (2, [])


@pytest.mark.lengthy
def test_a_spawned_worker_is_on_the_same_machine():
    path = SCRIPTS / "spawned_workers.py"
    report = torchdoctor("run", path, "--simulate", "--format", "json").json
    assert found_in(report, path.relative_to(ROOT).as_posix()) == expected_in(path)
    assert report["targets"][0]["status"] == "checked"


def test_a_script_sees_the_card_and_is_told_that_it_ran_eagerly():
    result = torchdoctor("run", SCRIPTS / "asks_the_card.py", "--simulate", "--gpu", "t4")
    assert result.status == 0, result.out
    assert "card: simulated t4" in result.err and "False" in result.err
    assert "`torch.compile` was left out" in result.out


def test_a_probe_that_needs_what_torch_lacks_is_skipped_by_name(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'torchdoctor.worker' in str(sys.orig_argv):\n"
        "    import torch\n"
        "    del torch._C._dispatch_tls_set_dispatch_key_included\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    flags = "--device", "cuda", "--simulate", "--autocast", "float16", "--ignore", "speed", "--format", "json"
    report = torchdoctor("check", FIXTURES / "check/half-overflow/faulty.py", *flags, env=environment).json
    (target,) = report["targets"]
    assert (target["status"], report["findings"]) == ("partial", [])
    assert target["reason"].startswith("float16 could not run")
    assert "lacks `torch._C._dispatch_tls_set_dispatch_key_included`" in target["reason"]


@pytest.mark.parametrize("flags", [("--autocast", "float8"), ("--autocast", "float16", "--device", "cpu")])
def test_an_autocast_that_cannot_be_checked_is_a_usage_error(flags):
    result = torchdoctor("check", FIXTURES / "check/half-overflow/mended.py", *flags)
    assert result.status == 2 and "--autocast" in result.err
