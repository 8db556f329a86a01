"""One command under this checkout and under an earlier one, in turns, to see what a change has cost.

    git worktree add /tmp/before COMMIT
    python benchmarks/side_by_side.py /tmp/before --out DIR -- score STORE --model MODEL

Give absolute paths. Each run writes a new output in DIR.
"""

import argparse
import os
import shutil
import statistics
import sys
from pathlib import Path

from measure import measure

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("before", type=lambda path: Path(path).resolve(), help="the earlier checkout")
parser.add_argument("command", nargs="+", help="a vaeclip command without its --out")
parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True, help="a new folder")
parser.add_argument("--rounds", type=int, default=4)
given = parser.parse_args()
given.out.mkdir(parents=True)

checkouts = {"before": given.before, "now": Path(__file__).resolve().parents[1]}
runs = {name: [] for name in checkouts}
for number in range(given.rounds):
    for name in sorted(checkouts, reverse=number % 2 == 1):  # neither always goes first
        command = [sys.executable, "-m", "vaeclip", *given.command, "--out", given.out / name]
        runs[name].append(measure(*command, cwd=given.out, env=os.environ | {"PYTHONPATH": str(checkouts[name])}))
        shutil.rmtree(given.out / name)

medians = {name: statistics.median(run.seconds for run in some) for name, some in runs.items()}
for name, some in runs.items():
    each = ", ".join(f"{run.seconds:.2f}" for run in some)
    print(f"{name}: median {medians[name]:.2f} s ({each}), at most {max(run.peak_gb for run in some):.2f} GB")
print(f"now / before: {medians['now'] / medians['before']:.3f}")
