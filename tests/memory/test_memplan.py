"""`memplan` on real models and scripts."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command import FIXTURES, torchdoctor

from torchdoctor.planning import judgement
from torchdoctor.records.job import Job, Options, Script, Target
from torchdoctor.records.plan import Plan
from torchdoctor.records.scenario import Scenario
from torchdoctor.reporters import reasons

FOLDER = FIXTURES / "memplan"
MIB = 1 << 20
pytestmark = pytest.mark.xdist_group("memplan")


def plans(*arguments, cwd=FOLDER):
    result = torchdoctor("memplan", "--format", "json", *arguments, cwd=cwd)
    return result.status, result.json["plans"]


def planned(workers, job, **changes):
    (outcome,) = workers.trace(job, [Scenario(**changes)], again=True)
    plan = Plan("model", None, job.device, reason=outcome.reason)
    return judgement.of(plan, outcome.traced) if outcome.traced else plan


@pytest.fixture(scope="module")
def encoder(workers):
    (found,) = workers.find([Target(str(FOLDER / "models.py"), "Encoder")], Options(("cuda",), steps=2))
    usual = planned(workers, found.job, batch=64).memory
    return lambda **changes: (usual, planned(workers, found.job, **{"batch": 64, **changes}))


def script(workers, *arguments, **changes):
    options, how = Options(("cuda",), steps=5), Script(arguments, ("cuda",))
    job = Job("trace-script", Target(str(FOLDER / "train.py")), options, "cuda", script=how)
    return planned(workers, job, **changes)


@pytest.mark.lengthy
def test_the_cpu_plan_is_what_the_real_allocator_reports():
    real = json.loads(subprocess.check_output([sys.executable, "-B", Path(__file__).with_name("real_peak.py"), FOLDER]))
    status, found = plans("models.py", "--device", "cpu")
    assert status == 0
    assert {plan["target"]: plan["peak_allocated_bytes"] for plan in found} == pytest.approx(real, rel=0.005)


def test_the_wide_perceptron_does_not_fit_and_nothing_would_help():
    status, (plan,) = plans("funnel.py", "--gpu", "h100")
    assert (status, plan["parameters"], plan["fits"], plan["max_batch"]) == (1, 378_631_022_894, False, 0)
    assert (plan["runs_out"]["file"], plan["runs_out"]["line"]) == ("funnel.py", 13)
    assert plan["remedies"] == []
    assert plan["not_enough"]


@pytest.mark.lengthy
def test_an_expression_leaves_no_file_in_its_plan():
    result = torchdoctor("memplan", "nn.Linear(347904, 317644)", "--batch", 8)
    assert result.status == 0
    assert result.out.startswith("nn.Linear(347904, 317644) needs 2,0")
    assert "f32[8,347904]" in result.out
    assert ".py" not in result.out


@pytest.mark.lengthy
def test_check_and_memplan_give_one_figure():
    arguments = "models.py:Encoder", "--format", "json"
    (checked,) = torchdoctor("check", *arguments, "--device", "cpu", "--steps", 1, cwd=FOLDER).json["targets"]
    assert checked["peak_bytes"] == plans("models.py:Encoder")[1][0]["peak_allocated_bytes"]


@pytest.mark.parametrize(
    ("changes", "part", "least", "most"),
    [
        ({"seq_len": 128}, "activations", 0.49, 0.51),
        ({"accumulate": 4}, "activations", 0.24, 0.26),
        ({"dtype": "bfloat16"}, "parameters", 0.5, 0.5),
        ({"autocast": "bfloat16"}, "activations", 0.5, 0.75),
        ({"checkpointing": True}, "activations", 0.2, 0.5),
        ({"optimizer": "sgd"}, "optimizer_state", 0, 0),
        ({"inference": True}, "optimizer_state", 0, 0),
        ({"gpus": 4, "strategy": "fsdp"}, "optimizer_state", 0.25, 0.25),
    ],
)
def test_each_change_is_really_applied(encoder, changes, part, least, most):
    usual, changed = encoder(**changes)
    assert changed.reason is None
    assert least <= getattr(changed.memory.breakdown, part) / getattr(usual.breakdown, part) <= most


def test_ddp_adds_a_copy_of_the_gradients_and_is_called_a_formula(encoder):
    usual, changed = encoder(gpus=2)
    assert changed.memory.allocated - usual.allocated == pytest.approx(changed.parameter_bytes, rel=0.5)
    assert any("formula" in assumption.text for assumption in changed.assumptions)


def test_a_script_gets_a_largest_batch_and_writes_nothing(tmp_path):
    shutil.copy(FOLDER / "train.py", tmp_path)
    status, (plan,) = plans("--run", "train.py", "--gpu-memory", "1800MiB", "--steps", 4, "--", "cuda", cwd=tmp_path)
    assert (status, plan["fits"], plan["batch"]) == (0, True, 16)
    assert 16 < plan["max_batch"] < 400
    assert plan["breakdown"]["optimizer_state_bytes"] == 2 * plan["parameter_bytes"]
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_changes_reach_into_a_script(workers):
    plan = script(workers, "cuda", dtype="bfloat16", optimizer="sgd", accumulate=2)
    assert (plan.reason, plan.parameter_bytes) == (None, 2 * plan.parameters)
    assert plan.memory.allocated < 3.5 * plan.parameter_bytes


def test_a_torchrun_script_is_traced_as_its_first_rank(workers):
    job = Job("trace-script", Target(str(FOLDER / "ranks.py")), Options(("cuda",), steps=2), "cuda")
    plan = planned(workers, job, gpus=4)
    assert plan.memory.breakdown.gradients == pytest.approx(2 * plan.parameter_bytes, rel=0.001)
    assert "give --gpus" in reasons.words(planned(workers, job).reason)


def test_a_script_that_keeps_growing_has_no_verdict(workers):
    assert "grows by 16.00 MiB" in reasons.words(script(workers, "cuda", "--keep").reason)


@pytest.mark.parametrize(("arguments", "words"), [(["cpu"], "never moves to cuda"), ([], "IndexError")])
def test_a_script_that_shows_nothing_has_no_plan(workers, arguments, words):
    plan = script(workers, *arguments)
    assert plan.memory is None
    assert words in reasons.words(plan.reason)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_a_transformers_model_needs_only_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    status, (plan,) = plans(f"hf:{tmp_path}", "--batch", 4, "--seq-len", 256, "--checkpointing")
    assert (status, plan["parameters"], plan["reason"]) == (0, 124_439_808, None)
    assert plan["inputs"] == ["input_ids=i64[4,256]", "labels=i64[4,256]"]
