"""Kill `embed` and `score` at seeded random moments, and check that their outputs equal an undisturbed run's.

python benchmarks/soak.py --out DIR
"""

import argparse
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from servers import wait_for
from world import VAECLIP, assert_same_rows, make_corpus, make_encoder, table

import vaeclip

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", type=Path, required=True, help="a new folder")
parser.add_argument("--kills", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
given = parser.parse_args()
rng, out, posts = random.Random(given.seed), given.out, 150 * given.kills

corpus, encoder = make_corpus(out / "corpus", posts), make_encoder(out / "encoder")
vaeclip.embed(corpus, out / "whole-embed", encoder=encoder, shard_size=4, workers=0)
vaeclip.train(out / "whole-embed", out / "model", folds=1, workers=0)
vaeclip.score(out / "whole-embed", out / "model", out / "whole-score", workers=0)

commands = {
    "embed": ["embed", corpus, "--encoder", encoder, "--shard-size=4"],
    "score": ["score", out / "embed", "--model", out / "model"],
}
for name, command in commands.items():
    command = [*VAECLIP, *command, "--out", out / name]

    def parts(folder: Path = out / name) -> int:
        return len(list(folder.glob("part-*")))

    for _ in range(given.kills // 2):
        workers, how, before = rng.choice([0, 0, 1, 2]), rng.choice([signal.SIGKILL] * 3 + [signal.SIGINT]), parts()
        with subprocess.Popen([*command, f"--workers={workers}"], stderr=subprocess.DEVNULL) as process:
            if rng.random() < 0.25:  # while it starts and reads the corpus
                time.sleep(rng.uniform(0.3, 3))
            else:
                wait_for(lambda before=before: parts() > before, process)
                time.sleep(rng.uniform(0, 0.1))
            process.send_signal(how)
        assert process.returncode != 0, "the job ended before it could be killed"
        print(f"{name}: {how.name} with {workers} workers at {parts()} parts", flush=True)
    subprocess.run(command, check=True)
    assert_same_rows(out / name, out / f"whole-{name}")
    assert len(table(out / name)) == table(out / name)["key"].nunique() == posts
print(f"After {given.kills} kills, all {posts:,} rows equal those of the undisturbed run.")
