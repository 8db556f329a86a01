"""How well `match` finds the fact-check of a tweet, beside its peers. It needs `pip install bm25s`.

python benchmarks/claims.py CORPORA/checkthat --out DIR --splits val test
"""

import argparse
import contextlib
import shutil
import sys
from pathlib import Path

import bm25s
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

import vaeclip
from vaeclip.copies import vectors
from vaeclip.features.sentences import MEANING, kept_sentence_group, without_links

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("corpus", type=Path)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--splits", nargs="+", default=["val"])
given = parser.parse_args()
tweets = pd.read_csv(given.corpus / "posts.csv")
tweets["right"] = tweets["factcheck"].str.split("|").map(set)
checks = pd.read_csv(given.corpus / "factchecks.csv").fillna("")
quietly = contextlib.redirect_stdout(sys.stderr)


def matches_with(known: pd.DataFrame, name: str) -> pd.DataFrame:
    """Each variant starts from a copy of the full run's folder, so that only the matching is done afresh."""
    known.to_csv(given.out / "factchecks.csv", index=False)
    if not (given.out / name).exists() and (given.out / "matches").exists():
        shutil.copytree(given.out / "matches", given.out / name)
    for part in (given.out / name).glob("part-*"):
        part.unlink()
    with quietly:
        vaeclip.match(store.url, given.out / "factchecks.csv", given.out / name, overwrite=True)
    return pd.read_parquet(given.out / name)


def mean_average_precision(rankings: pd.Series, posts: pd.DataFrame) -> float:
    """Over the first five of each ranking. `rankings` has a list of known ids for each tweet's id."""
    precisions = []
    for name, right in zip(posts["id"], posts["right"]):
        is_right = np.array([known in right for known in rankings.get(name, [])[:5]], dtype=bool)
        precisions.append((is_right.cumsum() / np.arange(1, len(is_right) + 1))[is_right].sum() / len(right))
    return float(np.mean(precisions))


def ranked_by(scores: np.ndarray) -> pd.Series:
    return pd.Series(checks["id"].to_numpy()[np.argsort(-scores, axis=1)[:, :5]].tolist(), tweets["id"])


def peers() -> dict[str, pd.Series]:
    """They read the same texts as vaeclip, and its text encoder's vectors."""
    queries = list(map(without_links, tweets["text"]))
    documents = (checks["claim"] + " " + checks["title"] + " " + checks["subtitle"]).tolist()
    index = bm25s.BM25()
    index.index(bm25s.tokenize(documents, show_progress=False), show_progress=False)
    found = index.retrieve(bm25s.tokenize(queries, show_progress=False), k=5, show_progress=False).documents

    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4), sublinear_tf=True, dtype=np.float32).fit(documents)
    wording = (grams.transform(queries) @ grams.transform(documents).T).toarray()
    ours = store.rows_at(np.arange(store.rows), [MEANING], [kept_sentence_group(store, None)])[MEANING].to_numpy()
    theirs = pd.read_parquet(sorted(given.out.glob("matches/_known/_columns/sentences/part-*")))[MEANING]
    meaning = np.stack(ours).astype(np.float32) @ np.stack(theirs).astype(np.float32).T
    return {
        "BM25": pd.Series(checks["id"].to_numpy()[found].tolist(), tweets["id"]),
        "TF-IDF of 4-grams": ranked_by(wording),
        "the text encoder alone": ranked_by(meaning),
        "the text encoder + 1.5 x TF-IDF": ranked_by(meaning + 1.5 * wording),
    }


with quietly:
    store = vaeclip.embed(given.corpus / "posts.csv", given.out / "store")
matches = matches_with(checks, "matches")
undated = matches_with(checks.drop(columns="date"), "undated")
rankings = peers() | {
    name: found.groupby("id")["known_id"].agg(list)
    for name, found in (("vaeclip without the fact-checks' dates", undated), ("vaeclip", matches))
}
for split in given.splits:
    posts = tweets[tweets["split"] == split]
    print(f"\n{split}, {len(posts)} tweets")
    for name, ranking in rankings.items():
        print(f"  MAP@5 of {name}: {mean_average_precision(ranking, posts):.3f}")
    best = posts.merge(matches.query("confirmed and rank == 1"), on="id")
    right = sum(known in right for known, right in zip(best["known_id"], best["right"]))
    print(f"  Confirmed: {len(best)}, of which {right} are the labelled fact-check")
    without = matches_with(checks[~checks["id"].isin(set().union(*posts["right"]))], f"without-{split}")
    print(f"  Confirmed with their fact-checks removed: {posts['id'].isin(without.query('confirmed')['id']).sum()}")

vectors.EXACT_UP_TO = 0
best = [found.query("rank == 1").set_index("id")["known_id"] for found in (matches, matches_with(checks, "index"))]
print(
    f"\nThe approximate index keeps the best match of {best[0].eq(best[1]).mean():.1%} of all {len(tweets):,} tweets."
)
