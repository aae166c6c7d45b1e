"""The changes that might make a model fit, each with its flags and its code."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torchdoctor.records.allocations import Traced
from torchdoctor.records.plan import Plan
from torchdoctor.records.scenario import Card

RANK = 16


class Price(IntEnum):
    """What a change gives up."""

    TIME = 0
    ROUNDING = 1
    METHOD = 2  # another optimizer, or one on the host
    FULL_WEIGHTS = 3  # adapters, or quantisation


@dataclass(frozen=True)
class Change:
    title: str
    settings: dict[str, Any]
    code: str = ""
    price: Price = Price.TIME
    activations_only: bool = False

    @property
    def choice(self) -> str:
        """Of the changes that make the same choice, one applies."""
        return next(iter(self.settings))


@dataclass(frozen=True)
class Situation:
    plan: Plan
    traced: Traced
    card: Card
    is_script: bool

    @property
    def room(self) -> int:
        return self.card.memory - self.card.context


def possible(situation: Situation) -> list[Change]:
    """The cheapest first."""
    plan = situation.plan
    changes = [*(_of_training if plan.scenario.trains else _of_prediction)(situation), *_of_weights(situation)]
    if (
        situation.card.device == "cuda"
        and not situation.traced.log.expandable
        and plan.memory
        and plan.memory.allocated <= situation.room
    ):
        code = 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # before the first use of the GPU'
        changes.insert(0, Change("expandable segments", {"expandable_segments": True}, code))
    return sorted(changes, key=lambda change: change.price)


def _half(situation: Situation) -> str | None:
    """None if the weights are in 16 bits or fewer."""
    traced = situation.traced
    if traced.parameter_bytes <= 2.2 * traced.parameters:  # adapters may be wider
        return None
    return "bfloat16" if situation.card.capability >= (8, 0) else "float16"


def _of_prediction(situation: Situation) -> Iterator[Change]:
    plan = situation.plan
    if size := plan.max_batch:
        yield Change(f"a batch of {size:,}", {"batch": size}, f"for part in x.split({size}): model(part)")
    if plan.max_context and (prompt := plan.max_context - (plan.scenario.generate or 0)) > 0:
        yield Change(f"a prompt of {prompt:,} tokens", {"seq_len": prompt}, f"ids = ids[:, -{prompt}:]", Price.METHOD)


def _of_training(situation: Situation) -> Iterator[Change]:
    scenario, traced, card = situation.plan.scenario, situation.traced, situation.card
    if traced.batch and traced.batch > scenario.accumulate:
        yield _accumulation(traced.batch, situation.plan.max_batch, scenario.accumulate)
    if not scenario.checkpointing:
        yield Change("activation checkpointing", {"checkpointing": True}, activations_only=True)
    if not scenario.autocast and (half := _half(situation)):
        code = f'with torch.autocast("{card.device}", torch.{half}): loss = ...' + "  # with torch.amp.GradScaler" * (
            half == "float16"
        )
        yield Change(f"autocast to {half}", {"autocast": half}, code, Price.ROUNDING, activations_only=True)
    if scenario.lora or not any(block.kind == "optimizer_state" for block in traced.log.blocks):
        return
    is_usual = scenario.optimizer in (None, "adamw") and card.device == "cuda"
    if is_usual and not situation.is_script:
        yield _optimizer("fused AdamW", "adamw-fused", "torch.optim.AdamW(model.parameters(), fused=True)", Price.TIME)
    if card.device == "cuda" and scenario.optimizer not in ("adamw-8bit", "adafactor"):
        yield _optimizer(
            "8-bit AdamW", "adamw-8bit", "bitsandbytes.optim.AdamW8bit(model.parameters())", Price.ROUNDING
        )
    if scenario.optimizer != "adafactor":
        yield _optimizer("Adafactor", "adafactor", "torch.optim.Adafactor(model.parameters())", Price.METHOD)
    if is_usual and not (situation.is_script or scenario.offload):
        code = '"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}  # for DeepSpeed'
        yield Change("the optimizer on the host", {"offload": "optimizer"}, code, Price.METHOD)


def _of_weights(situation: Situation) -> Iterator[Change]:
    scenario, traced = situation.plan.scenario, situation.traced
    if (half := _half(situation)) and (half == "bfloat16" or not scenario.trains):  # float16 weights do not train
        yield Change(f"weights in {half}", {"dtype": half}, f"model.to(torch.{half})  # and the inputs", Price.ROUNDING)
    if not traced.is_pretrained:
        return
    lora = f'model = peft.get_peft_model(model, peft.LoraConfig(r={RANK}, target_modules="all-linear"))'
    nf4 = "quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, ...)"
    can_quantise = situation.card.device == "cuda" and not traced.is_quantised
    if scenario.trains and not traced.has_adapters:
        yield Change(f"LoRA of rank {RANK}", {"lora": RANK}, lora, Price.FULL_WEIGHTS)
        if can_quantise:
            yield Change(
                f"QLoRA of rank {RANK}", {"lora": RANK, "quantize": "nf4"}, f"{nf4}\n{lora}", Price.FULL_WEIGHTS
            )
    elif can_quantise and not situation.is_script:
        if not scenario.trains:
            int8 = "quantization_config=BitsAndBytesConfig(load_in_8bit=True)"
            yield Change("weights in int8", {"quantize": "int8"}, int8, Price.FULL_WEIGHTS)
        yield Change("weights in nf4", {"quantize": "nf4"}, nf4, Price.FULL_WEIGHTS)


def _optimizer(title: str, name: str, call: str, price: Price) -> Change:
    return Change(title, {"optimizer": name}, f"optimizer = {call}", price)


def _accumulation(batch: int, max_batch: int | None, so_far: int) -> Change:
    """Gradients now outlive a forward, so a micro-batch must be smaller than the largest batch."""
    micro = max((max_batch or 0) // so_far * 3 // 4, 1)
    parts = -(-batch // micro)
    parts = next((more for more in range(parts, 2 * parts) if batch % more == 0), parts)
    code = f"for part in x.chunk({parts}): (loss_of(model(part)) / {parts}).backward()  # then one optimizer.step()"
    title = f"{parts:,} micro-batches of {-(-batch // parts):,}"
    return Change(title, {"accumulate": parts}, code, activations_only=True)


def over_cards(situation: Situation, gpus: int) -> Change:
    if situation.plan.scenario.trains:
        code = "for block in (*blocks, model): torch.distributed.fsdp.fully_shard(block)"
        return Change(f"FSDP over {gpus} GPUs", {"gpus": gpus, "strategy": "fsdp"}, code)
    code = (
        f'from_pretrained(..., tp_plan="auto")  # under torchrun --nproc-per-node {gpus}'
        * situation.traced.is_pretrained
    )
    return Change(
        f"tensor parallelism over {gpus} GPUs",
        {"gpus": gpus, "strategy": "tp"},
        code or "torch.distributed.tensor.parallel.parallelize_module(model, ...)",
    )
