"""The order of work for `run`: the script, once on each device."""

from collections.abc import Callable

from torchdoctor.records.evidence import Evidence, Sighting
from torchdoctor.records.job import Job, Options, Script, Target
from torchdoctor.records.progress import Stage
from torchdoctor.supervisor.pool import Pool


def gather(target: Target, script: Script, options: Options, progress: Callable[[str], None]) -> Evidence:
    seen = []
    with Pool(width=1) as pool:
        for device in options.devices:
            pool.submit(Job("run", target, options, device, script=script))
        for job, observation in pool.results():
            if isinstance(observation, Stage):
                progress(observation.name)
            else:
                seen.append(Sighting(job.device, observation))
    return Evidence(target, options, tuple(seen))
