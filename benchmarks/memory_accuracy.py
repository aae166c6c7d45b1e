"""Compare `memplan --run` with published CUDA measurements. Each row of the table names its source."""

import json
import statistics
import sys
from pathlib import Path

from torchdoctor.planning import cards, judgement
from torchdoctor.records.job import Job, Options, Script, Target
from torchdoctor.records.plan import Plan
from torchdoctor.records.scenario import AS_WRITTEN, SCRIPT_STEPS
from torchdoctor.supervisor.pool import Pool
from torchdoctor.supervisor.tracing import Workers

FOLDER = Path(__file__).resolve().with_name("published")
LIBRARIES = ("import timm, torchvision", "from transformers import GPT2LMHeadModel, T5ForConditionalGeneration")
MOST_MEDIAN, MOST_WORST = 0.03, 0.25


def error_of(line, workers):
    row = json.loads(line)
    card = cards.card_for(row["card"], row["card_bytes"])
    options, script = Options(("cuda",), steps=SCRIPT_STEPS, card=card), Script((line,), ("cuda",))
    target = Target(str(FOLDER / "train.py"), row["name"])
    (outcome,) = workers.trace(
        Job("trace-script", target, options, "cuda", script=script, libraries=LIBRARIES), [AS_WRITTEN]
    )
    if outcome.traced is None:
        sys.exit(f"{row['name']}: {outcome.reason}")
    memory = judgement.of(Plan(row["name"], None, "cuda", budget=card), outcome.traced).memory
    predicted = {"max_allocated": memory.allocated, "max_reserved": memory.reserved, "nvml_delta": memory.needed}
    error = predicted[row["measured"]] / row["bytes"] - 1
    print(f"{error:+7.1%}  {row['name']}", flush=True)
    return abs(error)


if __name__ == "__main__":
    with Pool() as pool:
        lines = (FOLDER / "cuda_peaks.jsonl").read_text().splitlines()
        errors = [error_of(line, Workers(pool, lambda _: None)) for line in lines]
    print(f"median error {statistics.median(errors):.1%}, worst {max(errors):.1%}, over {len(errors)} rows")
    sys.exit(statistics.median(errors) > MOST_MEDIAN or max(errors) > MOST_WORST)
