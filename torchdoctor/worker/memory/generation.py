"""The prefill, the first new token and the last. The cache in between comes from a pass that is not counted."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.reasons import CannotPlan
from torchdoctor.records.scenario import Scenario
from torchdoctor.worker import channel
from torchdoctor.worker.subject import axes, signatures
from torchdoctor.worker.subject.inputs import Argument, Inputs
from torchdoctor.worker.subject.step import autocast_to
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.weightless.recorder import Recorder
from torchdoctor.worker.weightless.work import kernels

_CACHES = ("past_key_values", "cache_params")  # transformers' names


def prompt_of(inputs: Inputs) -> Inputs:
    if axes.length_of(inputs) is None:
        raise CannotPlan("--generate needs a prompt, of ids with two axes or features with three: give it with --input")
    return replace(inputs, arguments=tuple(each for each in inputs.arguments if each.name != "labels"))


def run(
    model: nn.Module, prompt: Inputs, scenario: Scenario, recorder: Recorder, assume: Callable[[Assumption], None]
) -> None:
    decoder, later = _Decoder(model.eval(), prompt), (scenario.generate or 1) - 1
    with torch.no_grad(), autocast_to(scenario.autocast):
        kernels.end_pass(0)
        decoder.prefill(0)
        kernels.end_pass()
        if later:
            decoder.next_token()
            kernels.end_pass(later / 2 if later > 1 else 1)  # a token's cost rises in a straight line
        if later > 1:
            with recorder.skipping():  # a sliding window is trimmed only by a step
                decoder.prefill(later - 2)
                decoder.next_token()
            kernels.end_pass(0)
            recorder.end_step()
            decoder.next_token()
            kernels.end_pass(later / 2)
    if decoder.slot:
        assume(
            Assumption(
                f"greedy decoding with the cache in `{decoder.slot}`; as that grows, the allocator may reserve more"
            )
        )
    elif later:
        assume(
            Assumption("forward returns no cache that it takes back, so each token runs the whole sequence", "medium")
        )


class _Decoder:
    slot: str | None = None  # the argument that takes the cache

    def __init__(self, model: nn.Module, prompt: Inputs) -> None:
        parameters = signatures.signature_of(model.forward).parameters
        self._model, self._prompt, self._length, self._made = model, prompt, axes.length_of(prompt) or 1, 0
        self._options = {name: 1 for name in ("logits_to_keep",) if name in parameters}
        self._options |= {name: True for name in ("use_cache",) if name in parameters}
        given = {argument.name for argument in prompt.arguments}
        free = [name for name, each in parameters.items() if each.default is None and name not in given]
        self._slots: list[str] = [name for name in _CACHES if name in parameters] or free
        self._has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self._cache: Any = None
        self._encoded: Any = None

    def prefill(self, made: int) -> None:
        """Of the prompt, and of as many new tokens."""
        self._cache, self._made = None, made
        self._forward(made + (1 if self._has_encoder else self._length), {})

    def next_token(self) -> None:
        self._made += 1
        for slot in self._slots if self._cache is not None else ():
            with channel.tolerating() as failed:
                self._forward(1, {slot: self._cache})
            if not failed:
                self.slot, self._slots = slot, [slot]
                return
            if slot in _CACHES:
                raise failed[0]
        self._slots = []
        self.prefill(self._made)

    def _forward(self, length: int, given: dict[str, Any]) -> None:
        inputs, options = axes.with_length(self._prompt, length), self._options | given
        if self._has_encoder:
            self._encoded = self._encoded or self._model.get_encoder()(self._prompt.lead)
            inputs, options = Inputs(()), options | {"encoder_outputs": self._encoded, "decoder_input_ids": inputs.lead}
        kept = (each for each in inputs.arguments if each.name not in options)
        output = Inputs((*kept, *(Argument(name, value, True) for name, value in options.items()))).call(self._model)
        if isinstance(output, Mapping):
            self._cache = next((output[name] for name in _CACHES if name in output), None)
        else:
            parts = output[:0:-1] if isinstance(output, tuple | list) else ()
            self._cache = next((part for part in parts if any(each.dim() for each in tensors_within(part))), None)
