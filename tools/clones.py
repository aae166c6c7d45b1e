"""Run the training scripts of public repositories with no data, and print how far each got and every alarm.

LIST is a file of `benchmarks/clones/`. FOLDER holds a checkout of each repository, named `owner+name`, from which the
paths under `removed` have been deleted.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def run(entry: dict[str, Any], checkouts: Path, flags: list[str]) -> tuple[Any, float]:
    flags = [*flags, "--stand-in", "--quiet", "--format", "json", *["--nproc-per-node", "1"] * entry["torchrun"]]
    command = [sys.executable, "-m", "torchdoctor", "run", *flags, entry["script"], "--", *entry["arguments"]]
    folder, started = checkouts / entry["repository"].replace("/", "+") / entry["folder"], time.monotonic()
    paths = entry.get("environment", {}).get("PYTHONPATH"), os.environ.get("PYTHONPATH")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout), time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `torchdoctor run`.")
    parser.add_argument("list", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", help="parts of repositories' names")
    parser.add_argument("--jobs", type=int, default=1)
    arguments, flags = parser.parse_known_args()
    entries = [json.loads(line) for line in arguments.list.read_text().splitlines()]
    entries = [entry for entry in entries if any(part in entry["repository"] for part in arguments.only or [""])]
    trained = checked = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for entry, (report, seconds) in zip(
            entries, pool.map(lambda e: run(e, arguments.folder, flags), entries), strict=True
        ):
            (target,) = report["targets"]
            steps = len(target["run"]["steps"]) * (target["run"]["counted_by"] == "update")
            trained, checked = trained + bool(steps), checked + (target["status"] == "checked")
            print(
                f"{entry['repository']}: {steps} steps, {target['status']}, {seconds:.0f} s: {target['reason'] or ''}"
            )
            for found in report["findings"]:
                if found["severity"] != "note":
                    print(f"  ALARM {found['file']}:{found['line']} {found['rule']}: {found['message']}")
            sys.stdout.flush()
    print(f"{trained} of {len(entries)} reach an optimizer step; {checked} are wholly checked")


if __name__ == "__main__":
    main()
