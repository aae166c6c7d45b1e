"""What `run` says of a loop beside its findings, and where it places a setting's fault."""

import pytest
from command import FIXTURES, torchdoctor, write_files

from torchdoctor import system

pytestmark = pytest.mark.lengthy
FOLDER = FIXTURES / "run"
SLEEPY = """
    import time, torch
    from torch.utils.data import DataLoader, DistributedSampler

    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.randn(4)

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = Slow(range(16))
    sampler = DistributedSampler(data) if torch.distributed.is_initialized() else None
    for batch in DataLoader(data, 2, sampler=sampler):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
"""


def run(script, *flags, cwd=FOLDER):
    return torchdoctor("run", script, *flags, "--format", "json", cwd=cwd).json


def test_a_step_is_split_into_its_phases_and_one_process_is_told_of_ranks(tmp_path):
    write_files(tmp_path, {"train.py": SLEEPY})
    (target,) = run("train.py", cwd=tmp_path)["targets"]
    seconds = target["run"]["step_seconds"]
    assert list(seconds) == ["data", "forward", "backward", "optimizer", "rest"] and seconds["data"] >= 0.04
    assert "--nproc-per-node" in " ".join(target["notes"])


@pytest.mark.skipif(not system.CAN_FORK, reason="the resume test needs a fork")
@pytest.mark.parametrize(
    "rule, quality",
    [("resume-differs", "resumes"), ("schedule-rate", "schedule-fits"), ("validation-overlap", "held-out")],
)
def test_only_the_mended_loop_is_proved(rule, quality):
    proved = [run(f"{rule}/{name}.py")["targets"][0]["proved"] for name in ("faulty", "mended")]
    assert [quality in each for each in proved] == [False, True]


def test_a_setting_in_a_yaml_file_is_blamed_there(tmp_path):
    source = (FOLDER / "sorted-classes" / "mended.py").read_text(encoding="utf-8")
    script = "import yaml\nsettings = yaml.safe_load(open('train.yaml'))\n"
    script += source.replace("shuffle=True", "shuffle=settings['shuffle']")
    write_files(tmp_path, {"train.py": script, "train.yaml": "epochs: 2\nshuffle: false\n"})
    (found,) = run("train.py", cwd=tmp_path)["findings"]
    assert (found["rule"], found["file"], found["line"]) == ("sorted-classes", "train.yaml", 2)
