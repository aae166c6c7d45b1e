"""Search for inputs that a model accepts, repairing each guess from the operation that refused it."""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.inputs import InputSpec, TensorSpec
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import independence
from torchdoctor.worker.analyses.learning import Learning
from torchdoctor.worker.analyses.trial import Trial, attempt
from torchdoctor.worker.providers import flags
from torchdoctor.worker.providers.guess import repairs, templates, vocabulary
from torchdoctor.worker.providers.guess.repairs import Guess
from torchdoctor.worker.subject.axes import BATCH_WORD
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.tracing.storages import dtype_name, facts
from torchdoctor.worker.tracing.tracer import release_tensors

ATTEMPTS_PER_TEMPLATE = 60
ATTEMPTS_WITHOUT_PROGRESS = 14
FLAWED_SUCCESSES = 3
FIXED_SIZES = 3


@dataclass(frozen=True)
class Outcome:
    specs: tuple[str, ...]
    trial: Trial


def furthest(outcomes: Sequence[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: (not outcome.trial.unbatched, outcome.trial.progress))


class Search:
    def __init__(self, subject: Subject, seconds: float, numbers: list[int]) -> None:
        """`seconds` are of this process's own time, so that a busy machine finds the same inputs. `numbers` were
        guessed for the constructor, and may be sizes of the input."""
        self._numbers = numbers
        self._subject, model = subject, subject.model
        self._slots = templates.slots_of(model)
        takes_state = any(vocabulary.role_of(slot.name) == "state" for slot in self._slots[1:])
        self._states = templates.own_states(model) if takes_state else []
        kinds = {dtype_name(parameter.dtype) for parameter in model.parameters() if parameter.is_floating_point()}
        self._floats = kinds.pop() if len(kinds) == 1 else "f32"  # for a model that is all double, or all half
        self._successes: dict[str, Trial] = {}
        self._tried: set[str] = set()
        self._deadline = time.process_time() + seconds
        self.only_positive = False  # normal values gave NaN
        self.failures: list[Outcome] = []

    @property
    def _model(self) -> nn.Module:
        return self._subject.model

    def run(self) -> tuple[str, ...] | None:
        """The best inputs found. A guess that mixes samples or gives NaN is kept only if no other does better."""
        if not self._slots:
            return () if self._attempt(()).error is None else None
        found: list[tuple[int, Guess]] = []
        firsts = templates.first_inputs(self._model, self._slots[0].name)
        for first in [*(templates.steps_first(self._model, firsts[0]) if self._states else ()), *firsts]:
            if (guess := self._descend(first)) is not None:
                guess = self._refine(guess)
                found.append((self._flaws(guess), guess))
                if found[-1][0] == 0 or len(found) == FLAWED_SUCCESSES:
                    break
        if not found and (guess := self._with_fixed_sizes()) is not None:
            found.append((0, guess))
        return self._spell(min(found, key=lambda pair: pair[0])[1]) if found else None

    def _specs(self, guess: Guess) -> list[InputSpec]:
        plain = repairs.edited(
            guess, lambda s: replace(s, batch_axis=None, dtype=self._floats if s.dtype == "f32" else s.dtype)
        )
        variadic = (slot.kind in (slot.VAR_POSITIONAL, slot.POSITIONAL_ONLY) for slot in self._slots)
        named = zip(self._slots, variadic, plain, strict=True)
        return [InputSpec(None if unnamed else slot.name, value) for slot, unnamed, value in named]

    def _spell(self, guess: Guess) -> tuple[str, ...]:
        return tuple(map(str, self._specs(guess)))

    def _inputs(self, guess: Guess) -> Inputs:
        return flags.inputs(self._model, self._specs(guess))

    def _attempt(self, guess: Guess) -> Trial:
        if known := self._successes.get(repr(guess)):
            return known
        state = _state(self._model)
        trial = attempt(self._model.train(), self._inputs(guess))
        if trial.error:
            self._keep(Outcome(self._spell(guess), trial))
        else:
            self._successes[repr(guess)] = trial
        if _state(self._model) != state or not trial.is_finite:  # a lazy layer, a cache or a statistic remembers it
            self._subject.reset()
        return trial

    def _keep(self, failure: Outcome) -> None:
        """Only the furthest failure is looked into, so only it may hold on to its tensors."""
        rivals = [furthest(self.failures), failure] if self.failures else [failure]
        self.failures.append(failure)
        for rival in rivals:
            if rival is not furthest(rivals) and rival.trial.error:
                release_tensors(rival.trial.error)

    def _descend(self, first: Any) -> Guess | None:
        """Best first, from one template: the guess whose parent got furthest is tried next."""
        options = [templates.companions(slot, first, self._states) for slot in self._slots[1:]]
        order = itertools.count()
        queue: list[tuple[Any, int, Guess]] = [((), next(order), (first, *(values[0] for values in options)))]
        stalled: Counter[int] = Counter()
        accident = None
        for _ in range(ATTEMPTS_PER_TEMPLATE):
            while queue and repr(queue[0][2]) in self._tried:
                heapq.heappop(queue)
            if not queue or (self.failures and time.process_time() > self._deadline):
                break
            guess = heapq.heappop(queue)[2]
            self._tried.add(repr(guess))
            trial = self._attempt(guess)
            requirements = trial.requirements
            if trial.error is None:
                if not trial.refolded or any(templates.BATCH in output.shape for output in trial.outputs):
                    return guess
                accident, requirements = accident or guess, [trial.refolded]
            stalled[trial.progress] += 1
            if stalled[trial.progress] > ATTEMPTS_WITHOUT_PROGRESS * len(self._slots):
                if trial.progress == max(stalled):
                    break
                continue
            miss = min((abs(math.log(d.want / d.got)) for d in requirements if d.got and d.want), default=math.inf)
            refused = next((index for index, slot in enumerate(self._slots) if slot.name == trial.refused), None)
            children = list(repairs.repaired(guess, requirements, refused))
            for child in (*children[:4], *self._alternatives(guess, trial), *children[4:]):
                heapq.heappush(queue, ((-trial.progress, miss, repairs.is_large(child)), next(order), child))
        return accident

    def _alternatives(self, guess: Guess, trial: Trial) -> Iterator[Guess]:
        """Other kinds of value for the later parameters, those not yet accepted first."""
        accepted = {name for name, tensor in trial.inputs.tensors() if _number(tensor) in trial.consumed}
        later = sorted(range(1, len(guess)), key=lambda index: self._slots[index].name in accepted)
        masks = [vocabulary.role_of(slot.name) == "mask" for slot in self._slots]
        if sum(masks) > 1:  # too many to find one by one
            yield tuple(None if is_mask else value for is_mask, value in zip(masks, guess, strict=True))
        columns = [
            [(i, value) for value in templates.companions(self._slots[i], guess[0], self._states)] for i in later
        ]
        for index, value in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*columns))):
            yield (*guess[:index], value, *guess[index + 1 :])
        if trial.error and not trial.requirements:  # such as a loss that wants probabilities
            yield _positive(guess)

    def _with_fixed_sizes(self) -> Guess | None:
        """A model that holds its own batch size or length: in an argument, an attribute or a global."""
        held = [value for module in self._model.modules() for value in _batch_sizes(module)]
        required = {(r.got, r.want) for failure in self.failures for r in failure.trial.requirements}
        ours = {templates.BATCH, templates.STEPS}
        clashing = [size for size in self._numbers if any({*pair} - ours == {size} for pair in required)]
        for size in list(dict.fromkeys([*held, *clashing, 1]))[:FIXED_SIZES]:
            for first in templates.first_inputs(self._model, self._slots[0].name)[:3]:
                leads = repairs.rebatched((first,), size)
                leads += repairs.resized((first,), templates.STEPS, size) if size in clashing else ()
                if found := next(filter(None, map(self._descend, leads)), None):
                    return found
        return None

    def _refine(self, guess: Guess) -> Guess:
        """Use small images, the whole vocabulary, masks that hide nothing, and values that give no NaN."""
        guess = next((small for small in repairs.shrunk(guess) if self._attempt(small).error is None), guess)
        trial = self._attempt(guess)
        for index, slot in enumerate(self._slots):
            tensors = [tensor for name, tensor in trial.inputs.tensors() if name == slot.name]
            if bound := next((trial.tables[n] for n in map(_number, tensors) if n in trial.tables), None):
                widen = repairs.edited(guess, lambda s: replace(s, below=bound) if s.below else s, index)
                guess = widen if self._attempt(widen).error is None else guess
            if vocabulary.role_of(slot.name) == "mask" and isinstance(guess[index], TensorSpec):
                flipped = repairs.edited(guess, _flipped, index)
                guess = min(guess, flipped, key=self._blindness)
        if _is_in_range(self._attempt(guess), guess):
            return guess
        if _is_in_range(other := self._attempt(_positive(guess)), guess):
            self.only_positive = not other.error
            return guess if other.error else _positive(guess)
        return guess

    def _blindness(self, guess: Guess) -> tuple[bool, bool, int]:
        """A mask of the wrong polarity gives NaN, or hides the inputs from some parameters."""
        trial, blind = self._attempt(guess), 0
        if not trial.error and trial.is_finite:
            with channel.tolerating():  # the probes will meet it again, and report it
                (learning := Learning()).step(self._subject, inputs=self._inputs(guess))
                blind = sum(not learning.learns(weight) for weight in self._model.parameters())
            self._subject.reset()
        return trial.error is not None, not trial.is_finite, blind

    def _flaws(self, guess: Guess) -> int:
        trial = self._attempt(guess)
        if trial.error or trial.unbatched or self._attempt(repairs.rebatched(guess, templates.BATCH - 1)).error:
            return 4
        inputs, model = self._inputs(guess), self._model.eval()
        with compat.functions_off():
            if any(facts(output).blank for output in trial.outputs):
                return 0
        mixed = None
        with channel.tolerating():
            mixed = independence.effect_of_replacing(model, inputs, 0, independence.outputs_for(model, inputs)).mixed
        return int(not trial.is_finite) + int(bool(mixed))


