"""Work out a recipe: the flags, else the file's convention or own calls, else guesses. Each choice is reported."""

import ast
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from torchdoctor.records.crash import Phase
from torchdoctor.records.inputs import as_flag, parse_input
from torchdoctor.records.job import Options, Recipe
from torchdoctor.records.progress import Given, Remark, Source
from torchdoctor.records.reasons import Reason
from torchdoctor.source import reading
from torchdoctor.source.paths import shown
from torchdoctor.worker import channel
from torchdoctor.worker.analyses import independence
from torchdoctor.worker.analyses.trial import attempt
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import limits
from torchdoctor.worker.providers.file import environment, examples
from torchdoctor.worker.providers.file.building import CONVENTION, Builder, NotAModel
from torchdoctor.worker.providers.guess import certainty
from torchdoctor.worker.providers.guess.constructor import WITHOUT_WEIGHTS, Guesses
from torchdoctor.worker.providers.guess.search import Outcome, Search, furthest
from torchdoctor.worker.subject import subject
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, sites
from torchdoctor.worker.tracing.tracer import failed_modules

SMALL_BATCH, LARGE_BATCH = 3, 8
SECONDS_FOR_INPUTS, SECONDS_IN_ALL = 15, 30  # spent on guesses that fail


class Unchecked(Exception):
    """The model could not be run, and that may be no fault of its own. `model` is there if it could be built."""

    def __init__(self, reason: Reason, model: nn.Module | None = None, cause: BaseException | None = None) -> None:
        self.reason = reason
        self.model = model
        self.needs_gpu = cause is not None and limits.reason_for(cause) is not None


class Broken(Exception):
    """The model fails by itself."""

    def __init__(self, error: BaseException, during: Phase, model: nn.Module | None = None) -> None:
        self.error, self.during, self.model = error, during, model


