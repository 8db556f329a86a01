"""Time a whole command, and sample the memory of all of its processes.

python benchmarks/measure.py vaeclip run CORPUS --out DIR
"""

import contextlib
import subprocess
import sys
import time
from typing import NamedTuple

import psutil


class Measured(NamedTuple):
    seconds: float
    peak_gb: float  # proportional set size, so that shared pages count once

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def measure(*command: object, quiet: bool = True, **options: object) -> Measured:
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL if quiet else None, **options)
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            if code := process.wait(1):
                raise SystemExit(f"{command} ended with {code}")
            return Measured(time.perf_counter() - started, peak / 1e9)
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))))


if __name__ == "__main__":
    print(measure(*sys.argv[1:], quiet=False))
