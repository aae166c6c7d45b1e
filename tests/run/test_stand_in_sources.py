"""Each script trains with no data, and gets stand-ins on the lines that it marks and on no others."""

import re
import shutil

import pytest
from command import FIXTURES
from watched import findings_in, job_for, reason_of, reports_of

FOLDER = FIXTURES / "stand_ins"
MARKS = {"sources": pytest.mark.lengthy, "libraries": pytest.mark.slow}  # the second is for `make trainers`
CASES = [pytest.param(path, marks=MARKS[path.parent.name], id=path.stem) for path in sorted(FOLDER.glob("*/*.py"))]
pytestmark = pytest.mark.xdist_group("stand-ins")


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    paths = [item.callspec.params["path"] for item in request.session.items if item.originalname == "test_source"]
    folders = {path: tmp_path_factory.mktemp(path.stem) for path in paths}
    for path, folder in folders.items():
        shutil.copy(path, folder / "main.py")
        shutil.copy(FOLDER / "training.py", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # with no cache of weights or data in it
        jobs = [job_for(folder / "main.py", folder=str(folder), stand_in=True) for folder in folders.values()]
        return {path: (report, folders[path]) for path, report in zip(paths, reports_of(jobs), strict=True)}


@pytest.mark.parametrize("path", CASES)
def test_source(path, runs):
    report, folder = runs[path]
    (target,) = report.targets
    assert (target.status, findings_in(report)) == ("checked", []), reason_of(target)
    assert len(target.run.steps) >= 3 and target.run.steps[0].kind == "update"
    lines = enumerate(path.read_text().splitlines(), 1)
    marked = {number: mark[1] for number, line in lines if (mark := re.search("# stand-in: (.*)", line))}
    given = [(each.at.line, each.gave) for each in target.stand_ins]
    assert {line for line, _ in given} == marked.keys(), given
    for line, form in marked.items():
        assert any(at == line and form in gave for at, gave in given), given
    assert sorted(file.name for file in folder.iterdir()) == ["main.py", "training.py"]
