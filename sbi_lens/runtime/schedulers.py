"""What differs between batch schedulers: their job scripts, and how to ask them about a job."""

import getpass
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_jobqueue import htcondor, lsf, pbs, sge, slurm

from sbi_lens.errors import InputError

# The ways in which they turn a job away for now, and not for good.
BUSY = re.compile(
    r"(Max|Grp)Submit|MaxJob|temporar|try again|timed out|unable to contact|not responding|"
    r"maximum number of jobs|exceed.*limit of|per-user limit|job threshold|jobs are allowed",
    re.IGNORECASE,
)


class _LsfJob(lsf.LSFJob):
    async def _submit_job(self, script: str) -> str:
        """dask-jobqueue throws away bsub's reason for a refusal."""
        if not self.use_stdin:
            return await super()._submit_job(script)
        return await self._call([f"{self.submit_command} < {shlex.quote(script)}"], shell=True)


@dataclass(frozen=True)
class Scheduler:
    job_class: Any
    listing: str  # a command that prints a line for each of a user's jobs, with its id first
    stuck: str  # matches the line of a job that will not run as it is
    environment: Any = ()  # directives that give a job the command's own

    def job(self, address: str, folder: Path, python: str | None, **options: Any) -> Any:
        interpreter = shlex.quote(str(Path(python).expanduser()) if python else sys.executable)
        given = options.pop("job_extra_directives", None) or type(self.environment)()
        try:
            mapped = isinstance(self.environment, dict)
            options["job_extra_directives"] = (
                self.environment | given if mapped else [*self.environment, *given]
            )
            job = self.job_class(address, python=interpreter, log_directory=str(folder), **options)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The cluster file's [options] do not suit dask-jobqueue: {error}"
            ) from None
        if job.job_header and shlex.quote(str(folder)) != str(folder):
            job.job_header = re.sub(rf"{re.escape(str(folder))}\S*", r'"\g<0>"', job.job_header)
        return job

    def troubles(self, ids: list[str]) -> dict[str, str]:
        """What is wrong with each of these jobs that is gone or stuck, if the scheduler answers."""
        command = [word.format(user=getpass.getuser()) for word in self.listing.split()]
        try:
            listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            return {}
        found = dict(re.findall(r"^ *(\d+)\S* *(.*)", listed.stdout, re.MULTILINE))
        lines = {job: found.get(job.partition(".")[0]) for job in ids}
        return {
            job: "has left the queue" if line is None else f"is held ({' '.join(line.split())})"
            for job, line in lines.items()
            if line is None or re.search(self.stuck, line)
        }


SCHEDULERS = {
    "slurm": Scheduler(
        slurm.SLURMJob,
        "squeue --all --noheader --user={user} --Format=JobID:24,Reason:80",
        r"JobHeld|requeued held|BadConstraints|DependencyNever",
    ),
    "pbs": Scheduler(pbs.PBSJob, "qstat -u {user}", r"\s[HCF]\s+\S+\s*$", ("-V",)),
    "sge": Scheduler(sge.SGEJob, "qstat -u {user}", r"\s(h|E)R?qw\s", ("-V",)),
    "lsf": Scheduler(_LsfJob, "bjobs -noheader -u {user}", r"\sPSUSP\s"),
    "htcondor": Scheduler(
        htcondor.HTCondorJob, "condor_q {user} -af:j JobStatus", r"^[345]\b", {"getenv": "True"}
    ),
}
