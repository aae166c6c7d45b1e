"""No name and no comment changes a verdict: every fixture, reworded, gives the findings that it marks."""

import pytest
from command import FIXTURES, ROOT, torchdoctor
from expectations import expected_in, found_in, quick_flags
from renaming import renamed
from watched import findings_in, job_for, reason_of, remarks_of, reports_of

pytestmark = pytest.mark.lengthy
# A name could hide a fault, or weaken it. The plain twins have nothing to hide, and `sound/` tests the guessing,
# which names may help.
MODELS = sorted(
    path
    for path in (*(FIXTURES / "check").rglob("*.py"), *(ROOT / "scenarios").rglob("*.py"))
    if path.stem != "mended" and path.parent.name != "sound"
)
SCRIPTS = sorted(path for path in (FIXTURES / "run").rglob("*.py") if path.stem != "mended")
# These compute exactly what a correct sequence-first model does. Only a name says which axis of the data is the batch.
BY_A_NAME = {"attention/bug", "sequence-first/faulty_named_length"}


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def expected(path):
    marks = expected_in(path)
    return [(line, "note", rule) for line, _, rule in marks] if name_of(path) in BY_A_NAME else marks


def reworded(request, test, folder):
    """A copy of each fixture that is selected."""
    paths = [item.callspec.params["path"] for item in request.session.items if item.originalname == test]
    for path in paths:
        (folder / path.parent.name).mkdir(exist_ok=True)
        (folder / f"{name_of(path)}.py").write_text(renamed(path.read_text(encoding="utf-8")), encoding="utf-8")
    return paths


@pytest.fixture(scope="module")
def checked(request, tmp_path_factory):
    paths = reworded(request, "test_check", folder := tmp_path_factory.mktemp("models"))
    reports = {}
    for flags in set(map(quick_flags, paths)):
        files = [f"{name_of(path)}.py" for path in paths if quick_flags(path) == flags]
        reports[flags] = torchdoctor("check", *files, "--format", "json", *flags, cwd=folder).json
    return reports


@pytest.fixture(scope="module")
def watched(request, tmp_path_factory):
    paths = reworded(request, "test_run", folder := tmp_path_factory.mktemp("scripts"))
    return dict(zip(paths, reports_of([job_for(folder / f"{name_of(path)}.py") for path in paths]), strict=True))


@pytest.mark.xdist_group("reworded-models")
@pytest.mark.parametrize("path", [path for path in MODELS if path.parent.name != "memory-growth"], ids=name_of)
def test_check(path, checked):
    """A baseline knows a model by its name, so `memory-growth` is left out."""
    report, file = checked[quick_flags(path)], f"{name_of(path)}.py"
    targets = [(target["status"], target["reason"]) for target in report["targets"] if target["file"] == file]
    assert found_in(report, file) == expected(path), targets
    assert not path.stem.startswith("mended") or {status for status, _ in targets} == {"checked"}, targets


@pytest.mark.xdist_group("reworded-scripts")
@pytest.mark.parametrize("path", SCRIPTS, ids=name_of)
def test_run(path, watched):
    (target,) = watched[path].targets
    assert findings_in(watched[path]) == expected(path), reason_of(target)
    assert "could not" not in reason_of(target) + remarks_of(target)
    assert path.stem.startswith("faulty") or target.status == "checked"
