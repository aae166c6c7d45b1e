"""What `init` writes: the settings, from what was found, and a workflow for GitHub Actions."""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata, resources
from pathlib import Path

import tomlkit

from torchdoctor.config import pyproject
from torchdoctor.records.common import UsageError
from torchdoctor.source import repository
from torchdoctor.source.paths import shown
from torchdoctor.supervisor.tracing import Outcome

WORKFLOW = Path(".github", "workflows", "torchdoctor.yml")
_REMOTE = re.compile(r"(https?://)(?:[^/@]*@)?([\w./:~+%-]+)")


def table(
    targets: Sequence[str], found: Sequence[tuple[Outcome, str | None]], gpu: str | None, gpu_memory: str | None
) -> str:
    """Only guesses are written down. What a file or a script says of a model is read from it at every run."""
    entries = [f"{_quoted(_portable(target))}," for target in targets]
    entries += [line for outcome, reason in found for line in _entry(outcome, reason)]
    budget = [f"{key} = {_quoted(value)}" for key, value in (("gpu", gpu), ("gpu-memory", gpu_memory)) if value]
    lines = [
        "[tool.torchdoctor]",
        "targets = [",
        *(f"    {entry}" for entry in entries),
        "]",
        *(budget or ['# gpu-memory = "24GiB"  # fail a model that needs more']),
        '# max-growth = "10%"  # fail a change that needs this much more than the baseline',
        '# exclude = ["experiments/"]',
        '# ignore = ["fragile-input"]',
    ]
    return "\n".join(lines) + "\n"


def _portable(target: str) -> str:
    return shown(target) if Path(target).is_absolute() or Path(target).exists() else target


def _entry(outcome: Outcome, reason: str | None) -> Iterator[str]:
    model = outcome.job.target
    guesses = {given.what: given.values for given in outcome.given if given.source == "guess" and given.values}
    fields = [f"target = {_quoted(shown(model.file) + (f':{model.name}' if model.name else ''))}"]
    if "init" in guesses:
        fields.append(f"init = {_quoted(', '.join(guesses['init']))}")
    if "input" in guesses:
        fields.append(f"inputs = [{', '.join(map(_quoted, guesses['input']))}]")
    entry = f"{{ {', '.join(fields)} }},"
    if reason:
        yield f"# Could not be run: {''.join(c if c.isprintable() else ' ' for c in reason)[:200]}"
        yield f"# {entry}"
    elif len(fields) > 1 and not any(given.source == "script" for given in outcome.given):
        yield "# Guessed: put in the sizes that you train with."
        yield entry


def _quoted(text: str) -> str:
    return tomlkit.string(text.encode(errors="replace").decode()).as_string()


def append(file: Path, settings: str) -> None:
    """What is there already stays, byte for byte."""
    try:
        old = file.read_bytes() if file.exists() else b""
        gap = "" if not old.strip() else "\n" if old.endswith(b"\n") else "\n\n"
        added = (gap + settings).replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()
        try:
            pyproject.parse(old + added)
        except UsageError as error:
            raise UsageError(f"cannot add to {shown(str(file))}: {error}") from None
        with file.open("ab") as stream:
            stream.write(added)
    except OSError as error:
        raise UsageError(f"cannot write {shown(str(file))}: {error.strerror}") from None


def workflow(project: Path, scripts: Sequence[str] = ()) -> str:
    if (project / "requirements.txt").exists():
        install = "pip install -r requirements.txt"
    elif (project / "setup.py").exists() or _is_a_package(project / pyproject.NAME):
        install = "pip install ."
    else:
        install = "pip install torch  # and whatever else your models import"
    folder = repository.path_from(repository.root(), str(project))
    blanks = {
        "FOLDER": _literally(folder),
        "PYTHON": f'"{sys.version_info.major}.{sys.version_info.minor}"',
        "INSTALL": install,
        "RUNS": "".join(_run_step(repository.path_from(project, script)) for script in scripts),
        "SOURCE": json.dumps(origin) if (origin := source()) else "${{ vars.TORCHDOCTOR_SOURCE }}",
    }
    template = resources.files(__package__).joinpath("workflow.yml").read_text(encoding="utf-8")
    return re.sub(r"<(\w+)>", lambda blank: blanks[blank[1]], template)


def _run_step(script: str) -> str:
    command = f"torchdoctor run --stand-in --format github {shlex.quote('./' * script.startswith('-') + script)}"
    return f"\n      - name: Train for a few steps, on stand-in data\n        run: {_literally(command)}"


def _literally(text: str) -> str:
    return json.dumps(text.replace("${{", "${{ '${{' }}"))


def _is_a_package(file: Path) -> bool:
    return file.exists() and not {"project", "build-system"}.isdisjoint(pyproject.parse(file.read_bytes()))


def source() -> str | None:
    """The remote repository and commit that this copy was installed from, less any password."""
    installed = next(iter(metadata.distributions(name="torchdoctor")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    remote, commit = _REMOTE.fullmatch(origin.get("url", "")), origin.get("vcs_info", {}).get("commit_id")
    return f"git+{remote[1]}{remote[2]}@{commit}" if remote and commit else None
