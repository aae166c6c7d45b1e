"""A result is reused only while all that it came from is the same. `--watch` waits for that to end."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from command import COMMAND, heed_interrupts, torchdoctor, write_files

from torchdoctor.source import marks
from torchdoctor.supervisor.cache import CLOCK_GRAIN

PROJECT = {
    "model.py": """
        import glob, json, os
        import numpy, torch
        from torch import nn
        from parts import passing

        try:
            from local_settings import CUT
        except ImportError:
            CUT = False


        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)
                with open("conf/settings.json") as file:
                    self.choices = [CUT, json.load(file)["cut"], os.path.exists("conf/cut"), glob.glob("extra/*")]
                self.choices += [os.environ.get("CUT"), numpy.fromfile("conf/flag.bin", "u1")[0]]

            def forward(self, x):
                y = passing.on(self.first(x).tanh())
                return self.last(y.data if any(self.choices) else y)


        def get_inputs():
            return [torch.randn(3, 4)]
    """,
    "parts/__init__.py": "",
    "parts/passing.py": "def on(y):\n    return y     \n",
    "conf/settings.json": '{"cut": 0}',
    "conf/flag.bin": b"\0",
    "extra/.keep": "",
}
CHANGES = {
    "parts/passing.py": "def on(y):\n    return y.data\n",
    "conf/settings.json": '{"cut": 1}',
    "conf/flag.bin": b"\1",
    "conf/cut": "",
    "extra/new": "",
    "local_settings.py": "CUT = True",
}


def saved(folder, files):
    write_files(folder, files)
    time.sleep(2 * CLOCK_GRAIN)


def checked(folder, *flags, **options):
    """The exit status, and whether it came from the cache."""
    result = torchdoctor(
        "check", "model.py", "--device", "cpu", "--select", "gradient", "-v", *flags, cwd=folder, **options
    )
    return result.status, "nothing has changed" in result.err


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_anything_that_was_read_is_seen(name, tmp_path):
    saved(tmp_path, PROJECT)
    assert [checked(tmp_path), checked(tmp_path)] == [(0, False), (0, True)]
    before = (tmp_path / name).stat() if name in PROJECT else None
    saved(tmp_path, {name: CHANGES[name]})
    if before:  # neither its size nor its time gives it away
        os.utime(tmp_path / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checked(tmp_path) == (1, False)


@pytest.mark.lengthy
def test_flags_variables_and_damage_are_seen_and_the_project_gains_nothing(tmp_path):
    saved(tmp_path, PROJECT)
    files = sorted(tmp_path.rglob("*"))
    first, again = (torchdoctor("check", "model.py", "--format", "json", cwd=tmp_path).out for _ in range(2))
    assert first == again and sorted(tmp_path.rglob("*")) == files
    assert [checked(tmp_path), checked(tmp_path, "--no-cache"), checked(tmp_path, "--steps", 3)] == [(0, False)] * 3
    assert checked(tmp_path, env={**os.environ, "CUT": "1"}) == (1, False)
    if sys.platform == "linux":
        for entry in Path(os.environ["XDG_CACHE_HOME"], "torchdoctor").iterdir():
            entry.write_bytes(entry.read_bytes()[:-9])
        assert checked(tmp_path) == (0, False)


@pytest.mark.parametrize("line", ["os.system('')", "os.abort()"])
def test_what_might_go_another_way_is_not_kept(line, tmp_path):
    saved(tmp_path, PROJECT | {"parts/passing.py": f"import os\ndef on(y):\n    {line}\n    return y\n"})
    assert not checked(tmp_path)[1] and not checked(tmp_path)[1]


def test_a_save_during_a_check_and_a_new_version_of_a_package_are_seen(tmp_path):
    saved(tmp_path, {"model.py": "", "site-packages/lib-1.0.dist-info/METADATA": "", "site-packages/lib.py": ""})
    folder, file = os.path.join(tmp_path, "site-packages", ""), str(tmp_path / "model.py")
    held, start = marks.of([folder]), time.time() - CLOCK_GRAIN
    assert marks.still_hold(held) and not marks.changed_since([file], start)
    saved(tmp_path, {"model.py": "", "site-packages/lib-2.0.dist-info/METADATA": ""})
    assert not marks.still_hold(held) and marks.changed_since([file], start)


@pytest.mark.lengthy
@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_watch_answers_each_save_and_outlives_a_mistake(tmp_path):
    saved(tmp_path, PROJECT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "preexec_fn": heed_interrupts}
    with subprocess.Popen([*COMMAND, "check", "model.py", "--watch", "-q"], cwd=tmp_path, **pipes) as process:

        def answer():
            return "".join(iter(lambda: process.stdout.readline() or 1 / 0, "watching for changes; Ctrl+C ends it\n"))

        try:
            assert "error" not in answer()
            write_files(tmp_path, {"parts/passing.py": CHANGES["parts/passing.py"]})
            assert "gradient-cut" in answer()
            (tmp_path / "model.py").rename(tmp_path / "away")
            assert "error: " in answer()
            write_files(tmp_path, PROJECT)
            assert "error" not in answer()
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 130
