"""The order of work for `check`: survey each file, examine each model, then size it and try it on each device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchdoctor.records.common import Observation
from torchdoctor.records.crash import Died
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.job import Job, Options, Target
from torchdoctor.records.progress import Finished, Found, Resolved, Stage, Withdrawn
from torchdoctor.records.reasons import Gap
from torchdoctor.source.reading import Unreadable, heavy_imports, parse
from torchdoctor.supervisor.claims import Claims
from torchdoctor.supervisor.pool import Pool

Progress = Callable[[str], None]


def gather(targets: Sequence[Target], options: Options, progress: Progress) -> list[Evidence]:
    """Evidence for each model, in the order asked for. A file that yields no model stands in for them."""
    seen: dict[Target, list[Observed]] = {target: [] for target in targets}
    models: dict[Target, tuple[Target, ...]] = {}
    claims = Claims(targets)
    with Pool(options.jobs) as pool:
        for target in targets:
            try:
                pool.submit(Job("survey", target, options, libraries=heavy_imports(parse(target.file))))
            except Unreadable as error:
                seen[target].append(Observed(None, Gap("unreadable", detail=str(error), total=True)))
        for job, observation in pool.results():
            if isinstance(observation, Found):
                jobs = claims.jobs(job, observation.targets, "examine")
                models[job.target] = tuple(examination.target for examination in jobs)
                for examination in jobs:
                    seen[examination.target] = []
                    pool.submit(examination)
            elif isinstance(observation, Resolved):
                for follower in _followers(replace(job, recipe=observation.recipe)):
                    pool.submit(follower)
            if isinstance(observation, Stage):
                progress(f"{job.target.name or 'file'}: {observation.name}")
            else:
                seen[job.target] += _observed(job, observation)
    gathered = (Evidence(model, options, tuple(seen[model])) for t in targets for model in models.get(t, (t,)))
    return [evidence for evidence in gathered if not evidence.first(Withdrawn)]


def _followers(job: Job) -> list[Job]:
    if job.recipe.heavy:  # the shapes of tensors without data come from code that takes a second to import
        job = replace(job, libraries=(*job.libraries, "import torch._dynamo"))
    training = [replace(job, task="train", device=device) for device in job.options.devices]
    return [replace(job, task="size", device=job.options.card.device if job.options.card else "cuda"), *training]


def _observed(job: Job, observation: Observation) -> list[Observed]:
    if job.task == "train":
        return [Observed(job.device, observation)]
    # Only a device's own job may say that the device is done, or that it killed the process.
    if isinstance(observation, Finished):
        return []
    if isinstance(observation, Died) and job.task == "size":
        return [Observed(None, Gap("probe-failed", detail="the sizing of a step", cause=observation.reason))]
    return [Observed(None, observation)]
