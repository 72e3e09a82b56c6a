"""Times whole commands and Python functions, with the processes that they start."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

_TWICE = """
import json, sys, time
start = time.perf_counter()
import sbi_lens
name, arguments, options = json.loads(sys.argv[1])
for _ in range(2):
    getattr(sbi_lens, name)(*arguments, **options)
    print(time.perf_counter() - start)
    start = time.perf_counter()
"""


@dataclass
class Cost:
    wall: float
    cpu: float
    kernel: float  # the part of it spent on memory and files
    gigabytes: float  # of the largest process
    output: str

    def __str__(self):
        return f"{self.wall:6.1f} s wall {self.cpu:6.1f} core-s {self.gigabytes:5.2f} GB"


def _measured(line):
    line, start = [str(word) for word in line], time.perf_counter()
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(line)} failed")
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - start, cpu, usage.ru_stime, usage.ru_maxrss / 1e6, output)


def command(*arguments):
    """The cost of one sbi-lens command, from the start of Python to its exit."""
    return _measured([Path(sys.executable).with_name("sbi-lens"), *arguments])


def function(name, arguments, options):
    """In a new process: the seconds of a first call, with its imports, and of a second; and GB."""
    call = json.dumps([name, arguments, options], default=str)
    cost = _measured([sys.executable, "-c", _TWICE, call])
    return *map(float, cost.output.split()), cost.gigabytes
