"""Run the command as a user would."""

import json
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "torchdoctor"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def torchdoctor(*arguments, cwd=ROOT, env=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=900
    )
    result = Result(done.returncode, done.stdout.decode(), done.stderr.decode())
    assert "Traceback (most recent call last)" not in result.out + result.err, result.err
    return result


def heed_interrupts():
    """For `preexec_fn`: a suite that a shell started in the background hands down an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_indented = isinstance(content, str) and content.startswith("\n ")
        text = textwrap.dedent(content) if is_indented else content
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
