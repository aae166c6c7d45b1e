"""Calls that some operating system lacks are all in `system.py`."""

import ast

from command import ROOT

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
