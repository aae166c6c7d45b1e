"""Compare files as a real GPU would be compared with the CPU, but on the CPU: float32 against float64.

python two_precisions.py OUTCOMES.json FILE:MODEL...
"""

import json
import sys
from pathlib import Path

import torch

from torchdoctor.diagnosis import findings
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.job import Job, Options, Recipe, Target
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.reporters import reasons
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.agreement import Side
from torchdoctor.worker.probes import agreement
from torchdoctor.worker.providers import resolution
from torchdoctor.worker.tasks.setup import prepare


def compare(target):
    seen = []
    channel.connect(seen.append)
    subject = resolution.load(Job("train", target, recipe=Recipe(init="")), fits=True)
    seen.append(agreement.between(subject, Side("cpu", torch.float64), Side("cpu", torch.float32)))
    evidence = Evidence(target, Options(devices=("cpu",)), tuple(Observed("cpu", each) for each in seen))
    return {
        "findings": [[f.at.line, f.severity.value, f.rule, f.message] for f in findings.of(evidence)],
        "said": [reasons.words(said) for said in (*evidence.of(Remark), *evidence.of(Gap))],
    }


if __name__ == "__main__":
    prepare("cpu", simulate=False, retarget=True)
    Path(sys.argv[1]).write_text(json.dumps({name: compare(Target(*name.rsplit(":", 1))) for name in sys.argv[2:]}))
