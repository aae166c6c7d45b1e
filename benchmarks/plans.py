"""Compare `memplan` with published peaks of large models, or step times. Each row names its source.

    python benchmarks/plans.py peaks|times|fit [PART_OF_A_NAME...]

`fit` finds the constants of `planning/timing.py`, and their error on each source when that is left out of the fit.
A row that does not count differs from its flags in ways that decide its result, and is only printed.
"""

import json
import pickle
import statistics
import sys
from dataclasses import astuple
from pathlib import Path

from torchdoctor.planning import cards, judgement, subjects, timing
from torchdoctor.records.job import Options, Target
from torchdoctor.records.plan import Plan
from torchdoctor.records.scenario import STEPS, Scenario
from torchdoctor.supervisor.pool import Pool
from torchdoctor.supervisor.tracing import Workers

FOLDER = Path(__file__).resolve().with_name("published")
KEPT = FOLDER.parent.parent / "build" / "plans"  # each row's model, and its last trace
GOALS = {"peaks": (0.05, 0.2), "times": (0.15, 0.4)}  # the median error, and that of nine rows in ten
GUESSES, PULL = timing.Efficiency(0.8, 0.85, 0.65, 0.5, 0.6, 0.85, 0.5, 0.6, 0.5, 1.5, 12, 150), 0.3
SHARES = 9  # the first constants, which cannot pass 1


def settings_of(row):
    pairs = (
        flag.strip().replace("-", "_", flag.split()[0].count("-")).split() for flag in row["flags"].split("--")[1:]
    )
    settings = {name: (int(value[0]) if value[0].isdigit() else value[0]) if value else True for name, *value in pairs}
    return cards.card_for(settings.pop("gpu", None), None), Scenario(**settings)


def target_of(row, folder):
    model, shape = row["model"], ",".join(map(str, row["input"]))
    package, name, arguments = model["package"], model["name"], model["kwargs"]
    if package == "transformers":
        import transformers

        config = {"model_type": getattr(transformers, name).config_class.model_type, "architectures": [name]}
        (folder / "config.json").write_text(json.dumps(config | arguments))
        return subjects.config_target(f"hf:{folder}"), ()
    built = {
        "expression": name,
        "timm": f"timm.layers.set_fused_attn({model.get('fused_attn')}) or timm.create_model({name!r}, **{arguments})",
        "torchvision": f"torchvision.models.{name}(**{arguments})",
    }[package]
    imports = "from torch import nn" if package == "expression" else f"import {package}"
    (folder / "model.py").write_text(f"{imports}\ndef build():\n    return {built}\n")
    return Target(str(folder / "model.py"), "build"), (
        f"i64[{shape}]<1000" if "Embedding" in name else f"f32[{shape}]",
    )


def trace(row, workers, is_kept):
    (folder := KEPT / row["name"]).mkdir(parents=True, exist_ok=True)
    if not (is_kept and (folder / "trace").exists()):
        (card, scenario), (target, inputs) = settings_of(row), target_of(row, folder)
        (found,) = workers.find([target], Options(("cuda",), steps=STEPS, inputs=inputs, card=card))
        (outcome,) = [found] if found.reason else workers.trace(found.job, [scenario], again=True)
        if outcome.traced is None or outcome.traced.stopped:
            print(row["name"], outcome.reason or outcome.traced.stopped)
            return None
        (folder / "trace").write_bytes(pickle.dumps(outcome.traced))
    return pickle.loads((folder / "trace").read_bytes())


def error_of(row, traced, *reached):
    card, scenario = settings_of(row)
    if traced is None:
        return -1
    if "seconds" in row:
        time = timing.of(traced, card, scenario, *reached)
        return time.seconds / row["seconds"] - 1 if time else -1
    memory = judgement.of(Plan("", None, "cuda", scenario=scenario, budget=card), traced).memory
    found = {"max_allocated": memory.allocated, "max_reserved": memory.reserved, "nvml_used": memory.needed}
    return found[row["measured"]] / row["bytes"] - 1


def fitted(pairs):
    """Least squares on the errors' logarithms, with a pull to the first guesses that no single row outweighs."""
    import numpy
    from scipy.optimize import least_squares

    start = numpy.log(astuple(GUESSES))

    def residuals(logs):
        reached = timing.Efficiency(*numpy.exp(logs).tolist())
        return [*numpy.log1p([error_of(row, traced, reached) for row, traced in pairs]), *(PULL * (logs - start))]

    upper = [1e-9] * SHARES + [numpy.inf] * (len(start) - SHARES)
    found = least_squares(residuals, start, bounds=(-numpy.inf, upper), ftol=1e-3)
    return timing.Efficiency(*numpy.exp(found.x).round(2).tolist())


def summary(errors):
    errors = sorted(map(abs, errors))
    median, tail = statistics.median(errors), errors[int(0.9 * len(errors) - 0.01)]
    print(f"median error {median:.1%}, nine in ten within {tail:.1%}, worst {errors[-1]:.1%}, over {len(errors)} rows")
    return median, tail


def main(kind, *parts):
    lines = (FOLDER / ("large_peaks.jsonl" if kind == "peaks" else "step_times.jsonl")).read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if any(part in row["name"] for part in parts or [""])]
    pairs = []
    with Pool() as pool:
        for row in rows:
            traced = trace(row, Workers(pool, lambda _: None), kind == "fit")
            print(
                f"{error_of(row, traced):+7.1%}  {row['name']}{'' if row['counts'] else ' (does not count)'}",
                flush=True,
            )
            pairs += [(row, traced)] * row["counts"]
    errors = summary(error_of(*pair) for pair in pairs)
    if kind != "fit":
        sys.exit(any(error > goal for error, goal in zip(errors, GOALS[kind], strict=True)))
    print(fitted(pairs))
    sources = [row["name"].partition("/")[0] for row, _ in pairs]
    without = {
        one: fitted([pair for pair, source in zip(pairs, sources, strict=True) if source != one])
        for one in set(sources)
    }
    print("with each source left out of its own fit:")
    summary(error_of(*pair, without[source]) for pair, source in zip(pairs, sources, strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
