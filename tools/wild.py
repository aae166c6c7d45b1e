"""Check code that nobody here wrote, and print the coverage and every alarm.

Each argument is a folder of checkouts. `--libraries` adds architectures from torchvision, timm and transformers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from architectures import write_files


def check(folder: Path, flags: list[str]) -> Any:
    command = [sys.executable, "-m", "torchdoctor", "check", ".", "--format", "json", *flags]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)


def measure(title: str, folders: list[Path], flags: list[str]) -> None:
    statuses: Counter[str] = Counter()
    ran, files, alarmed = 0, set(), set()
    for folder in folders:
        report = check(folder, flags)
        for target in report["targets"]:
            statuses[target["status"]] += 1
            files.add((folder, target["file"]))
            ran += bool(target["iterations"])
            if target["status"] != "checked":
                print(f"{target['status']} {folder.name}/{target['file']}:{target['name']}: {target['reason']}")
        for found in report["findings"]:
            if found["severity"] != "note":
                alarmed.add((folder, found["file"]))
                print(f"ALARM {folder.name}/{found['file']}:{found['line']} {found['rule']}: {found['message']}")
        sys.stdout.flush()
    total = statuses.total() or 1
    print(
        f"{title}: {statuses.total()} models in {len(files)} files; "
        f"{ran} ({ran / total:.0%}) ran forward and backward; "
        f"{statuses['checked']} ({statuses['checked'] / total:.0%}) checked; alarms in {len(alarmed)} files",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `torchdoctor check`.")
    parser.add_argument("corpora", nargs="*", type=Path)
    parser.add_argument("--libraries", action="store_true")
    arguments, flags = parser.parse_known_args()
    if arguments.libraries:
        with tempfile.TemporaryDirectory() as scratch:
            measure("libraries", write_files(Path(scratch)), flags)
    for corpus in arguments.corpora:
        measure(corpus.name, sorted(folder for folder in corpus.iterdir() if folder.is_dir()), flags)


if __name__ == "__main__":
    main()
