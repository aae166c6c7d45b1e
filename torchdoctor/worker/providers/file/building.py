"""Build a candidate's model: as the file itself does, or from arguments given, found and guessed."""

import ast
from typing import Any

import torch
from torch import nn

from torchdoctor.records.job import Job
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Reason, Unchecked
from torchdoctor.source import reading, syntax
from torchdoctor.worker import channel, patches
from torchdoctor.worker.analyses.uninitialised import Unfilled
from torchdoctor.worker.providers import flags, project
from torchdoctor.worker.providers.file.discovery import Candidate, Discovery, unchained
from torchdoctor.worker.providers.file.session import Session, impatient, open_program
from torchdoctor.worker.subject import capacity, signatures
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.storages import ledger
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.kernel import weightless

CONVENTION = "get_init_inputs"
_CPU = ("'cpu'", "torch.device('cpu')")


class NotAModel(Unchecked):
    def __init__(self, what_it_is: str) -> None:
        super().__init__(Reason("not-a-model", detail=what_it_is))


class Builder:
    """Each `build` starts from a fresh namespace, so that nothing a probe did is carried over."""

    def __init__(self, job: Job) -> None:
        target, program = job.target, open_program(job.target)
        self.target, self._job, self._program = target, job, program
        self.session = Session(target, program)
        candidate = Discovery(self.session).named(target.name or "")
        if candidate is None:
            raise NotAModel(f"the file defines no `{target.name}`")
        self.candidate: Candidate = candidate
        self.uninitialised: list[Uninitialised] = []  # in the last model built
        self._used = False

    @property
    def follows_convention(self) -> bool:
        return CONVENTION in self._program.functions

    def callee(self) -> Any:
        return self.session.evaluate(self.candidate.callee, self.candidate.statement)

    def build(self, init: str | None, fits: bool | None) -> nn.Module:
        """With real weights if they fit. With None that is not known yet, so the model is first sized without them."""
        weightless.allowance = capacity.working_limit() if fits else ledger.real_bytes + capacity.FIRST_ALLOWANCE
        blanks_before = weightless.blanks_made
        with tracer.watching(Unfilled(poison=True)) as unfilled:
            model = self._construct(init)
        self.uninitialised = list(unfilled.mend(model))
        if fits is None and capacity.weight_bytes(model) <= capacity.weights_limit():
            if weightless.blanks_made > blanks_before:
                return self.build(init, True)
            weightless.allowance = capacity.working_limit()
        layers.name_layers(model)
        return model

    def _construct(self, init: str | None) -> nn.Module:
        """With None, exactly as the file does. Otherwise `init` adds to and overrides what the file provides."""
        if self._used:
            self.session = Session(self.target, self._program)
        self._used = True
        model = self._as_written() if init is None and not self._is_told_cpu() else self._with(init or "")
        if not isinstance(model, nn.Module):
            raise NotAModel(f"`{self.candidate.name}` gives a {type(model).__name__}, not an nn.Module")
        _step_in_place_of_forward(model)
        return model

    def known_arguments(self, init: str) -> dict[str, Any]:
        signature = signatures.signature_of(self.callee())
        known: dict[str, Any] = {}
        for args, kwargs in self._from_file(), self._from_text(init):
            known |= signature.bind_partial(*args, **kwargs).arguments
        return known

    def _is_told_cpu(self) -> bool:
        """`Net(device="cpu")` is the caller's choice, and one with a GPU would make another."""
        call, where = self.candidate.call, self.candidate.statement
        for given in syntax.arguments_of(call) if call and where else ():
            writers = (
                self._program.writers(given.id, where.scope, where.position)
                if where and isinstance(given, ast.Name)
                else []
            )
            if ast.unparse(getattr(writers[0].node, "value", given) if len(writers) == 1 else given) in _CPU:
                return True
        return False

    def _as_written(self) -> Any:
        candidate, session = self.candidate, self.session
        assert candidate.statement and candidate.call
        if not candidate.variable or candidate.statement.hazard or candidate.statement.guards:
            return session.evaluate(candidate.call, candidate.statement)
        scope, name = candidate.variable
        session.perform(candidate.statement)
        if candidate.statement in session.failures:
            raise session.failures[candidate.statement]
        model = session.value_of(name, scope)
        for later in self._program.later_writers(candidate.variable, candidate.statement.position):
            if name not in later.binds:
                session.perform(later)
            elif syntax.dotted(unchained(getattr(later.node, "value", candidate.call))) != name:
                break
            elif isinstance(later.node, ast.Assign) and syntax.root_name(later.node.value) == name:
                session.perform(later)  # `model = model.half()`
        return model.module if isinstance(model, nn.DataParallel) else model

    def _with(self, init: str) -> Any:
        callee = self.callee()
        if isinstance(callee, nn.Module):
            return callee
        bound = signatures.signature_of(callee).bind_partial()
        bound.arguments.update(self.known_arguments(init))
        flagged = bound.signature.bind_partial(*(by_flag := self._from_text(init))[0], **by_flag[1]).arguments
        is_own = sites.is_users(signatures.file_of(callee))
        for name, parameter in bound.signature.parameters.items():
            value = bound.arguments.get(name, parameter.default if is_own else parameter.empty)
            is_cpu = isinstance(value, str | torch.device) and str(value) == "cpu" and name != "map_location"
            # Such a model expects to be told its device, and not just moved.
            if name not in flagged and (is_cpu or (name == "device" and value is None)):
                bound.arguments[name] = type(value)("cuda") if is_cpu else torch.device("cuda")  # whichever is probed
        return callee(*bound.args, **bound.kwargs)

    def _from_file(self) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of the file's own call, less those that cannot be had, such as the size of a data set."""
        if self.follows_convention:
            given = list(self.session.evaluate(ast.Call(ast.Name(CONVENTION, ast.Load()), [], [])))
            is_pair = len(given) == 2 and isinstance(given[0], list) and isinstance(given[1], dict)  # ParityBench's
            return (given[0], given[1]) if is_pair else (given, {})
        call = self.candidate.call
        values: dict[str, Any] = {}
        if call is None:
            return [], {}
        names = list(signatures.signature_of(self.callee()).parameters)
        positional = [] if any(isinstance(node, ast.Starred) for node in call.args) else call.args
        for name, node in (*zip(names, positional, strict=False), *((k.arg, k.value) for k in call.keywords)):
            with channel.tolerating(), impatient():
                value = self.session.evaluate(node, self.candidate.statement)
                is_empty = type(value) in (int, list, dict) and not value
                if not (is_empty and self.session.lacks_data([node], self.candidate.statement)):
                    values.update({name: value} if name else value)
        return [], values

    def has_unfinished_arguments(self) -> bool:
        call = self.candidate.call
        return call is not None and self.session.lacks_data(syntax.arguments_of(call), self.candidate.statement)

    def _from_text(self, init: str) -> tuple[Any, dict[str, Any]]:
        self.session.prepare(reading.parse_arguments(init))
        return flags.arguments(init, project.helpers(self._job, init) | vars(self.session.module))


def _step_in_place_of_forward(model: Any) -> None:
    """A Lightning module need not have a forward: the one that it inherits only raises."""
    kind = type(model)
    if not _is_lightnings(kind.forward) or not hasattr(kind, "training_step"):
        return
    if _is_lightnings(kind.training_step):
        raise NotAModel(f"`{kind.__name__}` has neither `forward` nor `training_step`")
    if not model.automatic_optimization or "optimizer_idx" in signatures.signature_of(kind.training_step).parameters:
        raise NotAModel(f"`{kind.__name__}` has no `forward`, and its steps need a Trainer: use `torchdoctor run`")
    patches.replace(kind, forward=kind.training_step)
    channel.send(Remark("it has no `forward`, so `training_step` was called, without a Trainer"))


def _is_lightnings(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(("lightning.", "pytorch_lightning."))
