"""Work out a recipe: the flags, else the file's convention or own calls, else guesses. Each choice is reported."""

import ast
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from torchdoctor.records.crash import Phase
from torchdoctor.records.inputs import as_flag
from torchdoctor.records.job import Job, Options, Placeholder, Recipe
from torchdoctor.records.lessons import Lesson
from torchdoctor.records.progress import Given, Guessing, Remark, Source
from torchdoctor.records.reasons import Reason, Unchecked
from torchdoctor.source import reading
from torchdoctor.source.paths import shown
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.trial import Trial, attempt
from torchdoctor.worker.blame import failures
from torchdoctor.worker.blame.requirements import requirements_of
from torchdoctor.worker.providers import flags, project
from torchdoctor.worker.providers.file import environment, examples, scoring
from torchdoctor.worker.providers.file.building import CONVENTION, Builder, NotAModel
from torchdoctor.worker.providers.guess import certainty
from torchdoctor.worker.providers.guess.constructor import WITHOUT_WEIGHTS, Guesses
from torchdoctor.worker.providers.guess.search import Outcome, Search, furthest
from torchdoctor.worker.subject import capacity, effort, signatures
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, sites
from torchdoctor.worker.tracing.tracer import failed_modules

SECONDS_FOR_INPUTS, SECONDS_IN_ALL = 15, 30  # spent on guesses that fail


class Broken(Exception):
    """The model fails by itself."""

    def __init__(self, error: BaseException, during: Phase) -> None:
        self.error, self.during = error, during


class _OnlyInASlice(Exception):
    """The file's own call fails here, and not when the whole script is run."""


def load(job: Job, fits: bool) -> Subject:
    """Follow a recipe that another job has worked out."""
    builder, recipe = Builder(job), replace(job.recipe, fits=fits)
    subject = _subject(builder, builder.build(recipe.init, fits), job.options, recipe)
    if recipe.inputs is None:
        example = examples.find(builder)
        assert example
        subject.use(examples.inputs_of(example, builder, subject.model))
    else:
        subject.use(flags.inputs(subject.model, recipe.inputs))
    return subject


def _subject(builder: Builder, model: nn.Module, options: Options, recipe: Recipe) -> Subject:
    return Subject(
        model,
        builder.target.file,
        options,
        recipe,
        build=lambda: builder.build(recipe.init, recipe.fits),
        loss_calls=lambda: examples.losses_after(builder),
        take_loss=lambda subject: scoring.lend(builder, subject),
        root_cause=lambda error: builder.session.root_cause(error),
    )


