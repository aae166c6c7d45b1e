"""The action, the workflow, the GitLab job and the pre-commit hook. The slow tests use the real tools."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import typer
import yaml
from command import ROOT
from projects import write

from torchdoctor.cli import application
from torchdoctor.config import scaffold

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
GITLAB = ROOT / "examples" / "gitlab-ci.yml"
SOUND = """\
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x))
"""
FAULTY = SOUND.replace("self.body(x)", "self.body(x).data")
SCRIPT = """\
import torch
from model import Net

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""


def shell(*words, status=0, **keywords):
    done = subprocess.run(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **keywords
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_step(step, inputs, status=0, environment=os.environ):
    """As the runner runs a step of a composite action."""
    given = {name: spec["default"] for name, spec in ACTION["inputs"].items()} | inputs
    variables = {name: given[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]] for name, value in step["env"].items()}
    bash = "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]
    return shell(*bash, status=status, env={**environment, **variables})


def snapshot(folder):
    """A repository of the working tree as it is now, committed or not."""
    names = shell("git", "ls-files", "-co", "--exclude-standard", "-z", cwd=ROOT).strip("\0").split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    commit(folder)
    return folder


def commit(folder):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for words in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "all"]:
        shell("git", *words, cwd=folder)


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_the_actions_inputs_reach_the_command_as_data(project):
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])
    python = project / "a python"
    python.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\nexit 1\n")
    python.chmod(0o755)
    odd = '$(touch made) `touch made` "; touch made; * \\n'
    inputs = {"python": str(python), "targets": f"a b.py\r\n\n  {odd}\n", "gpu": odd, "arguments": "--input=f32[8,3]"}
    words = run_step(ACTION["runs"]["steps"][-1], inputs, status=1).splitlines()
    assert words == ["-m", "torchdoctor", "check", "--format=github", f"--gpu={odd}", "a b.py", odd, "--input=f32[8,3]"]
    assert not (project / "made").exists()


def test_the_gitlab_job_declares_the_files_that_it_writes():
    job = yaml.safe_load(GITLAB.read_text())["torchdoctor"]
    _, name, *words = shlex.split(job["script"][-1])
    asked = typer.main.get_command(application()).commands[name].make_context(name, words).params["reports"]
    reports, (page,) = job["artifacts"]["reports"], job["artifacts"]["paths"]
    assert set(asked) == {f"gitlab={reports['codequality']}", f"junit={reports['junit']}", f"html={page}"}


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "https://me:secret@localhost/td.git", "vcs_info": {"commit_id": "abc"}},
            "git+https://localhost/td.git@abc",
        ),
        ({"url": "file:///home/me/td", "vcs_info": {"commit_id": "abc"}}, "${{ vars.TORCHDOCTOR_SOURCE }}"),
    ],
)
def test_the_workflow_installs_what_was_installed_here(project, monkeypatch, origin, source):
    write("site/torchdoctor-0.dist-info/METADATA", "Name: torchdoctor\nVersion: 0\n")
    write("site/torchdoctor-0.dist-info/direct_url.json", json.dumps(origin))
    write("vision/requirements.txt", "torch\n")
    monkeypatch.syspath_prepend(project / "site")
    job = yaml.safe_load(scaffold.workflow(project / "vision"))["jobs"]["check"]
    assert job["defaults"]["run"]["working-directory"] == "vision"
    assert job["steps"][2]["run"] == "pip install -r requirements.txt"
    assert job["steps"][3]["env"] == {"TORCHDOCTOR_SOURCE": source}


@pytest.mark.slow
def test_actionlint(project):
    """actionlint reads an action's metadata through a workflow that uses it, and its steps only in a workflow."""
    assert shutil.which("shellcheck"), "without it, actionlint passes over the scripts in silence"
    shutil.copy(ROOT / "action.yml", project)
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    steps = [{"uses": "./", "with": dict.fromkeys(inputs, "x")}, *ACTION["runs"]["steps"]]
    caller = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": {"runs-on": "ubuntu-latest", "steps": steps}}}
    write(".github/workflows/action.yml", yaml.safe_dump(caller))
    write(scaffold.WORKFLOW, scaffold.workflow(project))
    shutil.copy(ROOT / ".github/workflows/systems.yml", ".github/workflows")
    shell("actionlint")
    validate = sys.executable, "-m", "check_jsonschema", "--builtin-schema"
    shell(*validate, "vendor.github-actions", "action.yml")
    shell(*validate, "vendor.gitlab-ci", GITLAB)
    write(".github/workflows/action.yml", yaml.safe_dump(caller).replace("max-growth: x", "max-grwth: x"))
    assert "max-grwth" in shell("actionlint", status=1)


