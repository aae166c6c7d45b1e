"""The simulator finds in each case the fault that it should, and nothing else."""

import pytest
from device_cases import BOTH, cases_for
from device_outcomes import ROOT, outcomes_of
from placement_cases import RULES

pytestmark = pytest.mark.xdist_group("device-cases")


@pytest.mark.parametrize(
    ("device", "case"), [pytest.param(d, case, id=f"{d}: {case.name}") for d in BOTH for case in cases_for(d)]
)
def test_case(device, case):
    seen, fault = outcomes_of(device)[case.name], case.faults[device]
    assert seen["faults"] == ([fault] if fault else [])
    # After a fault the operation runs anyway, so that one run finds them all.
    assert seen["outcome"] == ("raised" if fault == "gap" else "ran"), seen.get("error")


def test_each_placement_rule_is_documented_and_is_tried_both_ways():
    page = (ROOT / "docs" / "devices.md").read_text(encoding="utf-8")
    for name, (accepted, refused) in RULES.items():
        assert f"\n| {name} |" in page and accepted and refused, name
