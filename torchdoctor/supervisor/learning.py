"""Before a model's arguments and inputs are guessed, the project's own script is started to show them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchdoctor.records.common import Observation
from torchdoctor.records.job import Job, Script, Target
from torchdoctor.records.lessons import Lesson, WouldGuess
from torchdoctor.source import entry_points, reading, scripts
from torchdoctor.supervisor import interrupts, stand_ins
from torchdoctor.supervisor.pool import Pool

SEARCH_SECONDS = 10
STARTS_FOR_A_MODEL = 3
Start = tuple[str, str, tuple[str, ...]]  # a script, its working folder and its arguments


def results(pool: Pool, progress: Callable[[str], None]) -> Iterator[tuple[Job, Observation]]:
    """Those of the pool. A job that would have had to guess is done again at the end, with what was learned."""
    starts: dict[Job, list[Start]] = {}
    for job, observation in pool.results():
        if isinstance(observation, WouldGuess):
            starts[job] = [start for script in observation.scripts for start in _starts(script)][:STARTS_FOR_A_MODEL]
            pool.consulted.update(str(file) for each in observation.scripts for file in entry_points.readmes_of(each))
        elif job not in starts:
            yield job, observation
    known: dict[Start, tuple[Lesson, ...]] = {}
    lessons: dict[Job, tuple[Lesson, ...]] = dict.fromkeys(starts, ())
    for turn in range(STARTS_FOR_A_MODEL):
        due = {job: each[turn] for job, each in starts.items() if each[turn:] and not _is_enough(lessons[job], job)}
        if not interrupts.requested.is_set():
            known |= _learn({start for start in due.values() if start not in known}, starts, pool, progress)
        for job, start in due.items():
            lessons[job] = max(
                lessons[job], known.get(start, ()), key=lambda taught: (len(_about(taught, job)), len(taught))
            )
    for job, taught in lessons.items():
        pool.submit(replace(job, lessons=taught))
    yield from pool.results()


def _starts(script: str) -> list[Start]:
    """As it is, and then as its README has it."""
    documented = next((each for each in entry_points.documented(script) if each[1]), None)
    plain = script, documented[0] if documented else os.path.dirname(script), ()
    return [plain, (script, *documented)] if documented else [plain]


def _about(lessons: tuple[Lesson, ...], job: Job) -> list[Lesson]:
    return [each for each in lessons if (each.file, each.name) == (os.path.realpath(job.target.file), job.target.name)]


def _is_enough(lessons: tuple[Lesson, ...], job: Job) -> bool:
    return any(lesson.is_forward for lesson in _about(lessons, job))


def _learn(
    due: set[Start], starts: dict[Job, list[Start]], pool: Pool, progress: Callable[[str], None]
) -> dict[Start, tuple[Lesson, ...]]:
    askers = defaultdict(list)
    for job, each in starts.items():
        for start in due.intersection(each):
            askers[start].append(job)
    searches = {start: stand_ins.Search(_job(start, jobs), seconds=SEARCH_SECONDS) for start, jobs in askers.items()}
    stand_ins.carry_out(searches.values(), pool, progress)
    return {start: search.best.lessons for start, search in searches.items()}


def _job(start: Start, askers: list[Job]) -> Job:
    file, folder, arguments = start
    target, options = Target(file), replace(askers[0].options, simulate=True, init=None, inputs=())
    named = scripts.accelerators(target, arguments)
    libraries = (
        each for own in scripts.own_files(target) for each in reading.heavy_imports(reading.tree_or_empty(own))
    )
    return Job(
        "attempt",
        target,
        replace(options, devices_chosen=False),
        (*named, "cuda")[0],
        script=Script(arguments, named, folder=folder),
        wanted=tuple(job.target for job in askers),
        libraries=tuple(dict.fromkeys(libraries)),
    )
