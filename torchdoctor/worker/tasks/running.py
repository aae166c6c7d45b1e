"""The job of `run`."""

from torchdoctor.records.job import Job
from torchdoctor.records.progress import OnDevice
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.loading import failures
from torchdoctor.worker.script import execution
from torchdoctor.worker.tasks.setup import prepare


def run(job: Job) -> None:
    prepare(job.device, job.options.simulate, retarget=False)
    channel.send(OnDevice(machine.simulated))
    channel.stage("running the script")
    try:
        execution.run_steps(job.target, job.script.arguments, job.options.steps, lambda _: None, execution.flush)
    except Exception as error:
        channel.send(failures.describe(error, "the script"))
