"""Each rule's mended script is silent. `test_names.py` runs the faulty ones, the variants and `sound/`."""

import pytest
from command import FIXTURES
from expectations import expected_in, is_variant
from watched import findings_in, job_for, reason_of, remarks_of, reports_of

FILES = sorted(
    path for path in (FIXTURES / "run").rglob("*.py") if not is_variant(path) and path.parent.name != "sound"
)
FILES = [path for path in FILES if path.stem != "faulty"]
pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("run-rules")]


@pytest.fixture(scope="module")
def reports(request):
    paths = [item.callspec.params["path"] for item in request.session.items if item.originalname == "test_script"]
    return dict(zip(paths, reports_of([job_for(path) for path in paths]), strict=True))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_script(path, reports):
    (target,) = reports[path].targets
    assert findings_in(reports[path]) == expected_in(path), reason_of(target)
    assert "could not" not in reason_of(target) + remarks_of(target)
    assert path.stem.startswith("faulty") or target.status == "checked", reason_of(target)
