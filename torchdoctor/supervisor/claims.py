"""A model may be reached by its name, by its file and in a folder. It is run once, and by its name if it has one."""

from collections.abc import Sequence
from dataclasses import replace

from torchdoctor.records.job import Job, Target, Task


class Claims:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._owners: dict[tuple[str, str | None], Target] = {
            (target.file, target.name): target for target in targets if target.name
        }

    def jobs(self, survey: Job, found: Sequence[Target], task: Task) -> list[Job]:
        """For each model that is this survey's to run, with the arguments and inputs that the settings give it."""
        asked = survey.target
        mine = (model for model in found if self._owners.setdefault((model.file, model.name), asked) == asked)
        # A model that is asked for by its variable is found under its class's name.
        return [
            replace(survey, task=task, target=m, options=survey.options.of(asked if asked.name else m)) for m in mine
        ]
