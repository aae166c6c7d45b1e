"""Suppressions, fingerprints and the baseline."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from projects import MODEL, diagnose, evidence, rendered, rules_and_lines, write

from torchdoctor import config
from torchdoctor.diagnosis import baseline
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.allocations import AllocationLog, Block, Traced
from torchdoctor.records.common import Operation, Span, UsageError
from torchdoctor.records.job import Options
from torchdoctor.records.reasons import Gap

pytestmark = pytest.mark.usefixtures("project")
GUILTY = "        return self.head(hidden.data)\n"
MENDED = MODEL.replace(".data", "")
IGNORE = "# torchdoctor: ignore[gradient-cut]"


@pytest.mark.parametrize(
    "code",
    [
        f"        return self.head(hidden.data)  {IGNORE}\n",
        "        return self.head(hidden.data)  # noqa  #torchdoctor:ignore[ non-finite-x, gradient ] frozen\n",
        f"        {IGNORE}\n        # It is frozen.\n        return self.head(hidden.data)\n",
        f"        return self.head(  {IGNORE}\n            hidden.data\n        )\n",
        f"        return self.head(\n            hidden.data\n        )  {IGNORE}\n",
        f"        return self.head(\n            hidden.data,  {IGNORE}\n        )\n",
    ],
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_comment_silences_its_statement(code, saved):
    write("model.py", saved(MODEL.replace(GUILTY, code)))
    report = diagnose()
    assert report.exit_status == 0
    assert [finding.rule for finding in report.hidden.suppressed] == ["gradient-cut"]
    assert len(report.findings) == ("non-finite-x" in code)
    assert "1 finding suppressed by comments" in rendered(report, "text")


@pytest.mark.parametrize(
    "code",
    [
        f'        return self.head(hidden.data, "{IGNORE}")\n',
        "        return self.head(hidden.data)  # torchdoctor: ignore\n",
        "        return self.head(hidden.data)  # torchdoctor: ignore[non-finite]\n",
        f"        x = 1  {IGNORE}\n{GUILTY}",
        f"        if x:  {IGNORE}\n    {GUILTY}",
        f"        return self.head(\n            x,  {IGNORE}\n            hidden.data,\n        )\n",
    ],
)
def test_a_comment_silences_nothing_else(code):
    write("model.py", MODEL.replace(GUILTY, code))
    assert diagnose().exit_status == 1


@pytest.mark.parametrize(
    ("comment", "words"),
    [
        (IGNORE, "the suppression of `gradient-cut` no longer applies"),
        ("# torchdoctor: ignore[gradient-cutt]", "did you mean `gradient-cut`?"),
        ("# torchdoctor: ignore", "names no rule"),
    ],
)
def test_an_idle_comment_gets_a_note(comment, words):
    write("model.py", f"{MENDED.rstrip()}  {comment}\n")
    report = diagnose()
    assert (rules_and_lines(report), report.exit_status) == ([("unused-suppression", 7)], 0)
    assert words in rendered(report, "text")


def test_a_comment_is_not_called_idle_by_a_run_that_could_not_tell():
    write("model.py", f"{MENDED.rstrip()}  {IGNORE}\n")
    assert not diagnose(evidence("model.py", Gap("timeout", detail="after 1 s"))).findings
    assert not diagnose(evidence(name="Other")).findings
    assert not diagnose(command="run").findings
    write("model.py", f"{MODEL.rstrip()}  {IGNORE}\n")
    assert not diagnose(policy=Policy(ignore=frozenset({"gradient"}))).findings
    write("model.py", f"{MENDED.rstrip()}  # torchdoctor: ignore[device-mismatch, over-budget]\n")
    assert not diagnose(evidence(options=Options(("cpu",)))).findings
    write("model.py", f"{MENDED}\n\nloss.backward()  {IGNORE}\n")
    assert not diagnose().findings
    assert rules_and_lines(diagnose(command="run")) == [("unused-suppression", 10)]


def fingerprints(text, file="model.py"):
    write(file, text)
    return [finding.fingerprint for finding in diagnose(evidence(file)).findings]


def test_fingerprints_follow_the_code_and_not_the_line(monkeypatch):
    (original,) = fingerprints(MODEL)
    assert fingerprints("import os\n\n" + MODEL.replace(GUILTY, f"        x = 1\n{GUILTY}")) == [original]
    assert fingerprints(MODEL.replace(GUILTY, "        return self.head( hidden.data )  # why\r\n")) == [original]
    assert fingerprints(MODEL.replace("head", "tail")) != [original]
    assert fingerprints(MODEL, "other.py") != [original]
    twice = fingerprints(MODEL + GUILTY)
    assert twice[0] == original != twice[1]
    os.mkdir("docs")
    monkeypatch.chdir("docs")
    assert fingerprints(MODEL, "../model.py") == [original]


def judged(*gathered, policy=None, **flags):
    return diagnose(*gathered, policy=config.load().with_baseline(policy or Policy(), **flags))


def stored():
    return json.loads(Path(baseline.NAME).read_text())


def test_only_new_findings_fail():
    write("model.py", MODEL)
    assert judged(update=True).exit_status == 0
    assert stored()["version"] == 2
    write("model.py", "\n\n" + MODEL)
    report = judged()
    assert (report.exit_status, len(report.hidden.baselined)) == (0, 1)
    assert "no new findings" in rendered(report, "text")
    assert judged(without=True).exit_status == 1
    write("model.py", MODEL + GUILTY)
    assert rules_and_lines(judged()) == [("gradient-cut", 8)]
    write("model.py", MENDED)
    assert "1 finding in torchdoctor-baseline.json no longer seen" in rendered(judged(), "text")


def test_a_baseline_moves_with_its_project(project, monkeypatch):
    write("first/model.py", MODEL)
    judged(evidence("first/model.py"), path="first/accepted.json", update=True)
    os.rename("first", "second")
    monkeypatch.chdir("second")
    assert str(project) not in Path("accepted.json").read_text()
    assert judged(path="accepted.json").exit_status == 0


def test_an_update_keeps_what_it_did_not_look_at_and_drops_what_has_gone():
    for name in "model.py", "other.py", "deleted.py":
        write(name, MODEL)
    judged(evidence(), evidence("other.py"), evidence("deleted.py"), update=True)
    os.remove("deleted.py")
    judged(policy=Policy(select=frozenset({"device"})), update=True)
    assert [(entry["file"], len(entry["findings"])) for entry in stored()["targets"]] == [
        ("model.py", 1),
        ("other.py", 1),
    ]


def test_only_the_same_gap_is_accepted():
    write("model.py", MENDED)
    judged(evidence("model.py", Gap("exception", "OSError", "no weights", Span("src/model.py", 7))), update=True)
    assert judged(evidence("model.py", Gap("exception", "OSError", "reworded", Span("model.py", 19)))).exit_status == 0
    assert judged(evidence("model.py", Gap("missing-package", "timm", "timm"))).exit_status == 2


def test_a_fourth_gap_counts_and_can_be_accepted():
    write("model.py", MENDED)
    gaps = [Gap("missing-package", name, name) for name in "abcd"]
    judged(evidence("model.py", *gaps[:3]), update=True)
    report = judged(evidence("model.py", *gaps))
    assert report.exit_status == 2 and "and 1 more" in rendered(report, "json")
    judged(evidence("model.py", *gaps), update=True)
    assert judged(evidence("model.py", *gaps[::-1])).exit_status == 0


def peaking_at(size):
    """With a library's workspace, which is the same for every model and must not dilute its growth."""
    blocks = Block(size, "parameters", 0, 0), Block(10**7, "temporaries", 0, 0, scratch=True)
    return evidence(
        "model.py", Traced("cuda", AllocationLog(blocks, (1, 2), (Operation("linear", None),)), 1, size, 0, ())
    )


