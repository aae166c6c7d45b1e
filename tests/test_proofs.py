"""What is proved of a healthy model, and the picture of a leak, in each report and from each entry."""

import random

import pytest
import torch
from command import FIXTURES, ROOT
from command import torchdoctor as command
from watched import job_for, reports_of

import torchdoctor
from torchdoctor.worker.analyses.masks import is_triangular

LEAKING = ROOT / "examples" / "next_token.py"
PROVED = {
    "future-leak/mended_optional_mask.py": {"causal", "ignores-padding", "stateless", "survives-reload"},
    "future-leak/faulty_optional_mask.py": {"stateless", "survives-reload"},
    "cache-mismatch/mended.py": {"causal", "cache-matches", "stateless", "survives-reload"},
    "cannot-overfit/mended.py": {"uses-inputs", "fits-one-batch", "stateless", "survives-reload"},
    "positions-ignored/mended.py": {"stateless", "survives-reload"},  # an encoder
    "reload-differs/faulty.py": {"stateless"},
}
SCRIPT = """
model = NextToken()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    ids = torch.randint(100, (4, 13))
    optimizer.zero_grad()
    F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    optimizer.step()
"""
ONE_AHEAD = [[step <= output + 1 for step in range(8)] for output in range(8)]


def test_only_what_was_tested_and_held_is_proved():
    report = command("check", *PROVED, "--device", "cpu", "--format", "json", cwd=FIXTURES / "check").json
    proved = {target["file"]: set(target["proved"]) for target in report["targets"]}
    proved["future-leak/faulty_optional_mask.py"].discard("ignores-padding")
    assert proved == PROVED


def test_every_report_shows_the_grid_and_what_held():
    scope = {"__name__": "next_token"}
    exec(compile(LEAKING.read_text(encoding="utf-8"), LEAKING, "exec"), scope)
    result = torchdoctor.check(scope["NextToken"], torch.randint(100, (4, 12)), device="cpu")
    (leak,) = result.to_dict()["findings"]
    assert (leak["rule"], leak["line"], leak["grid"]) == ("future-leak", 17, {"input": "ids", "reached": ONE_AHEAD})
    text, page = result.render("text"), result.render("html")
    assert "2 ■ ■ ■ X · · · ·" in text and page.count('<td class="ahead">') == 7
    assert all("evaluation leaves no trace; survives save and load" in report for report in (text, page))


@pytest.mark.parametrize("reach, rules", [("+ 1", ["future-leak"]), ("", [])])
def test_run_proves_with_the_scripts_own_batch_and_loss(tmp_path, reach, rules):
    model = LEAKING.read_text(encoding="utf-8").partition("if __name__")[0].replace("+ 1", reach)
    (script := tmp_path / "train.py").write_text(model + SCRIPT, encoding="utf-8")
    (report,) = reports_of([job_for(script)])
    proved = {proof.quality for proof in report.targets[0].proved}
    assert [finding.rule for finding in report.findings] == rules
    assert "fits-one-batch" in proved and ("causal" in proved) == (not rules)


def test_a_triangle_is_known_whatever_its_values_and_no_other_pattern_is():
    draw = random.Random(0)
    for _ in range(50):
        size, (kept, hidden) = draw.randint(4, 12), draw.sample([0, 1, -1e4, float("-inf")], 2)
        mask = torch.where(torch.ones(size, size, dtype=torch.bool).tril(draw.randint(-1, 1)), kept, hidden).float()
        assert is_triangular(mask) and is_triangular(mask.T.expand(2, 3, size, size))
        mask[size - 1, 1] = hidden
        assert not is_triangular(mask)