class Resolver:
    def __init__(self, builder: Builder, options: Options) -> None:
        self._builder, self._options = builder, options
        self._refused: list[BaseException] = []  # by the constructor
        self._attempts: list[list[Outcome]] = []
        self._model: nn.Module | None = None
        self._givens: list[tuple[Given, ...]] = []
        self._guesses: Guesses | None = None
        self._first_tried: tuple[Given, ...] = ()
        self._init_guessed = self._as_written = False

    def resolve(self) -> Subject:
        deadline = time.process_time() + SECONDS_IN_ALL
        for init, given in self._constructions():
            if self._attempts and time.process_time() > deadline:
                break
            self._as_written = init is None
            if init is not None:
                self._first_tried = self._first_tried or given
            if (model := self._build(init, given)) is None:
                continue
            self._model = self._model if self._model is not None else model
            self._givens.append(given)
            if found := self._find_inputs(model, init, given):
                return found
        raise self._verdict()

    def _constructions(self) -> Iterator[tuple[str | None, tuple[Given, ...]]]:
        builder, flag = self._builder, self._options.init or ""
        call = builder.candidate.call
        given: tuple[Given, ...] = ()
        if flag:
            given = (Given("init", (flag,), "flag"),)
        elif builder.follows_convention:
            function = builder.session.program.functions[CONVENTION]
            given = (Given("init", (f"{CONVENTION}()",), "file", reading.span_of(builder.target.file, function)),)
        elif call:
            text = " ".join(ast.unparse(call).split())
            written = text if len(text) <= 80 else f"{ast.unparse(call.func)}(...)"
            yield None, (Given("init", (written,), "file", reading.span_of(builder.target.file, call)),)
            if self._model is not None:
                return
        try:
            callee, known = builder.callee(), set(builder.known_arguments(flag))
        except (Exception, SystemExit) as error:
            cause = builder.session.root_cause(error)
            if flag and not failures.is_of_the_machine(cause):
                raise Unchecked(Reason("flag-does-not-fit", "--init", "it", cause=failures.reason(cause))) from error
            self._refused.append(cause)
            return
        if not callable(callee):
            raise NotAModel(f"`{builder.candidate.name}` is a {type(callee).__name__}, not a model")
        self._guesses = None if isinstance(callee, nn.Module) else Guesses(callee, known, builder.target.file)
        for guess in self._guesses or [""]:
            self._init_guessed = bool(guess)
            guessed = (Given("init", (guess,), "guess"),) if guess else ()
            yield (
                ", ".join(filter(None, (flag.rstrip(", "), guess))),
                given + guessed or (Given("init", (), "defaults"),),
            )

    def _build(self, init: str | None, given: tuple[Given, ...]) -> nn.Module | None:
        channel.stage("building the model")
        try:
            return subject.build(self._builder, init, fits=None, for_reuse=True)
        except NotAModel:
            raise
        except (Exception, SystemExit) as error:
            channel.debug(error)
            cause = self._builder.session.root_cause(error)
        in_the_model = certainty.is_in_the_model(cause)
        is_ours = self._init_guessed or bool(self._guesses and self._guesses.left_out(cause))
        is_ours |= bool(environment.unset_options) and "NoneType" in str(cause)
        is_ours |= self._builder.candidate.call is None and certainty.reads_imported_settings(cause)
        by_itself = in_the_model and not is_ours and not self._is_from_another_statement(cause)
        if not failures.is_of_the_machine(cause) and (by_itself or isinstance(cause, MemoryError)):
            self._report(given)
            raise Broken(cause, "construction")
        self._refused.append(cause)
        if self._guesses:
            self._guesses.learn(cause)
        return None

    def _is_from_another_statement(self, error: BaseException) -> bool:
        session, own = self._builder.session, self._builder.candidate.statement
        is_earlier = any(failure is error and statement is not own for statement, failure in session.failures.items())
        is_unfinished = self._as_written and self._builder.has_unfinished_arguments()
        return is_earlier or is_unfinished or session.may_have_caused(error)

    def _find_inputs(self, model: nn.Module, init: str | None, given: tuple[Given, ...]) -> Subject | None:
        fits = subject.has_values(holdings.state_of(model))
        recipe = Recipe(init, None, fits, guessed=self._init_guessed, init_guessed=self._init_guessed)
        if self._options.inputs:
            inputs = Inputs.from_specs(model, map(parse_input, self._options.inputs))
            stated = Given("input", self._options.inputs, "flag")
            return self._try_stated(model, inputs, replace(recipe, inputs=self._options.inputs), (*given, stated))
        # The file's own inputs suit the file's own model, and perhaps no other.
        if (example := examples.find(self._builder)) and (init in (None, WITHOUT_WEIGHTS) or example.statement is None):
            channel.stage("making the file's own inputs")
            try:
                inputs = examples.inputs_of(example, self._builder, model)
            except (Exception, SystemExit) as error:
                why = failures.reason(self._builder.session.root_cause(error))
                channel.send(Remark("the inputs of the file's own call could not be made", why))
            else:
                stated = Given("input", inputs.describe(), "file", example.span(self._builder))
                return self._try_stated(model, inputs, recipe, (*given, stated))
        channel.stage("running forward on guessed inputs")
        search = Search(model, lambda: subject.build_again(self._builder, init, fits), SECONDS_FOR_INPUTS)
        if (specs := search.run()) is None:
            self._attempts.append(search.failures)
            if self._guesses and (nearest := furthest(search.failures).trial.error):
                self._guesses.learn(nearest)
            return None
        if search.only_positive:
            channel.send(Remark("normal random inputs give NaN or Inf, so yours were taken to lie between 0 and 1"))
        self._report((*given, Given("input", specs, "guess" if specs else "defaults")))
        return Subject.load(self._builder, replace(recipe, inputs=specs, guessed=True), fits)

    def _try_stated(self, model: nn.Module, inputs: Inputs, recipe: Recipe, given: tuple[Given, ...]) -> Subject | None:
        channel.stage("running forward")
        lead, axis = independence.lead_of(inputs), inputs.batch_axis or 0
        count = lead.shape[axis] if lead is not None and lead.dim() > max(axis, 1) else SMALL_BATCH
        # One sample cannot show mixing, and batch norm refuses to train on it.
        for batch in [SMALL_BATCH, None] if count == 1 or count > LARGE_BATCH else [None]:
            trial = attempt(model.train(), subject.for_probes(inputs, Recipe(batch=batch)))
            if trial.error is None:
                self._report(given)
                return Subject.load(self._builder, replace(recipe, batch=batch), recipe.fits)
            model = subject.build_again(self._builder, recipe.init, recipe.fits)
        assert trial.error
        cause = self._builder.session.root_cause(trial.error)
        if self._init_guessed:
            self._attempts.append([Outcome(given[-1].values, trial)])
            return None
        self._report(given)
        if failures.is_of_the_machine(cause) or cause is not trial.error or self._is_from_another_statement(cause):
            raise Unchecked(Reason("forward-failed", cause=failures.reason(cause)), model, cause)
        if given[-1].source == "flag" and not sites.raised_at(cause) and len(failed_modules(cause)) < 2:
            raise Unchecked(Reason("flag-does-not-fit", "--input", "forward", cause=failures.reason(cause)), model)
        raise Broken(cause, "forward", model)

    def _verdict(self) -> Exception:
        if not self._attempts:
            errors = [error for error in self._refused if "@unknown" not in str(error)] or self._refused
            if all(map(certainty.holds_for_any_arguments, errors)) and not self._is_from_another_statement(errors[0]):
                return Broken(errors[0], "construction")
            if not failures.is_of_the_machine(errors[0]):
                self._suggest(self._first_tried or (Given("init", ("...",), "guess"),), ())
            return Unchecked(Reason("not-built", cause=failures.reason(errors[0])))
        guesses = [value for givens in self._givens for g in givens if g.source == "guess" for value in g.values]
        certain = None if self._options.inputs else certainty.certain_failure(self._attempts, ", ".join(guesses))
        nearest = certain or furthest(self._attempts[0])
        assert nearest.trial.error
        cause = self._builder.session.root_cause(nearest.trial.error)
        if self._model is not None and certainty.is_only_a_stub(self._model):
            return Unchecked(Reason("forward-is-a-stub", cause=failures.reason(cause)))
        source: Source = "flag" if self._options.inputs else "guess"
        self._report((*self._givens[0], Given("input", nearest.specs, source)))
        if certain and cause is nearest.trial.error and not self._is_from_another_statement(cause):
            return Broken(cause, "forward", self._model)
        if not failures.is_of_the_machine(cause):
            self._suggest(self._givens[0], nearest.specs)
        if failures.is_of_the_machine(cause):
            return Unchecked(Reason("forward-failed", cause=failures.reason(cause)), self._model, cause)
        return Unchecked(Reason("no-guess-ran", cause=failures.reason(cause)), self._model)

    def _suggest(self, givens: tuple[Given, ...], inputs: tuple[str, ...]) -> None:
        target = self._builder.target
        init = ", ".join(value for given in givens if given.source in ("flag", "guess") for value in given.values)
        flags = [*([as_flag("init", init)] if init else []), *(as_flag("input", spec) for spec in inputs)]
        command = " ".join(
            ["torchdoctor check", shlex.quote(f"{target.module or shown(target.file)}:{target.name}"), *flags]
        )
        channel.send(Remark(f"correct the nearest attempt, and run: {command}"))

    @staticmethod
    def _report(givens: tuple[Given, ...]) -> None:
        for given in givens:
            channel.send(given)
