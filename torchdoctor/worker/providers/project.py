"""What the project's own training script was seen to give a model."""

import os

from torchdoctor.records.job import Job
from torchdoctor.records.lessons import Lesson
from torchdoctor.records.progress import Given
from torchdoctor.source import entry_points


class Unasked(Exception):
    """These scripts use the model's file, and have not been started yet."""

    def __init__(self, scripts: tuple[str, ...]) -> None:
        self.scripts = scripts


def lesson(job: Job, is_forward: bool, is_built_by_file: bool) -> Lesson | None:
    """For where the next thing to do is to guess."""
    if job.lessons is None:
        if scripts := entry_points.that_use(job.target.file, is_built_by_file):
            raise Unasked(tuple(scripts))
        return None
    key = os.path.realpath(job.target.file), job.target.name, is_forward
    return next((each for each in job.lessons if (each.file, each.name, each.is_forward) == key), None)


def given(taught: Lesson) -> Given:
    values = taught.values if taught.is_forward else tuple(filter(None, [", ".join(taught.values)]))
    return Given("input" if taught.is_forward else "init", values, "script", taught.at)
