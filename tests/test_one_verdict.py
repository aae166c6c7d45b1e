"""A fault in a model gets the same rule, line and severity from `check` and from `run`."""

import pytest
from command import FIXTURES, ROOT, torchdoctor
from expectations import flags_of
from watched import findings_in, job_for, reason_of, remarks_of, reports_of

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("one-verdict")]
# No fault of a model that trains on cuda, or one that ends `check` before it has said what it ran.
_APART = (
    "sound",
    "unused-suppression",
    "fatal-signal",
    "oversized-tensor",
    "non-finite-input",
    "mps-float64",
    "mps-unsupported",
)
FILES = [
    path
    for path in sorted((FIXTURES / "check").glob("*/*.py"))
    if path.parent.name not in _APART and not flags_of(path) and path.stem == "faulty"
]
LOOP = """
import torch
from torch.utils.data import DataLoader
from torchdoctor.worker.providers import flags
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.step import random_projection
torch.manual_seed(0)
namespace, passthrough = flags.SimpleNamespace, flags.Passthrough
trained = {construction}.cuda()
optimizer = torch.optim.SGD([*trained.parameters()] or [torch.zeros(1, requires_grad=True)], lr=1e-5)
given = Inputs.of(trained, get_inputs(), {{}}) if "get_inputs" in dir() else flags.inputs(trained, {inputs!r})
for _ in DataLoader(range(6 * len(given.lead)), batch_size=len(given.lead)):
    optimizer.zero_grad()
    batch = given.changed(lambda _, tensor: tensor.cuda() if tensor.dim() > 1 else tensor)
    random_projection(batch.call(trained)).backward()
    optimizer.step()
"""


def script_for(path, target):
    """The fixture, then a plain loop over the model and inputs that `check` used."""
    given = {"init": {"values": [], "source": "defaults"}} | {each["what"]: each for each in target["given"]}
    init = ", ".join(given["init"]["values"])
    construction = init if given["init"]["source"] == "file" else f"{target['name']}({init})"
    return path.read_text(encoding="utf-8") + LOOP.format(construction=construction, inputs=given["input"]["values"])


def unweakened(finding):
    is_softened = "seen with guessed arguments or inputs" in finding["notes"]
    return finding["line"], "error" if is_softened else finding["severity"], finding["rule"]


@pytest.fixture(scope="module")
def verdicts(request, tmp_path_factory):
    paths = [
        item.callspec.params["path"] for item in request.session.items if item.originalname == "test_both_commands"
    ]
    report, folder = (
        torchdoctor("check", *paths, "--device", "cuda", "--format", "json").json,
        tmp_path_factory.mktemp("both"),
    )
    checked, jobs = [], []
    for number, path in enumerate(paths):
        file = path.relative_to(ROOT).as_posix()
        target = next(target for target in report["targets"] if target["file"] == file)
        mine = (found for found in report["findings"] if (found["file"], found["target"]) == (file, target["name"]))
        checked.append(sorted(unweakened(found) for found in mine if found["family"] != "speed"))
        (script := folder / f"script{number}.py").write_text(script_for(path, target), encoding="utf-8")
        jobs.append(job_for(script))
    return dict(zip(paths, zip(checked, reports_of(jobs), strict=True), strict=True))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_both_commands(path, verdicts):
    checked, watched = verdicts[path]
    assert findings_in(watched) == checked, reason_of(watched.targets[0]) + remarks_of(watched.targets[0])
