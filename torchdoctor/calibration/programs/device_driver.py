"""Run the cases on one device, and write what became of each. The simulator takes over a process, hence this script.

python device_driver.py cuda|mps simulated|watched|plain OUTCOMES.json [PART_OF_A_NAME]

`plain` is torch alone, on real hardware. `watched` is real hardware under torchdoctor.
"""

import json
import os
import sys
import tempfile
import traceback
import warnings


def observe(device, simulate, folder, with_values=True):
    """Returns a function that gives the faults seen since it was last called, in this process or its forks."""
    from torchdoctor.records import wire
    from torchdoctor.worker import channel, devices
    from torchdoctor.worker.devices import violations
    from torchdoctor.worker.tracing import sites, tracer
    from torchdoctor.worker.weightless.kernel import weightless

    kinds = {"Mismatch": "mismatch", "CudnnOutputChanged": "cudnn-output", "Gap": "gap"}
    writer, reader = wire.Writer(folder), wire.Reader(folder)
    channel.connect(writer.send)
    sites.adopt(__file__)  # the cases stand for a user's code
    tracer.install()
    if not with_values:
        weightless.install(0)
    devices.install(device, simulate, retarget=False)

    def faults():
        violations.forget()
        channel.connect(writer.send)
        seen = (getattr(record, "kind", kinds.get(type(record).__name__)) for record in reader.receive())
        return sorted(set(seen) - {None})

    return faults


def attempt(case):
    try:
        case.run()
    except Exception as error:
        outcome = "surprised" if isinstance(error, AssertionError) else "raised"
        text = "".join(traceback.format_exception(error)[-3:]) if outcome == "surprised" else repr(error)
        if os.environ.get("TORCHDOCTOR_DEBUG"):
            traceback.print_exception(error)
        return {"outcome": outcome, "error": text.replace(os.path.dirname(__file__), "")[-600:]}
    return {"outcome": "ran"}


def main(device, mode, output, only=""):
    os.environ["CASE_DEVICE"] = device
    warnings.simplefilter("ignore")
    import torch
    from device_cases import cases_for

    torch.set_num_threads(1)
    gpus = 2 if mode == "simulated" else getattr(torch, device).device_count()
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        faults = None if mode == "plain" else observe(device, mode == "simulated", folder)
        for case in cases_for(device):
            if only in case.name and case.gpus <= gpus and (case.on_hardware or mode == "simulated"):
                torch.manual_seed(0)
                outcomes[case.name] = {"source": case.fingerprint, "on_hardware": case.on_hardware, **attempt(case)}
                if mode != "simulated":  # after some errors the device is unusable, and what followed would mislead
                    print(f"after {case.name}:", torch.ones(1, device=device).item(), file=sys.stderr)
                if faults:
                    outcomes[case.name]["faults"] = faults()
    with open(output, "w") as file:
        json.dump(outcomes, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
