"""Run PyTorch's own database of operators on a simulated device, and write what went wrong.

python op_sweep.py cuda|mps SAMPLES_PER_OPERATOR|all OUTCOMES.json
"""

import itertools
import json
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from device_driver import observe
from torch.testing._internal.common_methods_invocations import op_db

from torchdoctor.worker.devices import limits
from torchdoctor.worker.tracing.containers import tensors_in

OTHER_DTYPES = (torch.float16, torch.bfloat16, torch.int64)


def name_of(operator):
    return operator.name + operator.variant_test_name


def inputs_of(sample):
    return tensors_in((sample.input, *sample.args, *sample.kwargs.values()))


class Sweep:
    def __init__(self, kind, limit, faults):
        self.kind, self.device, self.limit, self.faults = kind, f"{kind}:0", limit, faults
        self.found = defaultdict(dict)
        self.counts = defaultdict(int)

    def samples(self, operator, dtype, limit, **options):
        """Spread out, since the first few are often empty or scalar."""
        made = operator.sample_inputs(self.device, dtype, **options)
        for sample in itertools.islice(made, 0, limit and 3 * limit, 3 if limit else 1):
            self.faults()
            yield sample

    def run(self, operator, sample):
        """The outputs, or the exception."""
        try:
            return tensors_in((operator(sample.input, *sample.args, **sample.kwargs),))
        except Exception as error:
            return error

    def forward_and_backward(self, operator):
        name = name_of(operator)
        self.counts["operators"] += 1
        for sample in self.samples(operator, torch.float32, self.limit, requires_grad=operator.supports_autograd):
            self.counts["samples"] += 1
            if isinstance(outputs := self.run(operator, sample), Exception):
                self.found["needs a GPU" if limits.reason_for(outputs) else "raised"][name] = repr(outputs)[:200]
                continue
            on_device = "device" not in sample.kwargs and any(not given.is_cpu for given in inputs_of(sample))
            if on_device and any(output.is_cpu for output in outputs):
                self.found["misplaced"][name] = [str(output.device) for output in outputs]
            if faults := self.faults():
                self.found["forward"][name] = faults
            elif roots := [output for output in outputs if output.requires_grad and output.layout == torch.strided]:
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
                if faults := self.faults():
                    self.found["backward"][name] = faults

    def other_dtype(self, operator, dtype):
        """What CUDA has must run, and what it lacks must not pass in silence."""
        name, supported = f"{name_of(operator)} {dtype}", dtype in operator.supported_dtypes("cuda")
        failures, tried = [], 0
        try:
            for sample in self.samples(operator, dtype, self.limit or 12):
                outputs, faults = self.run(operator, sample), self.faults()
                tried += any(given.numel() > 1 for given in inputs_of(sample))
                if "ZeroDivisionError" in str(outputs if isinstance(outputs, Exception) else ""):
                    continue  # of integers, where CUDA quietly gives rubbish
                if faults or (isinstance(outputs, Exception) and not (supported and limits.reason_for(outputs))):
                    failures.append(str(faults or outputs)[:120])
        except Exception:  # its samples cannot be made in this dtype
            return
        self.counts["other dtypes"] += 1
        if supported and failures:
            self.found["dtype refused"][name] = failures[0]
        elif not supported and tried and not failures:
            self.found["dtype let through"][name] = tried

    def device_errors(self, operator):
        for expected in operator.error_inputs(self.device):
            if re.search("device|cpu|cuda", str(expected.error_regex), re.IGNORECASE):
                self.faults()
                self.counts["device errors"] += 1
                outputs = self.run(operator, expected.sample_input)
                if not self.faults() and not (
                    isinstance(outputs, Exception) and re.search(expected.error_regex, str(outputs))
                ):
                    self.found["error missed"][name_of(operator)] = f"{expected.error_regex}: {str(outputs)[:100]}"


def doubted_on_mps(operator):
    """Whether PyTorch's own tests expect it to fail on mps."""
    source = Path(torch.__file__).with_name("testing").joinpath("_internal/common_mps.py").read_text()
    marked = any(getattr(decorator, "device_type", None) == "mps" for decorator in operator.decorators)
    return marked or f'"{name_of(operator)}"' in source or f'"{operator.name}"' in source


def main(kind, samples, output):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        sweep = Sweep(kind, None if samples == "all" else int(samples), observe(kind, True, folder))
        for operator in op_db:
            if not all(torch.float32 in operator.supported_dtypes(device) for device in ("cpu", "cuda")):
                continue
            sweep.forward_and_backward(operator)
            if kind == "cuda":
                for dtype in OTHER_DTYPES:
                    sweep.other_dtype(operator, dtype)
                if operator.error_inputs_func:
                    sweep.device_errors(operator)
    flagged = {*sweep.found["forward"], *sweep.found["backward"]}
    doubted = [name_of(operator) for operator in op_db if name_of(operator) in flagged and doubted_on_mps(operator)]
    Path(output).write_text(json.dumps({"counts": sweep.counts, "found": sweep.found, "doubted on mps": doubted}))


if __name__ == "__main__":
    main(*sys.argv[1:])
