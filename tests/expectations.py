"""What a fixture says of itself.

`# error: gradient-cut` marks each line where a finding belongs, and there may be no others. A first line of
`# flags: --device mps` gives the command's options.
"""

import re
import shlex

from torchdoctor import rules

_ON_ANY_DEVICE = {"gradient", "batch", "mode", "leak", "state", "dataflow", "loss", "speed"}
_OF_MOVES = ("unregistered", "layer-in-forward", "inplace")
_MARK = re.compile(r"#\s*(error|warning|note): ([a-z0-9-]+)")


def flags_of(path):
    first = path.read_text(encoding="utf-8").partition("\n")[0]
    return tuple(shlex.split(first.removeprefix("# flags:"))) if first.startswith("# flags:") else ()


def quick_flags(path):
    """A fixture whose findings are the same on every device is probed on one."""
    names = {path.parent.name, *(rule for _, _, rule in expected_in(path))}
    families = {rules.named(name).family if name in rules.names() else None for name in names}
    needs_devices = not families <= _ON_ANY_DEVICE or any(name.startswith(_OF_MOVES) for name in names)
    return flags_of(path) or (() if needs_devices else ("--device", "cpu"))


def expected_in(path):
    lines = enumerate(path.read_text(encoding="utf-8").split("\n"), 1)
    return sorted((number, *mark) for number, line in lines for mark in _MARK.findall(line))


def counts(family, rule, file):
    """Much correct code is slow, and a busy machine slows the rest. Such a note counts only in its own fixtures."""
    return family != "speed" or rule in file


def found_in(report, file):
    found = (f for f in report["findings"] if f["file"] == file and counts(f["family"], f["rule"], file))
    return sorted((f["line"], f["severity"], f["rule"]) for f in found)


def is_variant(path):
    """One of a rule's further fixtures. `test_names.py` alone runs these, reworded: twice would take too long."""
    return path.stem.startswith(("faulty_", "mended_")) and (path.parent / "faulty.py").exists()
