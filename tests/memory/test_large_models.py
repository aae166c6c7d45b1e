"""Adapters, quantisation, generation, sharding and step times."""

import json
import shutil
from dataclasses import replace

import pytest
from command import FIXTURES, torchdoctor, write_files

from torchdoctor.planning import cards, judgement, timing
from torchdoctor.records.allocations import AllocationLog, Kernel, Pass, Traced, Work
from torchdoctor.records.job import Options, Target
from torchdoctor.records.plan import Plan
from torchdoctor.records.scenario import Scenario
from torchdoctor.supervisor import depth

FOLDER, MIB = FIXTURES / "memplan", 1 << 20
LINEAR, OTHERS = 8 * 4 * 1024**2, 2 * 512 * 1024  # the decoder's weights: in its blocks, and outside them
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 4000}
LLAMA |= {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA |= {"num_hidden_layers": 16, "max_position_embeddings": 32768}
pytestmark = pytest.mark.xdist_group("large-models")


@pytest.fixture(scope="module")
def job(workers):
    options = Options(("cuda",), steps=2, card=cards.named("a100"))
    return workers.find([Target(str(FOLDER / "decoder.py"), "Decoder")], options)[0].job


@pytest.fixture(scope="module")
def plan(workers, job):
    def planned(**changes):
        (outcome,) = workers.trace(job, [scenario := Scenario(**changes)], again=True)
        assert outcome.traced and not outcome.traced.stopped, outcome.reason or outcome.traced.stopped
        return judgement.of(Plan("", None, "cuda", scenario=scenario, budget=job.options.card), outcome.traced)

    return planned


def memplan(*arguments, cwd=FOLDER):
    result = torchdoctor("memplan", "--format", "json", *arguments, cwd=cwd)
    return result.status, result.json["plans"]


def test_adapters_alone_have_optimizer_state(plan):
    adapted, narrow = plan(lora=8), plan(lora=8, lora_targets="merge")
    assert adapted.parameters - LINEAR - OTHERS == (count := 8 * 8 * (4096 + 2048))
    assert adapted.memory.breakdown.optimizer_state == pytest.approx(8 * count, rel=0.01)
    assert narrow.parameters - LINEAR - OTHERS == 8 * 8 * 2048


@pytest.mark.parametrize("scheme, each", [("nf4", 0.5 + 1 / 64), ("int8", 1)])
def test_quantised_weights_take_their_bits_and_scales(plan, scheme, each):
    found = plan(quantize=scheme, inference=True, dtype="bfloat16")
    assert found.parameters == LINEAR + OTHERS
    assert found.memory.breakdown.parameters == pytest.approx(each * LINEAR + 2 * OTHERS, rel=0.005)


def test_the_8_bit_optimizer_keeps_two_bytes_for_each_weight(plan):
    assert plan(optimizer="adamw-8bit").memory.breakdown.optimizer_state == pytest.approx(
        2.03 * (LINEAR + OTHERS), rel=0.005
    )


def test_generation_holds_the_cache_up_to_the_models_own_window(plan):
    short, long, longer = (plan(generate=count, dtype="bfloat16") for count in (1000, 5000, 9000))
    token = 8 * 2 * 2 * 1024 * 2  # blocks, keys and values, samples, width, bytes
    assert short.memory.breakdown.activations == pytest.approx(1063 * token, rel=0.15)
    assert long.memory.allocated == longer.memory.allocated > 4096 * token
    assert short.time.bound == "launches" and long.time.seconds >= 4.9 * short.time.seconds


def test_each_stage_of_zero_partitions_more(plan):
    stages = [plan(gpus=4, strategy=name, dtype="bfloat16").memory for name in ("zero1", "zero2", "zero3")]
    for memory in stages:
        assert memory.breakdown.optimizer_state == pytest.approx(12 * (LINEAR + OTHERS) / 4, rel=0.01)
    assert stages[0].allocated > stages[1].allocated > stages[2].allocated


def test_offloading_moves_memory_to_the_host(plan):
    state, weights = plan(offload="optimizer"), plan(offload="parameters", inference=True)
    assert state.memory.breakdown.optimizer_state == 0 and state.host.needed >= 12 * LINEAR and state.time is None
    assert weights.memory.tensors < 4 * LINEAR / 2 and weights.host.needed >= 4 * LINEAR


def test_transforms_compose(plan):
    found = plan(gpus=4, strategy="tp", quantize="nf4", lora=8, checkpointing=True, optimizer="adamw-8bit")
    assert found.memory.breakdown.parameters == pytest.approx(0.516 * LINEAR / 4 + 2.5 * OTHERS + MIB * 0.75, rel=0.02)


def test_a_step_is_timed_by_what_bounds_it(plan):
    small, large, half = plan(), plan(batch=64, seq_len=1024), plan(batch=64, seq_len=1024, autocast="bfloat16")
    products = 6 * LINEAR * 64 * 1024 / 19.5e12
    assert large.time.bound == "compute" and products < large.time.seconds < 2.5 * products
    assert half.time.seconds < large.time.seconds / 3 and small.time.tokens_per_second < large.time.tokens_per_second


def test_the_host_queues_kernels_while_the_card_works():
    def time(*kernels, card="a100", **traits):
        traced = Traced("cuda", AllocationLog((), ()), 0, 0, 0, (), work=Work((Pass(kernels),), 10), **traits)
        return timing.of(traced, cards.named(card), Scenario())

    tiny, large = [Kernel("stream", 1)] * 100, Kernel("stream", 10**10)
    assert (time(*tiny).bound, time(large).bound) == ("launches", "memory")
    assert time(large, *tiny).seconds == pytest.approx(time(large).seconds)
    assert time(*tiny, large).seconds == pytest.approx(time(large).seconds + time(*tiny).seconds)
    assert time(large, most_samples=50).epoch_seconds == pytest.approx(5 * time(large).seconds)
    assert time(large, card="t4", uses_bfloat16=True) is None


def test_a_log_that_is_drawn_out_is_that_of_the_deep_model(workers, job, tmp_path):
    def traced(count):
        source = (FOLDER / "decoder.py").read_text().replace("range(8)", f"range({count})")
        (file := tmp_path / "decoder.py").write_text(source)
        return workers.trace(replace(job, target=Target(str(file), "Decoder")), [Scenario(checkpointing=True)], True)[
            0
        ].traced

    shallow, deeper, whole = map(traced, (*depth.TRACED, 9))
    drawn = depth.drawn_out(shallow, replace(deeper, blocks=("blocks", 9)))
    one, other = (judgement.of(Plan("", None, "cuda", budget=job.options.card), each) for each in (drawn, whole))
    assert (one.parameters, one.memory.allocated) == (other.parameters, other.memory.allocated)
    assert {s.path: s.size for s in one.memory.modules} == {s.path: s.size for s in other.memory.modules}
    assert one.time.seconds == pytest.approx(other.time.seconds, rel=0.02)
    with pytest.raises(depth.Irregular):
        depth.drawn_out(whole, replace(deeper, blocks=("blocks", 9)))


@pytest.mark.lengthy
def test_every_card_gets_a_row():
    arguments = "decoder.py", "--batch", 128, "--seq-len", 1024, "--gpu", "all"
    status, plans = memplan(*arguments)
    by_card = {each["gpu"]: each for each in plans}
    assert status == 0 and list(by_card) == list(cards.NAMES)
    assert (by_card["t4"]["fits"], by_card["h100"]["fits"]) == (False, True)
    assert by_card["t4"]["max_batch"] < 128 < by_card["h100"]["max_batch"]
    assert by_card["h100"]["step_seconds"] < by_card["a100-80gb"]["step_seconds"]


@pytest.mark.lengthy
def test_remedies_give_their_trade_and_a_combination_has_nothing_to_spare():
    arguments = "decoder.py", "--batch", 16, "--seq-len", 512, "--gpu", "a100", "--gpu-memory", "1000MiB"
    status, (found,) = memplan(*arguments)
    remedy = found["remedies"][0]
    assert status == 1 and " + " in remedy["change"] and remedy["saved_bytes"] > 0 and remedy["time_ratio"] > 0
    assert memplan(*arguments, *remedy["flags"].split())[0] == 0


@pytest.mark.lengthy
def test_the_longest_context_is_found_and_a_bare_offload_is_taken():
    _, (found,) = memplan("decoder.py", "--generate", 10, "--gpu-memory", "1GiB")
    assert 2000 < found["max_context"] < 6000 and found["max_batch"] > 2
    assert memplan("--offload", "decoder.py")[1][0]["breakdown"]["optimizer_state_bytes"] == 0


def test_a_script_is_timed_and_its_settings_are_seen(tmp_path):
    script = """
        import os, torch
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        model = torch.compile(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 4)).cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(640, 512), 16):
            model(batch.cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    write_files(tmp_path, {"train.py": script})
    _, (found,) = memplan("--run", "train.py", "--gpu", "t4", "--lora", 4, "--quantize", "nf4", cwd=tmp_path)
    assert found["epoch_seconds"] == pytest.approx(40 * found["step_seconds"]) and found["parameter_bytes"] < MIB / 4
    assert all(word in " ".join(found["assumptions"]) for word in ("expandable_segments", "upper bounds"))


@pytest.mark.parametrize(
    "flags, said",
    [
        ("--lora-targets q", "needs --lora"),
        ("--generate 5 --checkpointing", "--generate does not go"),
        ("--strategy tp", "needs --gpus"),
        ("--gpu all --gpu-memory 1GB", "does not go"),
        ("--quantize nf4", "add --lora"),
        ("--lora 4 --lora-targets query", "there are `project`, `merge`, `head`"),
    ],
)
def test_what_makes_no_sense_is_refused(flags, said):
    result = torchdoctor("memplan", "decoder.py", *flags.split(), cwd=FOLDER)
    assert result.status == 2 and said in result.out + result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"lora": 8, "quantize": "nf4", "checkpointing": True}, {"gpus": 2, "strategy": "tp"}]
)
def test_a_configured_model_is_drawn_out_to_what_a_whole_trace_gives(workers, changes, tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (found,) = workers.find([Target(str(file), "llama", is_config=True)], Options(("cuda",), steps=2))
    drawn, whole = (
        workers.trace(found.job, [Scenario(**changes)])[0],
        workers._perform([replace(found.job, scenario=Scenario(**changes))])[0],
    )
    one, other = (judgement.of(Plan("", None, "cuda"), each.traced).memory for each in (drawn, whole))
    assert drawn.traced.blocks and one.allocated == pytest.approx(other.allocated, rel=0.002)
    assert one.reserved == pytest.approx(other.reserved, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("method, status", [("bitsandbytes", 0), ("awq", 0), ("fp8", 2)])
def test_a_quantization_config_is_honoured_or_refused_by_name(method, status, tmp_path):
    config = LLAMA | {"quantization_config": {"quant_method": method, "load_in_4bit": True, "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result, (found,) = memplan("hf:.", "--generate", 4, cwd=tmp_path)
    assert result == status and (
        method in found["reason"] if status else found["parameter_bytes"] < 0.7 * found["parameters"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qlora_loop", "qlora_trl"])
def test_a_qlora_script_needs_no_weights_and_no_gpu(name, tmp_path):
    texts = "\n".join(json.dumps({"text": " ".join(str((n * 7 + m * m) % 250) for m in range(60))}) for n in range(64))
    config = json.dumps(LLAMA | {"num_hidden_layers": 2, "hidden_size": 256})
    write_files(tmp_path, {"base/config.json": config, "texts.jsonl": texts})
    shutil.copy(FIXTURES / "trainers" / f"{name}.py", tmp_path / "train.py")
    status, (found,) = memplan("--run", "train.py", "--stand-in", cwd=tmp_path)
    assert status == 0 and found["breakdown"]["optimizer_state_bytes"] > 0, found["reason"]
    assert not any("jsonl" in each["what"] for each in found["stand_ins"])
    if name == "qlora_loop":
        flags = "--batch 2 --seq-len 128 --lora 16 --quantize nf4 --checkpointing --optimizer adamw-8bit"
        by_flags = memplan("hf:base", *flags.split(), cwd=tmp_path)[1][0]
        assert found["peak_allocated_bytes"] == pytest.approx(by_flags["peak_allocated_bytes"], rel=0.02)
    for command in ("run", "train.py", "--stand-in", "--steps", 4), ("check", "train.py", "--device", "cuda"):
        report = torchdoctor(*command, "--format", "json", cwd=tmp_path).json
        assert report["exit_status"] == 0, (report["targets"][0]["reason"], report["findings"])
