"""What remembered labels, new verdicts and known true posts do to scores.

python benchmarks/verdicts.py MEDIAEVAL_STORE VERITE_STORE [OTHER_STORE...] --out DIR
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import vaeclip
from vaeclip.store.reader import Store

STORIES = 50

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("stores", type=Path, nargs="+")
parser.add_argument("--out", type=Path, required=True)
given = parser.parse_args()
mediaeval, verite = given.stores[:2]
quietly = contextlib.redirect_stdout(sys.stderr)


def scored(store: Path, name: str, model: str = "model", **settings: object) -> pd.DataFrame:
    with quietly:
        vaeclip.score(store, given.out / store.name / model, given.out / store.name / name, **settings)
    posts = pd.read_parquet(store, columns=["label", "text", "images", "image_hashes", "missing_images"])
    posts = posts.join(pd.read_parquet(given.out / store.name / name))
    return posts.assign(is_right=posts["prediction"] == posts["label"])


def stories_of(posts: pd.DataFrame) -> np.ndarray:
    """Posts that share an image file or the name of a missing one. This uses nothing of vaeclip's own matching."""
    media = posts.apply(lambda post: [*post["image_hashes"], *post["missing_images"]], axis=1)
    media = media.reset_index(drop=True).explode().dropna()
    shows = coo_array((np.ones(len(media)), (media.index, media.factorize()[0])), (len(posts), len(media)))
    return connected_components(shows @ shows.T)[1]


for store in given.stores:
    with quietly:
        vaeclip.train(store, given.out / store.name / "model")
        vaeclip.train(store, given.out / store.name / "forgetful", remember=False)
    for model in ("forgetful", "model"):
        with quietly:
            metrics = vaeclip.evaluate(
                store, given.out / store.name / model, given.out / store.name / f"{model}-report"
            )
        posts, no_copy = scored(store, f"{model}-scores", model), metrics["slices"]["near_copy_in_train"]["no"]
        own = posts["is_right"][posts["split"].isin(["train", "val"])]
        print(
            f"{store.name}, {model}: {own.mean():.2%} of {len(own):,} training posts get their label. Test accuracy "
            f"{metrics['accuracy']:.3f}, and {no_copy['accuracy']:.3f} on the {no_copy['n']:,} with no copy in train."
        )

test = scored(mediaeval, "model-scores").query("split == 'test'")
test["story"] = stories_of(test)
largest = test[test["story"].isin(test["story"].value_counts().index[:STORIES])]
for seed in range(3):
    largest.groupby("story").sample(1, random_state=seed)[["id", "label"]].to_csv(given.out / "labels.csv", index=False)
    after = scored(mediaeval, "verdicts", labels=given.out / "labels.csv").query("split == 'test'")
    print(
        f"{STORIES} verdicts: {after['is_right'].mean():.1%} of {len(test):,} right, from {test['is_right'].mean():.1%}"
    )

before, root = scored(verite, "model-scores"), Store(verite).manifest.root
true = before.query("label == 'true'")
true.assign(image=f"{root}/" + true["images"].str[0])[["text", "image", "label"]].to_csv(
    given.out / "true.csv", index=False
)
after = scored(verite, "known", known=given.out / "true.csv", image_root=[root])
for name, posts in (("without", before), ("with", after)):
    called_true = posts.query("prediction == 'true'")
    print(
        f"VERITE {name} its true pairs as known: {(called_true['label'] != 'true').sum()} of {len(posts) - len(true)} "
        f"fakes and {(called_true['label'] == 'true').sum()} of {len(true)} true pairs are called true."
    )
