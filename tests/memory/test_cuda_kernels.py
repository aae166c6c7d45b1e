"""The imitated kernels keep for backward what torch's source says that CUDA's do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

MIB = 1 << 20
SCORES = 2 * 4 * 2048 * 2048 * 4  # attention's whole matrix, in float32
pytestmark = pytest.mark.xdist_group("memory-kernels")


@pytest.fixture(scope="module")
def cases():
    return json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("kernel_cases.py")]))


def test_dropout_keeps_a_boolean_mask(cases):
    assert cases["dropout"]["kept"] == 4 * MIB + MIB


def test_rms_norm_keeps_one_scale_for_each_row(cases):
    assert cases["rms_norm"]["kept"] == 4 * MIB + 4 * 1024


@pytest.mark.parametrize(("case", "output"), [("flash", 2 * MIB), ("efficient", 4 * MIB), ("grouped flash", 2 * MIB)])
def test_fused_attention_keeps_its_output_and_row_statistics(cases, case, output):
    assert cases[case]["kept"] == output + 2 * 4 * 2048 * 4
    assert cases[case]["peak"] < SCORES / 4


@pytest.mark.parametrize("case", ["grouped float32", "bfloat16 before Ampere"])
def test_attention_that_no_fused_kernel_takes_keeps_its_scores(cases, case):
    assert cases[case]["kept"] > SCORES


def test_an_rnn_keeps_its_reserve_and_says_that_it_is_unsure(cases):
    steps = sum(range(69, 101))
    assert cases["lstm"]["shape"] == [steps, 512]
    assert cases["lstm"]["kept"] == pytest.approx(steps * 512 * 4 * 12, rel=0.02)
    assert "RNNs" in cases["lstm"]["assumed"][0][0]


def test_only_a_channels_first_convolution_needs_transposes(cases):
    assert cases["channels first"]["peak"] - cases["channels last"]["peak"] == pytest.approx(16 * MIB, rel=0.01)


def test_a_mask_with_values_gives_the_exact_size(cases):
    assert (cases["known mask"]["shape"], cases["known mask"]["assumed"]) == ([10, 1024], [])


@pytest.mark.parametrize(
    ("case", "words", "open_ended"),
    [("unknown mask", "at its largest", False), ("branch", "another branch", False), ("size", "may be a size", True)],
)
def test_each_guess_is_reported_at_its_line(cases, case, words, open_ended):
    ((text, unknown),) = cases[case]["assumed"]
    assert (words in text, "kernel_cases.py:" in text, unknown) == (True, True, open_ended)


def test_small_tensors_keep_their_values(cases):
    assert cases["values"] == [True, True, True]
