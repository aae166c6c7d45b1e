"""The paths that macOS and Windows take, run here with what they lack taken away. `system.py` has them all."""

import ast

import pytest
from command import FIXTURES, ROOT, as_a_process, with_site, write_files
from expectations import expected_in, found_in

from torchdoctor import system

POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
POSIX_NAMES = {
    "os": {"fork", "killpg", "setpgid", "setsid", "getpgid", "getuid", "geteuid", "mkfifo", "sched_getaffinity"}
    | {"register_at_fork", "wait", "wait4", "uname", "nice", "O_PATH", "O_NONBLOCK", "WNOHANG"},
    "signal": {"SIGKILL", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGHUP", "SIGPIPE", "SIGCHLD", "alarm", "setitimer"},
    "faulthandler": {"register"},
    "mmap": {"MAP_PRIVATE", "PROT_READ"},
}


def posix_uses(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name) if name in POSIX_NAMES.get(module, ()):
                yield f"{module}.{name}"
            case ast.Import(names=names):
                yield from POSIX_MODULES & {alias.name for alias in names}
            case ast.ImportFrom(module=module, names=names):
                yield from (a.name for a in names if module in POSIX_MODULES or a.name in POSIX_NAMES.get(module, ()))


def test_only_one_module_makes_posix_calls():
    users = {file.name: uses for file in (ROOT / "torchdoctor").rglob("*.py") if (uses := list(posix_uses(file)))}
    assert set(users) == {"system.py"}, users


# torch and psutil are builds for Linux, so only our own module is told of another system.
ELSEWHERE = """
import multiprocessing, os, signal, sys, types
import psutil

multiprocessing.set_start_method("spawn")
lacking = ["fork", "sched_getaffinity", "O_PATH"]
if {platform!r} == "win32":
    lacking += ["killpg", "setpgid", "SIGUSR1", "pthread_kill"]
    sys.modules.update(dict.fromkeys(["fcntl", "pty", "pwd", "grp", "resource", "termios", "tty"]))
for name in lacking:
    vars(os).pop(name, None), vars(signal).pop(name, None)
from torchdoctor import system
system.sys = types.SimpleNamespace(**vars(sys) | dict(platform={platform!r}))
"""
WITH_WORKERS = """
    import torch
    from torch.utils.data import DataLoader

    if __name__ == "__main__":
        model = torch.nn.Linear(4, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in DataLoader(torch.randn(4000, 4), 8, num_workers=1):
            model(batch.cuda()).square().mean().backward()  # error: uncleared-gradient
            optimizer.step()
        torch.save(model.state_dict(), "model.pt")
"""
SAMPLES = {
    "darwin": ["attention/bug", "autoencoder/bug", "packed_dropout/bug_data", "future-leak/faulty"],
    "win32": ["encoder/bug", "wide_mlp/bug", "fatal-signal/faulty"],
}


def as_on(platform, folder):
    return with_site(folder, ELSEWHERE.format(platform=platform)) if system.CAN_FORK else None


@pytest.mark.lengthy
@pytest.mark.parametrize("platform", SAMPLES)
def test_the_findings_are_the_same_on_another_system(platform, tmp_path):
    env = as_on(platform, tmp_path)
    folders = ROOT / "scenarios", FIXTURES / "check"
    files = [file for name in SAMPLES[platform] for top in folders if (file := top / f"{name}.py").exists()]
    assert len(files) == len(SAMPLES[platform])
    wanted = ",".join(rule for file in files for *_, rule in expected_in(file))  # each job imports torch
    report = as_a_process("check", *files, "--device", "cuda", "--select", wanted, "--format", "json", env=env).json
    for file in files:
        assert found_in(report, file.relative_to(ROOT).as_posix()) == expected_in(file), file


@pytest.mark.lengthy
@pytest.mark.parametrize("platform", SAMPLES)
def test_a_script_is_watched_and_guarded_on_another_system(platform, tmp_path):
    env = as_on(platform, tmp_path)
    write_files(tmp_path, {"train.py": WITH_WORKERS})
    report = as_a_process("run", "train.py", "--steps", 12, "--format", "json", cwd=tmp_path, env=env).json
    assert found_in(report, "train.py") == expected_in(tmp_path / "train.py")
    assert report["targets"][0]["run"]["diverted_writes"] == ["model.pt"] and not (tmp_path / "model.pt").exists()


def test_a_crash_on_windows_is_a_fatal_signal():
    assert [system.cause_of_death(status) for status in (0xC0000005, -11, 3)] == ["SIGSEGV", "SIGSEGV", None]