def test_growth_fails_only_past_the_limit():
    write("model.py", MENDED)
    before, at_limit, past = (peaking_at(size) for size in (1000, 1100, 1101))
    with pytest.raises(UsageError, match="there is no baseline"):
        judged(before, max_growth="10%")
    judged(before, update=True)
    assert judged(at_limit, max_growth="10%").exit_status == judged(past).exit_status == 0
    assert rules_and_lines(judged(past, max_growth="10%")) == [("memory-growth", 4)]
    assert judged(past, policy=Policy(select=frozenset({"device"})), max_growth="10%").exit_status == 1
    renamed = replace(past, target=replace(past.target, name="New"))
    assert "its growth was not checked" in rendered(judged(renamed, max_growth="10%"), "text")
    assert judged(past, max_growth="10%", update=True).exit_status == judged(past, max_growth="0%").exit_status == 0


def test_a_failed_write_leaves_the_old_baseline_whole(project, monkeypatch):
    write("model.py", MODEL)
    judged(update=True)
    before = stored()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    write("model.py", MENDED)
    with pytest.raises(UsageError, match="No space left"):
        judged(update=True)
    assert stored() == before
    assert sorted(os.listdir(project)) == [".git", "model.py", baseline.NAME]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_is_read_as_windows_saves_it(encoding):
    write("model.py", MODEL)
    judged(update=True)
    Path(baseline.NAME).write_text(json.dumps(stored(), indent=4), encoding=encoding, newline="\r\n")
    assert judged().exit_status == 0


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"version": 3}', "has version 3, and this torchdoctor reads up to 2"),
        ("<<<<<<< HEAD\n", "is not a baseline"),
        ('{"name": "something else"}', "`version` must be a whole number"),
        ("[" * 100_000, "is not a baseline"),
    ],
    ids=["newer", "conflict", "foreign", "deep"],
)
def test_a_file_that_cannot_be_read_is_refused_and_never_replaced(content, complaint):
    write("model.py", MODEL)
    write(baseline.NAME, content)
    with pytest.raises(UsageError, match=complaint):
        judged(update=True)
    assert Path(baseline.NAME).read_text() == content


@settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data())
def test_a_baseline_with_any_one_field_damaged_is_used_or_refused(data):
    write("model.py", MODEL)
    Path(baseline.NAME).unlink(missing_ok=True)
    seen = peaking_at(1000)
    judged(seen, update=True)
    document = stored()
    entry = document["targets"][0]
    part = data.draw(st.sampled_from([document, entry, entry["findings"][0], entry["memory"]]))
    damage = st.sampled_from([None, -1, 0, 10**400, 1.5, "", "\0", "\ud800", [], [None], {}, {"a": "b"}, True])
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(damage)
    write(baseline.NAME, json.dumps(document))
    try:
        assert rendered(judged(seen, max_growth="10%"), "markdown")
    except UsageError as error:
        assert baseline.NAME in str(error)
