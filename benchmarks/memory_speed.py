"""Plan a Llama of 70 billion parameters: resident memory, and CPU time against torch's MemTracker on fake tensors.

Each side builds the model and takes two AdamW steps, in a process of its own. Imports are not timed.
MemTracker visits every module at every operator, and takes minutes: it is stopped at four times our time.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "vocab_size": 32000,
    "dtype": "bfloat16",
}
LENGTH, PATIENCE = 2048, 4
MOST_RESIDENT, LEAST_RATIO = 1 << 30, 3


def ours(file):
    """The worker's trace, and the replay and attribution that follow it."""
    from torchdoctor.planning import judgement
    from torchdoctor.records.allocations import Traced
    from torchdoctor.records.job import Job, Options, Target
    from torchdoctor.records.plan import Plan
    from torchdoctor.worker import channel
    from torchdoctor.worker.tasks import planning

    sent = []
    channel.connect(sent.append)
    start = time.process_time()
    planning.trace(Job("trace", Target(file, is_config=True), Options(steps=2), "cuda"))
    (traced,) = (seen for seen in sent if isinstance(seen, Traced))
    plan = judgement.of(Plan("llama", None, "cuda"), traced)
    assert plan.reason is None, plan.reason
    return time.process_time() - start, plan.memory.allocated


def memtracker(file):
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from transformers import AutoConfig, LlamaForCausalLM

    start = time.process_time()
    with FakeTensorMode():
        model = LlamaForCausalLM._from_config(AutoConfig.from_pretrained(file), dtype=torch.bfloat16)
        optimizer, tracker = torch.optim.AdamW(model.parameters(), foreach=True), MemTracker()
        ids = torch.randint(CONFIG["vocab_size"], (1, LENGTH))
        tracker.track_external(model, optimizer, ids)
        with tracker:
            for _ in range(2):
                model(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    return time.process_time() - start, max(peak["Total"] for peak in tracker.get_tracker_snapshot("peak").values())


def side(name, file, limit=0):
    import gc

    import torch
    import torch._dynamo
    import transformers.models.llama.modeling_llama  # noqa: F401

    torch.set_num_threads(1)
    gc.freeze()
    signal.signal(signal.SIGPROF, lambda *_: (print(json.dumps([float(limit), None]), flush=True), os._exit(0)))
    signal.setitimer(signal.ITIMER_PROF, float(limit))
    print(json.dumps({"ours": ours, "memtracker": memtracker}[name](file)))


def resident(folder):
    """Of the whole command. Its processes share most of their pages, so each counts its proportional part."""
    command = psutil.Popen([sys.executable, "-m", "torchdoctor", "memplan", f"hf:{folder}"], stdout=subprocess.DEVNULL)
    most = 0
    while command.poll() is None:
        try:
            usage = [process.memory_full_info() for process in (command, *command.children(recursive=True))]
            most = max(most, sum(each.pss for each in usage), *(each.rss for each in usage))
        except psutil.Error:  # one ended meanwhile
            pass
        time.sleep(0.2)
    assert command.returncode == 0
    return most


def timed(*arguments):
    return json.loads(subprocess.check_output([sys.executable, __file__, *map(str, arguments)]))


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(CONFIG))
        mine, peak = timed("ours", file)
        print(f"memplan: {mine:.1f} s, {peak / 2**30:.1f} GiB allocated", flush=True)
        theirs, peak = timed("memtracker", file, PATIENCE * mine)
        print(f"MemTracker: {theirs:.1f} s, " + (f"{peak / 2**30:.1f} GiB" if peak else "not finished"), flush=True)
        ratio, most = theirs / mine, resident(folder)
    print(f"{'' if peak else 'over '}{ratio:.1f} times faster, in {most >> 20} MiB of resident memory")
    sys.exit(ratio < LEAST_RATIO or most > MOST_RESIDENT)


if __name__ == "__main__":
    side(*sys.argv[1:]) if sys.argv[1:] else main()
