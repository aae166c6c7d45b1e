"""`[tool.torchdoctor]`, and how flags override it."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st
from projects import MODEL, write

from torchdoctor import config
from torchdoctor.config import pyproject, scaffold
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import Job, Options, Target
from torchdoctor.records.progress import Given
from torchdoctor.supervisor.tracing import Outcome

pytestmark = pytest.mark.usefixtures("project")


def load(table):
    write("pyproject.toml", f"[tool.torchdoctor]\n{table}\n")
    return config.load()


def files(settings, *arguments):
    return [Path(os.path.relpath(target.file)).as_posix() for target in settings.expand(arguments)]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('gpu_memory = "8GiB"', "unknown setting `gpu_memory`: did you mean `gpu-memory`?"),
        ('exlude = ["a"]', "did you mean `exclude`?"),
        ("colour = 1", "choose among targets, exclude"),
        (
            'targets = [{target = "m.py", input = "f32[2]"}]',
            "`targets`: unknown setting `input`: did you mean `inputs`",
        ),
        ('[[tool.torchdoctor.targets]]\ntarget = "m.py"\ngpu = "t4"', "`gpu` is not set for one target: move it up"),
        ('inputs = ["f32[2]"]', "is set for each entry of `targets`"),
        ('targets = [{init = "d=1"}]', "each entry needs a `target`"),
        ('targets = [{target = "m.py", inputs = ["f33[2]"]}]', "`inputs`: cannot read the input `f33[2]`"),
        ('targets = [{target = "m.py", init = "d=1"}, {target = "m.py", init = "d=2"}]', "listed twice"),
        ('ignore = ["gradient-cutt"]', "`ignore`: unknown rule or family `gradient-cutt`: did you mean `gradient-cut`"),
        ("steps = true", "`steps`: expected a whole number"),
        ("timeout = nan", "`timeout`: expected a number of seconds"),
        ("max-growth = 0.1", "`0.1` is not a percentage: write it like 10%"),
        ('gpu-memory = "lots"', "`lots` is not a size"),
        ("gpu-memory = 24", "`gpu-memory`: expected a string"),
        ('gpu = "t5"', "`gpu`: unknown card `t5`"),
        ('device = "tpu"', "choose among cpu,cuda,mps"),
        ('fail-on = "note"', "expected error or warning"),
        ('allow-unchecked = "no"', "expected true or false"),
        ("steps = ", "it is not valid TOML"),
        ("[tool.torchdoctor]", "it is not valid TOML"),
    ],
)
def test_a_mistake_is_named(table, complaint):
    with pytest.raises(UsageError, match=r"^pyproject\.toml: ") as raised:
        load(table)
    assert complaint in str(raised.value)


def test_a_misspelt_table_is_not_passed_over():
    write("pyproject.toml", "[tool.torch-doctor]\nsteps = 2\n")
    with pytest.raises(UsageError, match=r"did you mean `\[tool.torchdoctor\]`"):
        config.load()


def test_a_broken_file_that_is_not_ours_does_no_harm():
    write("pyproject.toml", "[project\n")
    assert config.load().file is None


def test_it_is_read_as_windows_saves_it(project):
    table = '[tool.torchdoctor]\r\nsteps = 2\r\ntargets = ["src\\\\model.py:Net"]\r\n'
    write("src/model.py", MODEL)
    write("pyproject.toml", f"\ufeff{table}")
    assert (config.load().steps, files(config.load())) == (2, ["src/model.py"])
    (project / "pyproject.toml").write_text(table, encoding="utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        config.load()


def test_the_nearest_table_holds_and_its_paths_are_its_own(monkeypatch):
    write("pkg/model.py", MODEL)
    write("docs/pyproject.toml", "[project]\n")
    load('steps = 2\ntargets = ["pkg.model:Net"]')
    monkeypatch.chdir("docs")
    assert (config.load().steps, files(config.load())) == (2, ["../pkg/model.py"])
    assert load("timeout = 9").steps == Options.steps


def test_exclusions_hold_for_folders_and_not_for_a_file_that_is_named():
    for name in "model.py", "old/model.py", "src/test_model.py", "src/model.py":
        write(name, MODEL)
    settings = load('exclude = ["./old/", "test_*.py"]')
    assert files(settings) == ["model.py", "src/model.py"]
    assert files(settings, "old/model.py", "src") == ["old/model.py", "src/model.py"]


def test_a_configured_target_that_has_gone_matters_only_when_it_is_used():
    write("model.py", MODEL)
    settings = load('targets = [{target = "gone.py:Net", init = "d=1"}]')
    assert (files(settings, "model.py"), settings.presets()) == (["model.py"], ())
    with pytest.raises(UsageError, match=r"pyproject\.toml: `targets`: no such file"):
        files(settings)


def test_a_models_own_entry_outweighs_its_files_and_a_flag_outweighs_both(project):
    write("model.py", MODEL)
    entries = '{target = "model.py", init = "d=1"}, {target = "model.py:Net", init = "d=2", inputs = "f32[4,2]"}'
    presets = load(f"targets = [{entries}]").presets()
    net, other = (Target(str(project / "model.py"), name) for name in ("Net", "Other"))
    assert Options(presets=presets).of(other).init == "d=1"
    assert Options(presets=presets).of(net).init == "d=2"
    flagged = Options(init="d=3", presets=presets).of(net)
    assert (flagged.init, flagged.inputs) == ("d=3", ("f32[4,2]",))


def test_flags_win():
    settings = load('gpu = "t4"\nignore = ["gradient-cut", "mode"]\nfail-on = "error"\nallow-unchecked = true')
    assert settings.budget(None, None) == ("t4", None)
    assert settings.budget(None, "8GiB") == (None, "8GiB")
    assert not settings.policy().selects("gradient-cut") and settings.policy().allow_unchecked
    assert settings.policy(ignore=["batch"]).ignore == {"gradient-cut", "mode", "batch"}
    policy = settings.policy(["gradient-cut"], None, "warning", False)
    assert policy.selects("gradient-cut") and policy.fail_on == "warning" and not policy.allow_unchecked


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
keys = st.sampled_from([*pyproject._SETTINGS, *pyproject._LISTED])
tables = st.dictionaries(keys, st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner)))


@budget(max_examples=150, derandomize=True, deadline=None)
@given(tables)
def test_any_table_is_read_or_refused(table):
    try:
        assert isinstance(pyproject.from_table(table, Path("pyproject.toml")), config.Settings)
    except UsageError as error:
        assert str(error)


@pytest.mark.parametrize(
    "before", [b"", b'[project]\nname = "a"', b"\xef\xbb\xbf[tool.ruff]\r\nfix = true  # ours\r\n"]
)
def test_init_adds_to_a_file_and_changes_none_of_it(project, before):
    name = 'odd "name\\.py'
    guesses = [Given("init", ('mode="a"',), "guess"), Given("input", ("x=f32[3,8]",), "guess")]
    found = [
        Outcome(Job("resolve", Target(str(project / name), "Net")), guesses),
        Outcome(Job("resolve", Target(str(project / "old.py"), "Old")), reason="it broke\nsteps = 1"),
    ]
    file = project / "pyproject.toml"
    file.write_bytes(before)
    scaffold.append(file, scaffold.table(["."], [(each, each.reason) for each in found], "t4", None))
    after, settings = file.read_bytes(), config.load()
    assert after.startswith(before) and after.count(b"\r\n") in (0, after.count(b"\n"))
    assert [vars(listed) for listed in settings.targets] == [
        {"target": ".", "init": None, "inputs": ()},
        {"target": f"{name}:Net", "init": 'mode="a"', "inputs": ("x=f32[3,8]",)},
    ]
    assert (settings.gpu, settings.steps) == ("t4", Options.steps)


def test_init_leaves_a_file_that_it_cannot_add_to(project):
    write("pyproject.toml", "[project\n")
    with pytest.raises(UsageError, match=r"cannot add to pyproject\.toml"):
        scaffold.append(project / "pyproject.toml", "[tool.torchdoctor]\n")
    assert (project / "pyproject.toml").read_text() == "[project\n"
