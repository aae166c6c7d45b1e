"""What earlier releases stored still opens, and means the same."""

import json
import shutil
from typing import get_args

import pytest
from command import FIXTURES, torchdoctor

from torchdoctor.diagnosis import baseline, baseline_v1
from torchdoctor.records.reasons import Code, Reason
from torchdoctor.reporters import reasons

STORED = FIXTURES / "released" / "version-1"


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "settings.toml").rename(tmp_path / "pyproject.toml")
    return tmp_path


def fields_of(value, path=""):
    if isinstance(value, dict):
        return {path}.union(*(fields_of(part, f"{path}.{key}") for key, part in value.items()))
    return {path}.union(*(fields_of(part, path) for part in value)) if isinstance(value, list) else {path}


def test_a_baseline_of_version_1_accepts_what_it_did_and_is_rewritten_whole(stored):
    path = stored / baseline.NAME
    before = baseline.load(path).entries
    result = torchdoctor("check", "--format", "json", "--max-growth", "0%", cwd=stored)
    assert (result.status, result.json["baselined"], result.json["findings"]) == (0, 1, [])
    assert [target["status"] for target in result.json["targets"]] == ["checked", "not_checked", "checked"]
    baseline.load(path).save()
    assert json.loads(path.read_text())["version"] == 2 and baseline.load(path).entries == before


@pytest.mark.lengthy
@pytest.mark.parametrize("command", [["check"], ["run", "loop.py"], ["memplan", "plain.py:Plain"]], ids=lambda c: c[0])
def test_a_report_keeps_its_fields_and_fingerprints(stored, command):
    old = json.loads((STORED / f"{command[0]}.json").read_text())
    new = torchdoctor(*command, "--format", "json", "--no-baseline", cwd=stored).json
    assert fields_of(old) <= fields_of(new)
    assert [found["fingerprint"] for found in old["findings"]] == [found["fingerprint"] for found in new["findings"]]


@pytest.mark.parametrize(
    ("sentence", "now"),
    [
        ("RuntimeError in forward", [Reason("raised", "RuntimeError")]),
        ("timed out after 300 s while running step 3, at train.py:9 (--timeout)", [Reason("timeout")]),
        ("syntax error at a.py:3: '(' was never closed", [Reason("unreadable")]),
        (
            "too large to compute here, so probed without values: NaN and batches were not checked",
            [Reason("no-values")],
        ),
        (
            "no guess got through forward; the nearest raised ValueError at src/a.py:7: too many values to unpack",
            [Reason("no-guess-ran", cause=Reason("exception", "ValueError"))],
        ),
        (
            "forward could not run on cuda: the Triton kernel `add` needs a real GPU (a.py:4); "
            "the process was killed by SIGKILL while training on mps, step 1",
            [Reason("probe-failed", cause=Reason("needs-gpu")), Reason("killed", "SIGKILL")],
        ),
        (
            "the script needs to connect to example.org: pass --allow-network (URLError at a.py:3: <urlopen error>)",
            [Reason("needs-network", cause=Reason("exception", "URLError"))],
        ),
        ("FileNotFoundError at train.py:5: [Errno 2] No such file", [Reason("exception", "FileNotFoundError")]),
    ],
)
def test_a_gap_in_words_becomes_its_codes(sentence, now):
    entry = baseline.Entry(gaps=baseline_v1.gap_keys(sentence))
    assert entry.accepts(now) and not entry.accepts([*now, Reason("missing-package", "timm")])


def test_every_code_has_words():
    assert set(reasons.WORDS) == set(get_args(Code))
