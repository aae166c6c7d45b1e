"""The simulator finds in each case the fault that it should, and nothing else."""

import pytest
from device_cases import BOTH, cases_for
from device_outcomes import outcomes_of

pytestmark = pytest.mark.xdist_group("device-cases")


@pytest.mark.parametrize(
    ("device", "case"), [pytest.param(d, case, id=f"{d}: {case.name}") for d in BOTH for case in cases_for(d)]
)
def test_case(device, case):
    seen, fault = outcomes_of(device)[case.name], case.faults[device]
    assert seen["faults"] == ([fault] if fault else [])
    # After a fault the operation runs anyway, so that one run finds them all.
    assert seen["outcome"] == ("raised" if fault == "gap" else "ran"), seen.get("error")
