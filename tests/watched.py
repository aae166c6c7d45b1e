"""Watch many scripts from one warm worker, since importing torch costs more than most of them do."""

from command import warm_worker
from expectations import counts

from torchdoctor import diagnosis
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.job import Job, Options, Script
from torchdoctor.reporters import reasons
from torchdoctor.source import scripts
from torchdoctor.supervisor import running


def job_for(path, *arguments, steps=100, timeout=300, budget=None, **script):
    target, _ = scripts.locate([str(path)])
    named = scripts.accelerators(target, arguments)
    options = Options(devices=named[:1] or ("cuda",), simulate=True, steps=steps, timeout=timeout, budget=budget)
    return Job("run", target, options, options.devices[0], script=Script(arguments, named, **script))


def reports_of(jobs):
    with warm_worker():
        return [diagnosis.diagnose("run", [evidence], Policy()) for evidence in running.gather_each(jobs)]


def findings_in(report):
    found = (each for each in report.findings if counts(each.family, each.rule, each.at.file))
    return sorted((finding.at.line, finding.severity.value, finding.rule) for finding in found)


def reason_of(target):
    return reasons.joined(target.reasons) or ""


def remarks_of(target):
    return " ".join(map(reasons.words, target.remarks))
