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

import speed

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
LEAST_RATIO, MOST_IMPORTS, MOST_RESIDENT = 3, 5, 2 << 30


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


def whole_command(folder):
    """A QLoRA plan's time against `import torch`, and the memory of all its processes."""
    flags = "--lora", 16, "--quantize", "nf4", "--checkpointing", "--seq-len", LENGTH
    command = speed.ours("memplan", f"hf:{folder}", *flags)
    return speed.ratio(command, speed.BASELINE, 3), speed.cost(command)[1]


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
        ratio, (imports, most) = theirs / mine, whole_command(folder)
    print(f"{'' if peak else 'over '}{ratio:.1f} times faster")
    print(f"a QLoRA plan takes {imports:.1f} times as long as `import torch`, in {most >> 20} MiB")
    sys.exit(ratio < LEAST_RATIO or imports > MOST_IMPORTS or most > MOST_RESIDENT)


if __name__ == "__main__":
    side(*sys.argv[1:]) if sys.argv[1:] else main()
