"""The order of work for `check`: survey each file, examine each model, then size it and try it on each device."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.records.common import Observation
from torchdoctor.records.crash import Died
from torchdoctor.records.device import DeviceFailed
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.job import Job, Options, Target
from torchdoctor.records.progress import Finished, Found, Remark, Resolved, Stage, Withdrawn
from torchdoctor.records.reasons import Gap
from torchdoctor.source.reading import Unreadable, heavy_imports, parse, rejected_cells
from torchdoctor.supervisor import learning
from torchdoctor.supervisor.claims import Claims
from torchdoctor.supervisor.pool import Pool

Progress = Callable[[str], None]


def gather(
    targets: Sequence[Target], options: Options, progress: Progress, consulted: set[str] | None = None
) -> list[Evidence]:
    """Evidence for each model, in the order asked for. A file that yields no model stands in for them.

    `consulted` gains the paths that the result depends on, if the options ask for those.
    """
    seen: dict[Target, list[Observed]] = {target: [] for target in targets}
    models: dict[Target, tuple[Target, ...]] = {}
    claims = Claims(targets)
    with Pool(options.jobs) as pool:
        for target in targets:
            try:
                pool.submit(Job("survey", target, options, libraries=heavy_imports(parse(target.file))))
            except Unreadable as error:
                seen[target].append(Observed(None, Gap("unreadable", detail=str(error), total=True)))
        for job, observation in learning.results(pool, progress):
            if isinstance(observation, Found):
                jobs = claims.jobs(job, observation.targets, "examine")
                models[job.target] = tuple(examination.target for examination in jobs)
                for examination in jobs:
                    seen[examination.target] = []
                    pool.submit(examination)
            elif isinstance(observation, Resolved):
                for follower in _followers(job, observation):
                    pool.submit(follower)
            if isinstance(observation, Stage):
                progress(f"{job.target.name or 'file'}: {observation.name}")
            elif isinstance(observation, DeviceFailed):
                seen[job.target] = [each for each in seen[job.target] if each.device != job.device]
            else:
                seen[job.target] += _observed(job, observation)
    if consulted is not None:
        consulted.update(pool.consulted, (os.path.abspath(target.file) for target in targets))
    found = (model for target in targets for model in models.get(target, (target,)))
    gathered = (Evidence(model, options, (*seen[model], *_rejected_cells(model))) for model in found)
    return [evidence for evidence in gathered if not evidence.first(Withdrawn)]


def _rejected_cells(model: Target) -> Iterator[Observed]:
    """Most hold prose or a half-written line. One that may have made a model, or a part of one, is a gap."""
    for number, text in rejected_cells(model.file):
        gap = Gap("skipped-cell", detail=str(number))
        yield Observed(None, gap if re.search(r"\bnn\.|\bdef forward\b", text) else Remark("", gap))


def _followers(job: Job, resolved: Resolved) -> list[Job]:
    if resolved.recipe.heavy:  # the shapes of tensors without data come from code that is slow to import
        job = replace(job, libraries=(*job.libraries, "import torch.fx.experimental.symbolic_shapes"))
    return [replace(job, task=task, device=device, recipe=resolved.recipe) for task, device in resolved.jobs]


def _observed(job: Job, observation: Observation) -> list[Observed]:
    if job.task == "train":
        return [Observed(job.device, observation)]
    # Only a device's own job may say that the device is done, or that it killed the process.
    if isinstance(observation, Finished):
        return []
    if isinstance(observation, Died) and job.task == "size":
        return [Observed(None, Gap("probe-failed", detail="the sizing of a step", cause=observation.reason))]
    return [Observed(None, observation)]