class Resolver:
    """`resolve` raises `Broken` or `Unchecked`. `model` is then the first that could be built, if any could."""

    def __init__(self, job: Job, is_made_up: Callable[[], object]) -> None:
        """`is_made_up` tells whether a stand-in has answered a constructor's read."""
        self._is_made_up = is_made_up
        self.builder, self._options = Builder(job), job.options
        self._refused: list[BaseException] = []  # by the constructor
        self._attempts: list[list[Outcome]] = []
        self.model: nn.Module | None = None
        self._givens: list[tuple[Given, ...]] = []
        self._guesses: Guesses | None = None
        self._first_tried: tuple[Given, ...] = ()
        self._init_guessed = self._as_written = False
        self._lessons = project.Lessons(job, bool(self.builder.candidate.call))
        self._taught: list[Lesson] = []  # those that the present attempt follows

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
            self.model = self.model if self.model is not None else model
            self._givens.append(given)
            if found := self._find_inputs(model, init, given):
                return found
        raise self._verdict()

    def _constructions(self) -> Iterator[tuple[str | None, tuple[Given, ...]]]:
        builder, flag = self.builder, self._options.init or ""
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
            if self.model is not None:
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
        is_open = not (flag or builder.follows_convention or isinstance(callee, nn.Module))
        is_open &= not self._options.inputs or bool(signatures.required(callee))
        if is_open and (taught := self._lessons.best(callee, is_forward=False)) and taught.values:
            yield from self._as_taught(taught, callee)
        self._guesses = None if isinstance(callee, nn.Module) else Guesses(callee, known, builder.target.file)
        for guess in self._guesses or [""]:
            if guess:
                channel.send(Guessing())
            self._init_guessed = bool(guess)
            guessed = (Given("init", (guess,), "guess"),) if guess else ()
            yield (
                ", ".join(filter(None, (flag.rstrip(", "), guess))),
                given + guessed or (Given("init", (), "defaults"),),
            )

    def _script_gets_past(self, error: BaseException, is_forward: bool) -> bool:
        """Then it came of running only some of the file's statements."""
        return (taught := self._lessons.own(is_forward)) is not None and taught.raised != type(error).__name__

    def is_filled_by_script(self) -> bool:
        """Some scripts initialise every parameter themselves, once the model is built."""
        return (taught := self._lessons.own(is_forward=False)) is not None and taught.is_filled

    def _as_taught(self, taught: Lesson, callee: Any) -> Iterator[tuple[str, tuple[Given, ...]]]:
        """What could not be spelt is guessed. If the whole does not run, it is as though it had never been tried."""
        rest = next(iter(Guesses(callee, set(map(project.name_of, taught.values)), self.builder.target.file)))
        self._init_guessed, self._taught = True, [taught]
        yield (
            ", ".join((*taught.values, *filter(None, [rest]))),
            (project.given(taught), Given("init", (rest,), "guess"))[: 1 + bool(rest)],
        )
        self._taught, self._first_tried, self.model = [], (), None
        for kept in self._refused, self._attempts, self._givens:
            kept.clear()

    def _try_taught(self, subject: Subject, taught: Lesson, given: tuple[Given, ...]) -> Subject | None:
        """Random values of the script's shapes may fail where its own did not."""
        given = (*given, project.given(taught))
        with channel.tolerating() as failed:
            subject.recipe = replace(subject.recipe, inputs=taught.values, guessed=True)
            subject.use(flags.inputs(subject.model, taught.values))
            effort.choose_batch(subject)
            if attempt(subject.model.train(), subject.inputs).is_finite:
                self._taught.append(taught)
                return self._accept(subject, given)
        built = self._lessons.own(is_forward=False)
        is_own = taught.is_exact and built and built.is_exact and (self._taught or not built.values)
        if (
            failed
            and is_own
            and type(failed[0]).__name__ == taught.raised
            and not failures.is_of_the_machine(failed[0])
        ):
            self._report(given)
            raise Broken(failed[0], "forward")
        subject.recipe = replace(subject.recipe, batch=None)
        subject.reset()
        return None

    def _build(self, init: str | None, given: tuple[Given, ...]) -> nn.Module | None:
        channel.stage("building the model")
        try:
            return self.builder.build(init, fits=None)
        except NotAModel:
            raise
        except (Exception, SystemExit) as error:
            channel.debug(error)
            cause = self.builder.session.root_cause(error)
        in_the_model = certainty.is_in_the_model(cause)
        is_ours = (
            self._init_guessed or bool(self._is_made_up()) or bool(self._guesses and self._guesses.left_out(cause))
        )
        is_ours |= bool(environment.unset_options) and "NoneType" in str(cause)
        is_ours |= self.builder.candidate.call is None and certainty.reads_imported_settings(cause)
        by_itself = in_the_model and not is_ours and not self._is_from_another_statement(cause)
        by_itself = by_itself and not self._script_gets_past(cause, is_forward=False)
        if not failures.is_of_the_machine(cause) and (by_itself or isinstance(cause, MemoryError)):
            self._report(given)
            raise Broken(cause, "construction")
        self._refused.append(cause)
        if self._guesses:
            self._guesses.learn(cause)
        return None

    def _is_from_another_statement(self, error: BaseException) -> bool:
        session, own = self.builder.session, self.builder.candidate.statement
        is_earlier = any(failure is error and statement is not own for statement, failure in session.failures.items())
        is_unfinished = self._as_written and self.builder.has_unfinished_arguments()
        return is_earlier or is_unfinished or session.may_have_caused(error)

    def _find_inputs(self, model: nn.Module, init: str | None, given: tuple[Given, ...]) -> Subject | None:
        recipe = Recipe(init, self._options.inputs or None, capacity.has_values(holdings.state_of(model)))
        recipe = replace(recipe, guessed=self._init_guessed, init_guessed=self._init_guessed)
        subject = _subject(self.builder, model, self._options, recipe)
        if self._options.inputs:
            stated = Given("input", self._options.inputs, "flag")
            return self._try_stated(subject, flags.inputs(model, self._options.inputs), (*given, stated))
        # The file's own inputs suit the file's own model, and perhaps no other.
        if (example := examples.find(self.builder)) and (init in (None, WITHOUT_WEIGHTS) or example.statement is None):
            channel.stage("making the file's own inputs")
            try:
                inputs = examples.inputs_of(example, self.builder, model)
            except (Exception, SystemExit) as error:
                why = failures.reason(self.builder.session.root_cause(error))
                channel.send(Remark("the inputs of the file's own call could not be made", why))
            else:
                stated = Given("input", inputs.describe(), "file", example.span(self.builder))
                try:
                    return self._try_stated(subject, inputs, (*given, stated))
                except _OnlyInASlice:
                    subject.reset()
        is_as_in_the_script = self._taught or not self._init_guessed
        taught = self._lessons.best(model.forward, is_forward=True) if is_as_in_the_script else None
        if taught and (found := self._try_taught(subject, taught, given)):
            return found
        channel.stage("running forward on guessed inputs")
        channel.send(Guessing())
        search = Search(subject, SECONDS_FOR_INPUTS, self._guesses.numbers if self._guesses else [])
        if (specs := search.run()) is None:
            self._attempts.append(search.failures)
            if self._guesses and (nearest := furthest(search.failures).trial.error):
                self._guesses.learn(nearest)
            return None
        if search.only_positive:
            channel.send(Remark("normal random inputs give NaN or Inf, so yours were taken to lie between 0 and 1"))
        subject.recipe = replace(recipe, inputs=specs, guessed=True)
        subject.use(flags.inputs(model, specs))
        return self._accept(subject, (*given, Given("input", specs, "guess" if specs else "defaults")))

    def _accept(self, subject: Subject, given: tuple[Given, ...]) -> Subject:
        self._report(given)
        if is_inexact := not all(each.is_exact for each in self._taught):
            channel.send(
                Remark("what was taken from the script is partly made up, as is any size that comes from missing data")
            )
        if is_inexact or self._is_made_up():
            channel.send(Guessing())
        placeholders: dict[Placeholder, bool] = {
            "module": any(isinstance(module, flags.Passthrough) for module in subject.model.modules()),
            "none": subject.recipe.guessed and any(argument.value is None for argument in subject.given.arguments),
            **(self._guesses.placeholders if self._guesses else {}),
        }
        subject.recipe = replace(subject.recipe, placeholders=frozenset(filter(placeholders.__getitem__, placeholders)))
        subject.reset()
        return subject

    def _try_stated(self, subject: Subject, inputs: Inputs, given: tuple[Given, ...]) -> Subject | None:
        channel.stage("running forward")
        subject.use(inputs)
        with channel.tolerating() as failed:
            effort.choose_batch(subject)
            return self._accept(subject, given)
        error, cause = failed[0], self.builder.session.root_cause(failed[0])
        if self._init_guessed or self._is_made_up():
            trial = Trial(inputs, 0, error, requirements_of(error))
            self._attempts.append([Outcome(given[-1].values, trial)])
            if self._guesses:
                self._guesses.fit(trial.requirements)
            return None
        if given[-1].source == "file" and self._script_gets_past(cause, is_forward=True):
            raise _OnlyInASlice
        self._report(given)
        if failures.is_of_the_machine(cause) or cause is not error or self._is_from_another_statement(cause):
            raise Unchecked(Reason("forward-failed", cause=failures.reason(cause)))
        if given[-1].source == "flag" and not sites.raised_at(cause) and len(failed_modules(cause)) < 2:
            raise Unchecked(Reason("flag-does-not-fit", "--input", "forward", cause=failures.reason(cause)))
        raise Broken(cause, "forward")

    def _verdict(self) -> Exception:
        if not self._attempts:
            errors = [
                error for error in self._refused if "@unknown" not in str(getattr(error, "name", ""))
            ] or self._refused
            if all(map(certainty.holds_for_any_arguments, errors)) and not self._is_from_another_statement(errors[0]):
                return Broken(errors[0], "construction")
            if not failures.is_of_the_machine(errors[0]):
                self._suggest(self._first_tried or (Given("init", ("...",), "guess"),), ())
            return Unchecked(Reason("not-built", cause=failures.reason(errors[0])))
        guesses = [value for givens in self._givens for g in givens if g.source == "guess" for value in g.values]
        certain = (
            None
            if self._options.inputs or self._is_made_up()
            else certainty.certain_failure(self._attempts, ", ".join(guesses))
        )
        nearest = certain or furthest(self._attempts[0])
        assert nearest.trial.error
        cause = self.builder.session.root_cause(nearest.trial.error)
        if self.model is not None and certainty.is_only_a_stub(self.model):
            return Unchecked(Reason("forward-is-a-stub", cause=failures.reason(cause)))
        source: Source = "flag" if self._options.inputs else "guess"
        self._report((*self._givens[0], Given("input", nearest.specs, source)))
        if certain and cause is nearest.trial.error and not self._is_from_another_statement(cause):
            return Broken(cause, "forward")
        if not failures.is_of_the_machine(cause):
            self._suggest(self._givens[0], nearest.specs)
        if failures.is_of_the_machine(cause):
            return Unchecked(Reason("forward-failed", cause=failures.reason(cause)))
        return Unchecked(Reason("no-guess-ran", cause=failures.reason(cause)))

    def _suggest(self, givens: tuple[Given, ...], inputs: tuple[str, ...]) -> None:
        target = self.builder.target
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
