"""What is said of stand-ins, what they may and may not prove, and what is said when none will do."""

import shutil

import numpy as np
import pytest
from command import FIXTURES, torchdoctor, write_files
from watched import findings_in, job_for, reason_of, remarks_of, reports_of

pytestmark = pytest.mark.lengthy
HEAD = """\
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import train
def fit(features, model=None):
    features = torch.from_numpy(features).float()
    train(model or nn.Linear(4, 4), DataLoader(TensorDataset(features, features), 8), nn.MSELoss())
"""
HYDRA = "import hydra\n@hydra.main(version_base=None)\ndef main(cfg):\n    {}\nmain()\n"
SCRIPTS = {
    "missing": 'fit(np.load("absent.npy"))',
    "present": 'fit(np.load("present.npy"))',
    "fallback": 'try:\n    data = np.load("cache.npy")\nexcept OSError:\n    data = np.load("present.npy")\nfit(data)',
    "own_crash": 'import glob, os\nif glob.glob("saved/*.pt") or os.path.exists("last.pt"):\n    print("resume")\n'
    'fit(np.load("present.npy")[:, 1 // 0])',
    "late_crash": 'import glob\nmore = glob.glob("more/*.npy")\nfit(np.load("present.npy"))\n{}["best"]',
    "early_crash": 'import glob\nmore = glob.glob("more/*.npy")\n{}["best"]',
    "nan_from_values": 'fit(np.log(np.load("absent.npy") - 0.5))',
    "nan_in_own_data": 'fit(np.log(np.load("present.npy") - 0.5))\nnp.load("absent.npy")',
    "misfit": 'data = np.load("absent.npy")\nassert data[0, 0] == 1234.5, "wrong header"\nfit(data)',
    "fault_behind": 'data = np.load("absent.npy")\nfit(np.no_such_function(data))',
    "removed": 'assert not hasattr(np, "float")\ndata = np.load("absent.npy").astype(np.float)\n'
    "iter(DataLoader([1])).next()\ntorch.ones(2).sum().data[0]\nfit(data)",
    "own_datasets": 'import datasets\nfit(datasets.load_dataset("present.npy"))',
    "empty_loader": 'import glob\nfiles = glob.glob("parts/*.npy")[:3]\n'
    "fit(np.concatenate([np.load(f) for f in files]))",
    "lfs": 'fit(np.load("pointer.npy"))',
    "settings": 'import yaml\nyaml.safe_load(open("config.yaml"))',
    "argument": 'import argparse\np = argparse.ArgumentParser()\np.add_argument("--depth", type=int, required=True)\n'
    'p.add_argument("--data-dir", required=True)\np.parse_args()',
    "click": 'import click\n@click.command()\n@click.option("--depth", required=True)\ndef main(depth): ...\nmain()',
    "hydra_crash": HYDRA.format('fit(np.load("present.npy"), nn.Linear(5, 4))'),
    "hydra_missing": HYDRA.format('fit(np.load("absent.npy"))'),
}


def project(folder, script):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    write_files(
        folder,
        {"main.py": HEAD + script, "pointer.npy": pointer, "datasets.py": "from numpy import load as load_dataset"},
    )
    shutil.copy(FIXTURES / "stand_ins" / "training.py", folder)
    np.save(folder / "present.npy", np.random.default_rng(0).random((16, 4)))
    return folder


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folders = {name: project(tmp_path_factory.mktemp(name), script) for name, script in SCRIPTS.items()}
    jobs = {name: job_for(f / "main.py", folder=str(f), stand_in=True) for name, f in folders.items()}
    for name in "missing", "empty_loader", "hydra_missing":
        jobs[f"refused {name}"] = job_for(folders[name] / "main.py", folder=str(folders[name]), stand_in=False)
    return dict(zip(jobs, reports_of(list(jobs.values())), strict=True))


def outcome(report):
    (target,) = report.targets
    return target.status, [rule for _, _, rule in findings_in(report)], [each.what for each in target.stand_ins]


