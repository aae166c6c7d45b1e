"""Record what this machine's GPU does with the device cases and the memory plans, for the tests to replay.

It needs torch and NumPy alone, and no network. Each part runs in a process of its own.
"""

import argparse
import hashlib
import json
import platform
import re
import sys
from pathlib import Path

import torch
from device_cases import cases_for
from device_outcomes import HERE, outcomes_of, run_script

VERSION = 1
RECORDINGS = HERE / "recordings"
PLANS = HERE.parent / "fixtures" / "devices" / "plans"


def fingerprint(file):
    return hashlib.sha256(file.read_text().encode()).hexdigest()[:12]


def describe_machine():
    common = {"torch": str(torch.__version__), "system": f"{platform.system()} {platform.machine()}"}
    if torch.cuda.is_available():
        card = {"name": torch.cuda.get_device_name(), "capability": torch.cuda.get_device_capability()}
        versions = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        return {"device": "cuda", **card, "gpus": torch.cuda.device_count(), **versions, **common}
    if torch.backends.mps.is_available():
        return {"device": "mps", "name": f"macOS {platform.mac_ver()[0]}", "gpus": 1, **common}
    sys.exit("torch finds no GPU here, so there is nothing to record")


def record(machine, plans, rehearsal=False):
    """A rehearsal puts the simulator in the hardware's place."""
    device = machine["device"]
    recording = {"version": VERSION, "hardware": not rehearsal, "machine": machine, "plans": {}, "failures": {}}

    def attempt(name, part, *arguments):
        """One part's failure must not cost the others their time on the GPU."""
        print(f"recording {name}", file=sys.stderr)
        try:
            return part(*arguments)
        except RuntimeError as error:
            recording["failures"][name] = str(error)
            return {}

    for mode in "plain", "watched":
        recording[mode] = attempt(f"the cases, {mode}", _rehearsed if rehearsal else outcomes_of, device, mode)
    for file in plans if device == "cuda" else ():
        if measured := attempt(file.stem, run_script, "measure_plan.py", "simulated" if rehearsal else "plain", file):
            recording["plans"][file.stem] = {"source": fingerprint(file), **measured}
    return recording


def _rehearsed(device, _):
    seen = outcomes_of(device)
    real = (case.name for case in cases_for(device) if case.on_hardware)
    return {name: {**seen[name], "outcome": "raised" if seen[name]["faults"] else "ran"} for name in real}


def current_cases(recording):
    """Those that have not been edited since."""
    recorded = recording["plain"]
    cases = cases_for(recording["machine"]["device"])
    return [case for case in cases if recorded.get(case.name, {}).get("source") == case.fingerprint]


def surprises(recording):
    """Where the hardware did not do what the simulator does."""
    device = recording["machine"]["device"]
    simulated = outcomes_of(device)
    for case in current_cases(recording):
        plain, watched = recording["plain"][case.name], recording["watched"].get(case.name)
        faults = simulated[case.name]["faults"]
        if plain["outcome"] != ("raised" if faults else "ran"):
            yield f"{case.name}: the simulator finds {faults or 'nothing'}, and the hardware gave {plain}"
        elif watched and (watched["outcome"] != plain["outcome"] or not set(watched["faults"]) <= set(faults)):
            yield f"{case.name}: under torchdoctor the hardware gave {watched}"


def save(recording, folder):
    machine = recording["machine"]
    name = re.sub(r"[^a-z0-9.]+", "-", f"{machine['name']} torch {machine['torch']}".lower())
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / f"{name}.json").write_text(json.dumps(recording, indent=1) + "\n")
    return file


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=RECORDINGS)
    folder = parser.parse_args().folder
    recording = record(describe_machine(), sorted(PLANS.glob("*.py")))
    file = save(recording, folder)
    problems = [*recording["failures"].values(), *surprises(recording)]
    print(*problems, sep="\n")
    print(f"wrote {file}: {len(recording['plain'])} cases, {len(recording['plans'])} plans, {len(problems)} problems")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
