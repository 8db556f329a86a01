"""Bring an archive's store up to date, score it with a new model, and say what changed.

    ray job submit --working-dir pipelines -- python rescore_archive.py \\
        's3://bucket/archive/*.tar' s3://bucket/store models:/detector/7 s3://bucket/scores-7 --old s3://bucket/scores-6

Every step continues where it stopped, so after a failure, submit the same command again.
"""

import argparse

import vaeclip

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("corpus")
parser.add_argument("store")
parser.add_argument("model")
parser.add_argument("scores")
parser.add_argument("--old", help="earlier scores to compare with")
parser.add_argument("--encoder", help="the model's encoder, if it is not the default")
parser.add_argument("--prevalence", type=float, help="the share of the archive that you expect to be fake")
parser.add_argument("--top", type=int, default=500, help="length of the review queue")
parser.add_argument("--image-root", action="append", help="a folder outside the archive that holds its images")
parser.add_argument("--allow-removals", action="store_true", help="go on even if many posts have left the archive")
parser.add_argument("--allow-fusion", help="the model's custom fusion, as module:Class")
given = parser.parse_args()

encoder = {"encoder": given.encoder} if given.encoder else {}
vaeclip.embed(given.corpus, given.store, image_root=given.image_root, allow_removals=given.allow_removals, **encoder)
vaeclip.score(
    given.store,
    given.model,
    given.scores,
    prevalence=given.prevalence,
    top=given.top,
    compare=given.old,
    allow_fusion=given.allow_fusion,
)
