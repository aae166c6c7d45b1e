"""Ask a worker what torch makes of this machine."""

from torchdoctor.records.common import WorkerError
from torchdoctor.records.job import Job, Target
from torchdoctor.records.progress import Hardware
from torchdoctor.supervisor.pool import Pool


def inspect_hardware() -> Hardware:
    with Pool() as pool:
        pool.submit(Job("hardware", Target("")))
        for _, observation in pool.results():
            if isinstance(observation, Hardware):
                return observation
    raise WorkerError("torch could not describe this machine")
