"""Each format, read back as its consumer would read it."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from urllib.parse import unquote

import junitparser
import pytest
from command import torchdoctor
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from projects import FORMATS, HOSTILE_FILE, MODEL, diagnose, evidence, rendered, write

from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.common import Span
from torchdoctor.records.fault import Family, Severity
from torchdoctor.records.reasons import Gap
from torchdoctor.records.report import Excerpt, Finding, Report, TargetReport
from torchdoctor.reporters import charts

pytestmark = pytest.mark.xdist_group("ci-formats")
CUT_LINE, RAISE_LINE = 12, 17


def commands_in(log):
    """What GitHub's runner would obey: (name, properties, message) for each command."""
    obeyed, stopped = [], None
    for line in re.split(r"\r\n?|\n", log):
        command = re.fullmatch(r"\s*::([\w-]+)(?: (.*?))?::(.*)", line)
        if stopped:
            stopped = None if command and command[1] == stopped else stopped
        elif command and command[1] == "stop-commands":
            stopped = command[3]
        elif command:
            pairs = (pair.partition("=") for pair in (command[2] or "").split(",") if pair)
            obeyed.append((command[1], {name: unquote(value) for name, _, value in pairs}, unquote(command[3])))
        else:
            assert "##[" not in line
    assert not stopped
    return obeyed


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def markdown_page(text):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


MARKDOWN_TAGS = {
    "h2",
    "h3",
    "p",
    "code",
    "pre",
    "ul",
    "li",
    "strong",
    "em",
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
}


@pytest.mark.parametrize("name", [*FORMATS, "summary"])
def test_no_control_byte_gets_through(hostile, name):
    assert hostile.result.status == 1
    assert "forged" in hostile.text[name]
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f\uffff]", hostile.text[name])


@pytest.mark.parametrize("name", ["text", "markdown", "junit", "html"])
def test_no_line_looks_like_a_workflow_command(hostile, name):
    assert not re.search(r"^\s*::", hostile.text[name], re.MULTILINE)


def test_github_annotates_the_guilty_lines_and_obeys_nothing_else(hostile):
    cut, raised, *gaps = commands_in(hostile.text["github"])
    file = f"work/{HOSTILE_FILE}".replace("\x1b", r"\x1b")  # from the top of the repository
    place = {"file": file, "line": "12", "endLine": "12", "col": "26", "endColumn": "42"}
    assert cut[:2] == ("error", {**place, "title": "torchdoctor: gradient-cut"})
    assert "\nhelp: remove `.data`" in cut[2]
    assert (raised[1]["line"], raised[1]["endLine"]) == ("17", "19")
    assert "col" not in raised[1]
    assert "::error::forged <b>bold</b>" in raised[2] and "100%" in raised[2]
    assert [(level, properties["title"]) for level, properties, _ in gaps] == [
        ("warning", "torchdoctor: incomplete check")
    ] * 2
    assert hostile.text["summary"].strip() == hostile.text["markdown"].strip()


def test_the_job_summary_is_appended_and_keeps_within_the_limit(project, monkeypatch):
    write("model.py", MODEL + "        self.more(hidden.data)\n" * 30)
    summary = project / "summary"
    summary.write_text("x" * (2**20 - 2000))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    rendered(diagnose(), "github")
    assert 2**20 - 2000 < summary.stat().st_size <= 2**20
    assert summary.read_text().endswith("the step's log has it all.\n")


def test_sarif_has_what_code_scanning_needs(hostile):
    (run,) = json.loads(hostile.text["sarif"])["runs"]
    cut, raised = run["results"]
    for result in cut, raised:
        rule = run["tool"]["driver"]["rules"][result["ruleIndex"]]
        assert rule["id"] == result["ruleId"]
        assert all(0 < len(rule[part]["text"]) <= 1024 for part in ("shortDescription", "fullDescription"))
        assert rule["help"]["text"] and result["partialFingerprints"]["primaryLocationLineHash"]
    place = cut["locations"][0]["physicalLocation"]
    assert re.fullmatch(r"[\w/%.-]+", place["artifactLocation"]["uri"], re.ASCII)
    assert unquote(place["artifactLocation"]["uri"]) == f"work/{HOSTILE_FILE}"
    assert place["region"] == {"startLine": CUT_LINE, "endLine": CUT_LINE, "startColumn": 26, "endColumn": 43}
    assert "{{0}}" in raised["message"]["text"] and "](" not in raised["message"]["text"]
    assert len(run["invocations"][0]["toolExecutionNotifications"]) == 2


def test_sarif_with_nothing_checked_can_still_be_uploaded(tmp_path):
    (tmp_path / "model.py").write_text("def (")
    result = torchdoctor("check", "model.py", "--format", "sarif", cwd=tmp_path)
    (invocation,) = result.json["runs"][0]["invocations"]
    assert (result.status, invocation["exitCode"], invocation["executionSuccessful"]) == (2, 2, True)


def test_gitlab_has_an_entry_for_each_finding_and_gap(hostile):
    issues = json.loads(hostile.text["gitlab"])
    assert [(i["check_name"], i["severity"], i["location"]["lines"]["begin"]) for i in issues[:2]] == [
        ("gradient-cut", "critical", CUT_LINE),
        ("exception", "critical", RAISE_LINE),
    ]
    assert [issue["location"]["path"] for issue in issues] == [f"work/{HOSTILE_FILE}"] * 3 + ["work/needy.py"]
    assert len({issue["fingerprint"] for issue in issues}) == 4


