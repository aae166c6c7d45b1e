"""Every fixture gives exactly the findings that it marks. Each rule's folder has faulty files and mended twins."""

import functools

import pytest
from command import FIXTURES, ROOT, torchdoctor
from expectations import expected_in, found_in, is_variant, quick_flags

from torchdoctor import rules

SILENT = ("leak", "state", "dataflow", "loss", "speed")  # three of the slower tests run these rules' faulty files
FILES = sorted([*(FIXTURES / "check").rglob("*.py"), *(ROOT / "scenarios").rglob("*.py")])
FILES = [path for path in FILES if path.stem != "faulty" or rules.named(path.parent.name).family not in SILENT]
CASES = [
    pytest.param(path, marks=pytest.mark.lengthy if path.parent.name == "sound" else ())
    for path in FILES
    if not is_variant(path)
]
pytestmark = pytest.mark.xdist_group("check-rules")


@functools.cache
def report_with(flags, files):
    """One command for all the files with these flags, so that torch is imported once."""
    return torchdoctor(
        "check", *(file for file in files if quick_flags(file) == flags), "--format", "json", *flags
    ).json


@pytest.fixture(scope="session")
def selected(request):
    return tuple(item.callspec.params["path"] for item in request.session.items if item.originalname == "test_fixture")


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_fixture(path, selected):
    report, file = report_with(quick_flags(path), selected), path.relative_to(ROOT).as_posix()
    targets = [target for target in report["targets"] if target["file"] == file]
    assert found_in(report, file) == expected_in(path), targets
    if not path.stem.startswith(("faulty", "bug")):
        assert {target["status"] for target in targets} == {"checked"}, targets


@pytest.mark.parametrize("rule", [rule.name for rule in rules.every()])
def test_rule_has_a_faulty_fixture_and_a_silent_twin(rule):
    faulty, mended = (list(FIXTURES.glob(f"*/{rule}/{kind}*.py")) for kind in ("faulty", "mended"))
    assert faulty and mended
    assert all(rule in {name for _, _, name in expected_in(path)} for path in faulty)
    assert all(severity == "note" and name != rule for path in mended for _, severity, name in expected_in(path))
