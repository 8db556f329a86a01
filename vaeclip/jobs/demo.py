"""`vaeclip demo`: the whole job, on Ray and with the real encoder, on a corpus that it builds."""

import shlex
from typing import Any

from vaeclip import storage
from vaeclip.corpus.synthetic import write_demo_corpus
from vaeclip.jobs.run import run_steps
from vaeclip.jobs.settings import DemoSettings, RunSettings
from vaeclip.runtime import console
from vaeclip.runtime.tracking import UI_COMMAND


def demo(out: storage.PathLike = "vaeclip-demo", **settings: Any) -> dict[str, Any]:
    """Build a small synthetic corpus under `out`, and `run` on it. Returns the metrics."""
    chosen = DemoSettings.of(settings)
    console.say(
        "This corpus is synthetic: stock photos, with posts from templates. Its figures say nothing of real posts."
    )
    corpus = write_demo_corpus(f"{storage.absolute(out)}/synthetic-corpus")
    metrics = run_steps(
        corpus, storage.absolute(out), RunSettings.of(chosen.model_dump() | {"workers": 1}), corpus_is_ours=True
    )
    folder = shlex.quote(str(out))
    console.say(
        "\nNext:\n"
        "  vaeclip run YOUR_POSTS.csv --out results    # with columns text, image and label\n"
        f"  vaeclip audit {folder}/store --out {folder}/audit\n"
        f"  vaeclip tune {folder}/store --out {folder}/tuned --trials 8\n"
        f"  {UI_COMMAND}"
    )
    return metrics