@pytest.mark.slow
def test_sarif_validator(hostile, project):
    """Microsoft's validator: the schema, the rules of the standard that a schema cannot hold, and GitHub's."""

    def complaints(text, kind):
        write("report.sarif", text)
        arguments = "--config", "rules.xml", "--rule-kind", kind, "--log", "ForceOverwrite", "--output", "out.sarif"
        subprocess.run(["sarif-multitool", "validate", "report.sarif", *arguments], capture_output=True)
        (run,) = json.loads(Path("out.sarif").read_text(encoding="utf-8-sig"))["runs"]
        assert run["invocations"][0]["executionSuccessful"]
        return {result["ruleId"] for result in run.get("results", [])}

    shell("sarif-multitool", "export-validation-config", "rules.xml")
    rules = Path("rules.xml").read_text(encoding="utf-8-sig")
    for name, state in (r"GH\d", "Error"), ("SARIF2006", "Disabled"):  # the second would fetch each address
        rules = re.sub(rf'(Key="{name}.*\s*<Property Key="RuleEnabled" Value=")Default', rf"\1{state}", rules)
    write("rules.xml", rules)
    sarif = hostile.text["sarif"]
    assert complaints(sarif, "Sarif") <= {"SARIF2005"}  # it would like a home page for the tool
    assert complaints(sarif, "Ghas") == set()
    assert complaints(sarif.replace('"startLine": 12', '"startLine": 0'), "Sarif") - {"SARIF2005"}
    assert "GH1003" in complaints(sarif.replace('"region"', '"properties"'), "Ghas")


@pytest.mark.slow
def test_pre_commit(tmp_path, monkeypatch):
    hooks = snapshot(tmp_path / "hooks")
    revision = shell("git", "rev-parse", "HEAD", cwd=hooks).strip()
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    configured = {"repos": [{"repo": str(hooks), "rev": revision, "hooks": [{"id": "torchdoctor"}]}]}
    write(".pre-commit-config.yaml", yaml.safe_dump(configured))
    write("model.py", SOUND)
    commit(Path.cwd())
    run = sys.executable, "-m", "pre_commit", "run", "--hook-stage", "pre-push"
    assert re.search(r"torchdoctor\.+Passed", shell(*run, "--all-files"))
    write("model.py", FAULTY)
    assert "--> model.py:10" in shell(*run, "--all-files", status=1)
    assert "Skipped" in shell(*run, "--files", ".pre-commit-config.yaml")


@pytest.mark.slow
def test_installed_from_a_wheel_a_git_url_and_the_action(tmp_path, monkeypatch):
    source, scripts = snapshot(tmp_path / "source"), tmp_path / "venv" / "bin"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shell(sys.executable, "-m", "venv", tmp_path / "venv")
    pip = scripts / "python", "-m", "pip", "--quiet"
    shell(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", source)
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    for name, requirement in ("wheel", *(tmp_path / "dist").iterdir()), ("git", f"git+{source.as_uri()}"):
        shell(*pip, "install", "--no-compile", torch, requirement)
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        write("model.py", SOUND)
        write("train.py", SCRIPT)
        for line, words in [
            ("--version", "torchdoctor "),
            ("explain gradient-cut", "Why it matters"),
            ("env", "host memory"),
            ("init model.py --workflow", "wrote .github"),
            ("check --format html", "no findings"),
            ("memplan --gpu t4", "fits in t4"),
            ("run train.py", "no findings"),
        ]:
            assert words in shell(scripts / "torchdoctor", *line.split())
        call = "import model, torchdoctor; torchdoctor.check(model.Net()).assert_ok(); print(torchdoctor.__file__)"
        assert shell(scripts / "python", "-c", call).splitlines()[-1].startswith(str(tmp_path / "venv"))
        shell(*pip, "uninstall", "--yes", "torchdoctor")
    write("model.py", FAULTY)
    install, check = ACTION["runs"]["steps"]
    inputs, runner = {"python": str(scripts / "python")}, {**os.environ, "GITHUB_ACTION_PATH": str(source)}
    run_step(install, inputs, environment=runner)
    assert "\n::error file=model.py,line=10," in run_step(check, inputs, status=1, environment=runner)
