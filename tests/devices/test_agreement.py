"""The comparison of a real device with the CPU, tried with the CPU at two precisions."""

import ast
import functools

import pytest
from command import FIXTURES
from device_outcomes import run_script
from expectations import expected_in

FOLDER = FIXTURES / "devices" / "device-disagreement"
FILES = sorted(FOLDER.glob("*.py"))
pytestmark = pytest.mark.xdist_group("agreement")


def target_in(path):
    return f"{path}:{next(node.name for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef))}"


@functools.cache
def compared():
    outcomes = run_script("two_precisions.py", after=[target_in(path) for path in FILES])
    return {path.stem: outcomes[target_in(path)] for path in FILES}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_first_operation_to_differ_is_named(path):
    assert [tuple(finding[:3]) for finding in compared()[path.stem]["findings"]] == expected_in(path)


def test_a_difference_in_gradients_alone_blames_a_backward():
    assert compared()["faulty_backward"]["findings"][0][3].startswith("the backward of `sigmoid` differs")


@pytest.mark.parametrize(("name", "text"), [("mended_layers", "agree with"), ("mended_random", "was not compared")])
def test_it_says_what_came_of_a_comparison_without_a_finding(name, text):
    assert text in compared()[name]["said"][0]
