"""Fine-tune the encoder on a corpus of pairs, then measure it and the original on the corpus's test pairs.

    ray job submit --working-dir pipelines -- python finetune_encoder.py s3://bucket/pairs.csv s3://bucket/tuned

The corpus needs a split column, so that both encoders are measured on the same pairs.
"""

import argparse

import pyarrow as pa
import pyarrow.compute as pc

import vaeclip
from vaeclip.evaluation.retrieval import PAIR_COLUMNS, pair_recalls
from vaeclip.settings import DEFAULT_ENCODER

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("corpus")
parser.add_argument("out", help="gets encoder/, and a store of the corpus for each encoder")
parser.add_argument("--encoder", default=DEFAULT_ENCODER)
parser.add_argument("--config", help="more settings for `vaeclip finetune`")
parser.add_argument("--image-root", action="append", help="a folder outside the corpus that holds its images")
given = parser.parse_args()
roots = {"image_root": given.image_root} if given.image_root else {}

vaeclip.finetune(given.corpus, f"{given.out}/encoder", encoder=given.encoder, config=given.config, **roots)
for name, encoder in (("original", given.encoder), ("fine-tuned", f"{given.out}/encoder")):
    store = vaeclip.embed(given.corpus, f"{given.out}/store-{name}", encoder=encoder, **roots)
    parts = store.scan(["split", "status", *PAIR_COLUMNS])
    test = pa.concat_tables(part.filter((pc.field("split") == "test") & (pc.field("status") == "ok")) for part in parts)
    if not len(test):
        raise SystemExit("The corpus has no pairs whose split is test.")
    print(f"Test recall, {name}: {pair_recalls(test)}")