def junit_cases(text):
    (suite,) = junitparser.JUnitXml.fromstring(text.encode())
    stated = suite.tests, suite.failures, suite.errors, suite.skipped
    suite.update_statistics()
    assert stated == (suite.tests, suite.failures, suite.errors, suite.skipped)
    assert len({(case.classname, case.name) for case in suite}) == suite.tests
    return [(case.name, *(type(result).__name__ for result in case.result)) for case in suite], list(suite)


def test_junit_is_read_back_by_a_parser(hostile):
    outcomes, cases = junit_cases(hostile.text["junit"])
    assert outcomes[:2] == [("gradient-cut at line 12", "Failure"), ("exception at line 17", "Failure")]
    assert '<script>document.title="ran"</script> ``` ]]>' in cases[0].result[0].text


def test_junit_fails_exactly_when_the_command_does(project):
    write("model.py", MODEL.replace(".data", ""))
    assert junit_cases(rendered(diagnose(), "junit"))[0] == [("check",)]
    partial = evidence("model.py", Gap("timeout", detail="after 1 s"))
    assert junit_cases(rendered(diagnose(partial), "junit"))[0] == [("wholly checked", "Error")]
    allowed = diagnose(partial, policy=Policy(allow_unchecked=True))
    assert junit_cases(rendered(allowed, "junit"))[0] == [("wholly checked", "Skipped")]
    assert junit_cases(rendered(Report("check", (), (), 2), "junit"))[0] == [("check", "Error")]
    write("model.py", MODEL)
    report = diagnose()
    warning = replace(report.findings[0], severity=Severity.WARNING)
    lenient = replace(report, findings=(warning, warning), fail_on=Severity.ERROR, exit_status=0)
    assert junit_cases(rendered(lenient, "junit"))[0] == [
        ("gradient-cut at line 7",),
        ("gradient-cut at line 7 (2)",),
        ("check",),
    ]


def test_markdown_keeps_text_as_text(hostile):
    page = markdown_page(hostile.text["markdown"])
    assert page.tags <= MARKDOWN_TAGS and not page.addresses
    assert "<b>bold</b>" in page.text and '<script>document.title="ran"</script> ```' in page.text
    assert r"<img src=x> |`[x](y)\n" in page.text
    assert re.search("`@someone`", hostile.text["markdown"])  # or it would notify them


def test_html_stands_alone_and_has_every_part(hostile):
    page = Page(hostile.text["html"])
    assert page.tags.isdisjoint({"script", "img", "b", "iframe"})
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    assert not re.search(r"url\(|@import", hostile.text["html"])
    parts = "Tensors after each iteration", "Memory through a step", "Memory by module", "NaN spread", "simulated"
    for words in *parts, "f32[4,8] → f32[4,64]", '<script>document.title="ran"</script>', "<b>bold</b>":
        assert words in page.text


def test_the_formats_agree_on_fingerprints(hostile):
    (run,) = json.loads(hostile.text["sarif"])["runs"]
    expected = [finding["fingerprint"] for finding in json.loads(hostile.text["json"])["findings"]]
    assert [result["partialFingerprints"]["primaryLocationLineHash"] for result in run["results"]] == expected
    assert [issue["fingerprint"] for issue in json.loads(hostile.text["gitlab"])[:2]] == expected


def test_a_finding_in_a_notebook_is_put_on_the_stored_line(project):
    cells = [("markdown", ["# Title"]), ("code", MODEL.splitlines(keepends=True))]
    stored = json.dumps({"cells": [{"cell_type": kind, "source": source} for kind, source in cells]}, indent=1)
    write("study.ipynb", stored)
    ((_, place, message),) = commands_in(rendered(diagnose(evidence("study.ipynb")), "github"))
    assert "hidden.data" in stored.split("\n")[int(place["line"]) - 1]
    assert message.startswith("cell 2, line 7: ")


PIECES = ["`", "```", "\n", "\r", "::error::", "##[x]", "<i>", "&amp;", "|", "\\", "*", "[a](b)", "%0A", "\0", "a", " "]
nasty = st.lists(st.sampled_from([*PIECES, "\udc80", "@a", "#1", "_", "~~", "]]>"]), min_size=1, max_size=8).map(
    "".join
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(nasty, nasty)
def test_any_text_stays_text(one, other):
    file = "/" + one.replace("\0", "")
    at = Span(file, 1, 1, 1, 2)
    finding = Finding(
        "exception",
        Family.CRASH,
        Severity.ERROR,
        one,
        other,
        other,
        ("cpu",),
        at,
        one,
        (other,),
        (),
        Excerpt(1, (one,)),
    )
    report = Report("check", (TargetReport(other, file, "partial", (Gap("unreadable", detail=one),)),), (finding,), 1)
    assert [name for name, _, _ in commands_in(rendered(report, "github"))] == ["error", "warning"]
    assert len(junit_cases(rendered(report, "junit"))[0]) == 2
    assert markdown_page(rendered(report, "markdown")).tags <= MARKDOWN_TAGS
    assert "i" not in Page(rendered(report, "html")).tags
    for name in FORMATS:
        rendered(report, name).encode()


def test_a_chart_marks_where_values_stop_being_finite():
    chart = charts.series("Loss", [2.0, 1.0, float("nan"), float("inf"), None, 1e308], "{:g}".format, "step")
    assert chart.summary == "2 to 1e+308; not finite at step 3"
    assert chart.line.count("M") == 2 and "nan" not in chart.line and "inf" not in chart.line
    assert charts.series("Loss", [None], str, "step") is None