def _is_in_range(trial: Trial, guess: Guess) -> bool:
    """Pixels often lie between 0 and 1. Nothing says so of other inputs, so their overflow stays a finding."""
    is_image = any(len(spec.shape) > 3 for spec in repairs.specs_in(guess)[:1])
    return trial.is_finite and not (is_image and trial.overflows)


def _number(tensor: torch.Tensor) -> int:
    with compat.functions_off():
        return facts(tensor).number


def _flipped(spec: TensorSpec) -> TensorSpec:
    return replace(spec, fill=type(spec.fill)(not spec.fill)) if isinstance(spec.fill, int) else spec


def _positive(guess: Guess) -> Guess:
    return repairs.edited(guess, lambda s: replace(s, below=1) if s.dtype == "f32" and s.fill is None else s)


def _state(model: nn.Module) -> list[Any]:
    """Changes if a forward pass leaves something behind that the next would see."""
    shapes = [None if nn.parameter.is_lazy(t) else t.shape for t in (*model.parameters(), *model.buffers())]
    kept = [holding.value.shape for holding in holdings.holdings(model) if isinstance(holding.value, torch.Tensor)]
    return [*shapes, *kept]


def _batch_sizes(module: nn.Module) -> list[int]:
    code, scope = (getattr(type(module).forward, name, None) for name in ("__code__", "__globals__"))
    named = {**{name: scope.get(name) for name in code.co_names}, **vars(module)} if code and scope else vars(module)
    return [value for name, value in named.items() if BATCH_WORD.fullmatch(name) and type(value) is int]
