"""Whole-process wall time, as a ratio to `python -c "import torch"` in the same run. Exits 1 if a limit is passed."""

import argparse
import importlib.util
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MODELS = Path(__file__).parent / "models"
BASELINE = [sys.executable, "-c", "import torch"]
_GPT = "import torch, gpt; model, (ids,) = gpt.GPT(), gpt.get_inputs(); "
_ADAM = "torch.optim.Adam(model.parameters())"
PEERS = {
    "torch": f"o = {_ADAM}\nfor _ in range(3): model(ids).square().mean().backward(); o.step(); o.zero_grad()",
    "torchinfo": "import torchinfo; torchinfo.summary(model, input_data=ids)",
    "torchlens": "import torchlens; torchlens.trace(model, ids)",
    "torchtest2": "import torchtest2; torchtest2.check_model(model, ids)",
}


def ours(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "torchdoctor", *map(str, arguments)]


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=MODELS, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def ratio(command: list[str], baseline: list[str], repeats: int) -> float:
    """The median of adjacent pairs, so that a change in the machine's load touches both sides."""
    return statistics.median(seconds(command) / seconds(baseline) for _ in range(repeats))


def copies(folder: Path, count: int) -> Path:
    (folder := folder / str(count)).mkdir(exist_ok=True)
    for number in range(count):
        shutil.copy(MODELS / "small.py", folder / f"small_{number}.py")
    return folder


def most_resident(command: list[str]) -> int:
    """Of the command's own process and its largest worker, added."""
    process, own, worker = psutil.Popen(command, cwd=MODELS, stdout=subprocess.DEVNULL), 0, 0
    while process.poll() is None:
        try:
            own = max(own, process.memory_info().rss)
            worker = max([worker, *(child.memory_info().rss for child in process.children(recursive=True))])
        except psutil.Error:
            pass
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return own + worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, missed = parser.parse_args().repeats, []

    def show(work: str, measured: float, limit: float | None = None) -> None:
        missed.extend([work] if limit and measured > limit else [])
        print(f"{work:<46}{measured:6.2f}×" + (f"  (at most {limit}×)" if limit else ""), flush=True)

    seconds(ours("check", "small.py"))  # fills the caches of bytecode and of the disk
    with tempfile.TemporaryDirectory() as scratch:
        few, many = copies(Path(scratch), 3), copies(Path(scratch), 30)
        for work, command, limit in [
            ("--help", ours("--help"), 0.2),
            ("explain", ours("explain", "gradient-cut"), 0.2),
            ("check, small model", ours("check", "small.py"), 1.2),
            ("check, small GPT", ours("check", "gpt.py"), 2),
            ("check, folder of 30", ours("check", many), 6),
            ("memplan, small model", ours("memplan", "small.py"), 2),
        ]:
            show(work, ratio(command, BASELINE, repeats), limit)
        show("ten times the files (30 against 3)", ratio(ours("check", many), ours("check", few), 1), 12)
    deep, shallow = (ours("check", "small.py", "--init", f"depth={n}", "--fail-on", "error") for n in (300, 30))
    show("ten times the layers (300 against 30)", ratio(deep, shallow, 1), 12)
    long, short = (ours("run", "endless.py", "--steps", steps) for steps in (10_000, 1000))
    show("ten times the steps (10,000 against 1,000)", ratio(long, short, 1), 12)
    show("resident memory, 10,000 steps against 1,000", most_resident(long) / most_resident(short), 1.05)
    for name, code in PEERS.items():
        if importlib.util.find_spec(name):
            work = "three plain steps" if name == "torch" else name
            show(f"{work}, small GPT, cpu only", ratio([sys.executable, "-Wignore", "-c", _GPT + code], BASELINE, 3))
    sys.exit(f"over the limit: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
