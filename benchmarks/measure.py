"""Times whole commands, with the processes that they start."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Cost:
    wall: float
    cpu: float
    gigabytes: float  # of the largest process

    def __str__(self):
        return f"{self.wall:6.1f} s wall {self.cpu:6.1f} core-s {self.gigabytes:5.2f} GB"


def command(*arguments):
    """The cost of one sbi-lens command, from the start of Python to its exit."""
    program, start = Path(sys.executable).with_name("sbi-lens"), time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([program, *map(str, arguments)], **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"sbi-lens {' '.join(map(str, arguments))} failed")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)