@pytest.mark.xdist_group("stand-in-outcomes")
@pytest.mark.parametrize(
    ("name", "status", "rules", "stand_ins", "reason"),
    [
        ("missing", "checked", [], ["absent.npy"], ""),
        ("present", "checked", [], [], ""),
        ("fallback", "checked", [], [], ""),
        ("own_crash", "partial", ["exception"], [], "ZeroDivisionError"),
        ("late_crash", "partial", ["exception"], [], "KeyError"),
        ("early_crash", "partial", ["exception"], [], "KeyError"),
        ("nan_from_values", "checked", [], ["absent.npy"], ""),
        ("nan_in_own_data", "checked", ["non-finite-input"], ["absent.npy"], ""),
        ("misfit", "not_checked", [], ["absent.npy"], "main.py:9: wrong header ("),
        ("fault_behind", "partial", ["exception"], ["absent.npy"], "AttributeError"),
        ("own_datasets", "checked", [], [], ""),
        ("empty_loader", "checked", [], ["parts/*.npy", "parts/0.npy"], ""),
        ("lfs", "checked", [], ["pointer.npy"], ""),
        ("settings", "not_checked", [], [], "config.yaml` at"),
        ("argument", "not_checked", [], [], "the following arguments are required: --depth"),
        ("click", "not_checked", [], [], "Missing option '--depth'"),
        ("hydra_crash", "partial", ["exception"], [], "RuntimeError"),
        ("hydra_missing", "checked", [], ["absent.npy"], ""),
        ("refused missing", "not_checked", [], [], "needs `absent.npy` at"),
        ("refused empty_loader", "not_checked", [], [], "needs `parts/*.npy` at"),
        ("refused hydra_missing", "not_checked", [], [], "FileNotFoundError"),
    ],
)
def test_outcome(name, status, rules, stand_ins, reason, reports):
    said = reason_of(reports[name].targets[0])
    assert outcome(reports[name]) == (status, rules, stand_ins), said
    assert reason in said and "--data-dir" not in said


@pytest.mark.xdist_group("stand-in-outcomes")
def test_what_a_library_has_removed_is_a_finding_and_hides_nothing_after_it(reports):
    assert findings_in(reports["removed"]) == [(line, "error", "exception") for line in (9, 10, 11)]
    assert reports["removed"].targets[0].run.validations


@pytest.mark.xdist_group("stand-in-outcomes")
def test_the_run_goes_on_to_validation_and_a_save_and_says_what_it_did_not_judge(reports):
    (target,) = reports["missing"].targets
    assert target.run.validations and [path.endswith("last.pt") for path in target.run.writes] == [True]
    assert "not judged" in remarks_of(target) and "non-finite" in remarks_of(target)
    assert "not judged" not in remarks_of(reports["present"].targets[0])


@pytest.mark.parametrize(
    ("flags", "setting", "status", "exit_status"),
    [
        ([], "", "partial", 2),
        (["--stand-in", "--allow-writes"], "", "checked", 0),
        ([], "stand-in = true", "checked", 0),
        (["--no-stand-in"], "stand-in = true", "not_checked", 2),
    ],
)
def test_the_flag_and_the_setting(flags, setting, status, exit_status, tmp_path):
    write_files(project(tmp_path, SCRIPTS["missing"]), {"pyproject.toml": f"[tool.torchdoctor]\n{setting}\n"})
    before = sorted(tmp_path.rglob("*"))
    result = torchdoctor("run", "main.py", "--format", "json", "--report", "html=../out.html", *flags, cwd=tmp_path)
    (target,) = result.json["targets"]
    assert (target["status"], result.status) == (status, exit_status)
    listed = [{"what": "absent.npy", "file": "main.py", "line": 8, "gave": "f32[211,4]"}] * (status != "not_checked")
    assert target["stand_ins"] == listed
    assert ("f32[211,4]" in (tmp_path.parent / "out.html").read_text()) == bool(listed)
    assert status != "partial" or "--stand-in" in target["reason"]
    assert sorted(tmp_path.rglob("*")) == before


PICTURES = """
from PIL import Image
class Pictures(torch.utils.data.Dataset):
    def __len__(self): return 4096
    def __getitem__(self, index):
        return torch.tensor(np.array(Image.open(f"{{index}}.png"){})).permute(2, 0, 1) / 255, 0
model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
train(model, DataLoader(Pictures(), 16))
"""


@pytest.mark.parametrize(
    ("resize", "flags", "fits", "exit_status"),
    [(".resize((64, 64))", [], False, 1), ("", ["--stand-in"], None, 2)],
)
def test_a_plan_has_the_real_batch_and_a_verdict_only_if_no_guess_sets_its_peak(
    resize, flags, fits, exit_status, tmp_path
):
    project(tmp_path, PICTURES.format(resize))
    result = torchdoctor(
        "memplan", "--run", "main.py", "--gpu-memory", "1MiB", "--format", "json", *flags, cwd=tmp_path
    )
    (plan,) = result.json["plans"]
    assert (plan["batch"], plan["fits"], result.status) == (16, fits, exit_status)
    assert plan["peak_allocated_bytes"] > 16 * 64 * 64 * 64 * 4 and plan["stand_ins"][0]["gave"].startswith(
        "RGB images"
    )


@pytest.mark.parametrize(("flags", "exit_status"), [([], 2), (["--stand-in"], 0)])
def test_a_plan_on_stand_ins_must_be_accepted(flags, exit_status, tmp_path):
    result = torchdoctor("memplan", "--run", "main.py", *flags, cwd=project(tmp_path, SCRIPTS["missing"]))
    assert result.status == exit_status and "(on stand-ins)" in result.out
