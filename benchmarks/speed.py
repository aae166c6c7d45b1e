"""Whole-process wall time, as a ratio to `python -c "import torch"` in the same run. Exits 1 if a limit is passed.

python benchmarks/speed.py [--repeats N] [speed] [scaling] [peers]
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
GIB = 1 << 30
BASELINE = [sys.executable, "-c", "import torch"]
_GPT = "import torch, gpt; model, (ids,) = gpt.GPT(), gpt.get_inputs(); "
_ADAM = "torch.optim.Adam(model.parameters())"
PEERS = {
    "torch": f"o = {_ADAM}\nfor _ in range(3): model(ids).square().mean().backward(); o.step(); o.zero_grad()",
    "torchinfo": "import torchinfo; torchinfo.summary(model, input_data=ids)",
    "torchlens": "import torchlens; torchlens.trace(model, ids)",
    "torchtest2": "import torchtest2; torchtest2.check_model(model, ids)",
}


missed: list[str] = []


def ours(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "torchdoctor", *map(str, arguments)]


def check(*arguments: object) -> list[str]:
    return ours("check", *arguments, "--no-cache")


def seconds(command: list[str], status: int = 0) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == status, (command, done.stdout, done.stderr)
    return time.perf_counter() - start


def ratio(command: list[str], baseline: list[str], repeats: int) -> float:
    """The median of adjacent pairs, so that a change in the machine's load touches both sides."""
    return statistics.median(seconds(command) / seconds(baseline) for _ in range(repeats))


def cost(command: list[str], status: int = 0) -> tuple[float, int]:
    """Seconds, and the most that its processes held together. A page that they share counts once."""
    start, most = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # one ended meanwhile
            most = max(most, sum(each.memory_full_info().pss for each in (process, *process.children(True))))
        time.sleep(0.2)
    assert process.returncode == status, command
    return time.perf_counter() - start, most


def show(work: str, measured: float, limit: float | None = None, unit: str = "×") -> float:
    missed.extend([work] if limit and measured > limit else [])
    print(f"{work:<52}{measured:6.2f}{unit}" + (f"  (at most {limit:.3g}{unit})" if limit else ""), flush=True)
    return measured


def after_a_save(repeats: int) -> float:
    file, ratios = Path("small.py"), []
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(ours("check", file, "--watch"), **pipes) as process:
        for number in range(repeats + 1):
            start = time.perf_counter()
            file.write_text(file.read_text() + f"# {number}\n" * bool(number))
            assert process.stderr.readline().startswith("watching")
            ratios.append((time.perf_counter() - start) / seconds(BASELINE))
        process.send_signal(signal.SIGTERM)
    return statistics.median(ratios[1:])


def speed(repeats: int) -> None:
    seconds(ours("check", "small.py"))  # fills our cache, and those of bytecode and of the disk
    for work, command, limit in [
        ("check again, with nothing changed", ours("check", "small.py"), 0.2),
        ("--help", ours("--help"), 0.2),
        ("check, a small model", ours("check", "small.py", "--no-cache"), 1.1),
        ("check, the small GPT", check("gpt.py"), 2),
        ("memplan, a small model", ours("memplan", "small.py"), 2),
    ]:
        show(work, ratio(command, BASELINE, repeats), limit)
    show("check --watch, after a small model is saved", after_a_save(repeats), 0.3)
    for work, target in ("a cell applied 1,000 times", "cell.py"), ("300 narrow blocks", "deep.py"):
        show(f"check, {work}", ratio(check(target), BASELINE, min(repeats, 3)), 5)
    for work, target in ("ResNet-50", "resnet50.py"), ("a GPT-2 of 124M", "gpt2.py:build"):
        show(f"check, {work}", ratio(check(target), BASELINE, min(repeats, 3)), 4)
        show("  its memory", cost(check(target))[1] / GIB, 2, " GiB")
    os.chdir(shutil.copytree(HERE / "images", "../images"))
    seconds([sys.executable, "make_data.py"])
    script = "--set", "train.epochs=8"  # of twelve steps each
    watched, plain = ours("run", "train.py", "--", *script), [sys.executable, "train.py", *script]
    show("run, 96 steps of an image project, against python", ratio(watched, plain, min(repeats, 3)), 1.5)
    os.chdir("../models")


def copies(count: int) -> Path:
    (folder := Path(f"../{count} copies")).mkdir()
    for number in range(count):
        shutil.copy("small.py", folder / f"small_{number}.py")
    return folder


def with_faults(count: int) -> Path:
    """Each branch is cut off by a line of its own."""
    lines = [
        "import torch",
        "class Net(torch.nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        *(f"        self.layer_{n} = torch.nn.Linear(4, 4)" for n in range(count + 1)),
        "    def forward(self, x):",
        *(f"        x = x + self.layer_{n}(x.tanh()).data" for n in range(count)),
        f"        return self.layer_{count}(x)",
        "Net()(torch.randn(3, 4))",
    ]
    (file := Path(f"../faults_{count}.py")).write_text("\n".join(lines))
    return file


def scaling(_: int) -> None:
    for what, few, command, status in [
        ("files", 3, lambda count: check(copies(count)), 0),
        ("layers", 30, lambda count: check("deep.py", "--init", f"depth={count}"), 0),
        ("steps", 1000, lambda count: ours("run", "endless.py", "--steps", count), 0),
        ("findings", 20, lambda count: check(with_faults(count)), 1),
    ]:
        small, large = cost(command(few), status), cost(command(10 * few), status)
        for measure, one, other in zip(("time", "memory"), small, large, strict=True):
            show(f"ten times the {what} ({10 * few:,} against {few:,}): {measure}", other / one, 12)


def peers(repeats: int) -> None:
    times = {}
    for name, code in PEERS.items():
        if importlib.util.find_spec(name):
            work, command = "three plain steps" if name == "torch" else name, [sys.executable, "-c", _GPT + code]
            times[name] = show(f"{work}, the small GPT, on the CPU alone", ratio(command, BASELINE, repeats))
    best = min(times[name] for name in ("torch", "torchlens") if name in times)
    show("check, the same, on three devices", ratio(check("gpt.py"), BASELINE, repeats), best)


def main() -> None:
    parts = {part.__name__: part for part in (speed, scaling, peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--repeats", type=int, default=5)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:  # away from this repository, which `check` would search for scripts
        os.environ["XDG_CACHE_HOME"] = os.path.join(scratch, "cache")
        os.chdir(shutil.copytree(HERE / "models", os.path.join(scratch, "models")))
        for name in asked.parts:
            parts[name](asked.repeats)
    sys.exit(f"over the limit: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
