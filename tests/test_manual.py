"""The manual's commands run, the output that it shows is real, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest
from command import ROOT, torchdoctor

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```", re.M | re.S)
_COMMAND = re.compile(r"^(?:\$ )?torchdoctor (.*)\n", re.M)


def blocks():
    """Each block's commands, with the output that is shown after each."""
    for page in PAGES:
        for number, (language, body) in enumerate(_BLOCK.findall(page.read_text(encoding="utf-8"))):
            parts = _COMMAND.split(body)[1:]
            shown = parts[1::2] if language == "console" else [""] * len(parts[1::2])
            if parts:
                marks = () if page.stem == "README" else pytest.mark.slow  # `make manual`
                yield pytest.param(list(zip(parts[::2], shown, strict=True)), id=f"{page.stem}-{number}", marks=marks)


@pytest.fixture
def project(tmp_path):
    for folder in "examples", "scenarios":
        shutil.copytree(ROOT / folder, tmp_path / "clone" / folder)
    (tmp_path / "own" / "project").mkdir(parents=True)
    for name, copy in ("model.py", "model.py"), ("train.py", "train.py"), ("train.py", "project/train.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path / "own" / copy)
    return tmp_path


@pytest.mark.parametrize("commands", list(blocks()))
def test_the_commands_run(commands, project):
    for command, shown in commands:
        if "hf:" in command:  # needs transformers: `make memory-hf`
            continue
        folder = project / ("clone" if re.search("examples/|scenarios/", command) else "own")
        result = torchdoctor(*shlex.split(command, comments=True), cwd=folder)
        assert result.status in (0, 1) and result.out, (command, result.out, result.err)
        assert result.out == (shown or result.out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
