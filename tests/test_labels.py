"""Each label goes to its own post, and the real class is never guessed."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from world import QUICK, make_corpus, put, table, write_csv

import vaeclip
from vaeclip import VaeclipError
from vaeclip.corpus.labels import class_name, order_classes
from vaeclip.corpus.settings import LabelSettings
from vaeclip.store.labelled import find_labelled
from vaeclip.store.reader import Store


def labels_by_row(store, labels, **settings):
    found = find_labelled(Store(store), LabelSettings.of({"labels": labels} | settings))
    return dict(zip(found.rows.tolist(), found.labels))


@pytest.mark.parametrize(
    ("header", "labels", "real"),
    [
        *(
            (header, "True False", None)
            for header in ("falsified", "misleading", "flagged", "target", "label", "not_fake")
        ),
        ("flagged", "True False satire", None),
        ("flagged", "True no", None),
        ("label", "true fake", "true"),
        ("veracity", "1 0", None),
        ("is_real", "True False real", None),
        ("veracity", "True False", "true"),
        ("Is Real?", "yes no", "yes"),
        ("is_fake", "True False", "0"),
        ("label", "true false half-true", "true"),
        ("label", "true miscaptioned out-of-context", "true"),
    ],
)
def test_true_is_the_real_class_only_where_the_header_or_the_other_labels_say_so(header, labels, real):
    names = [class_name(label, header) for label in labels.split()]
    if real:
        assert order_classes(names, None, [header])[0] == real
    else:
        with pytest.raises(VaeclipError, match="--real-label"):
            order_classes(names, None, [header])
        assert order_classes(names, "False")[0] in ("false", "0", "no")


def test_booleans_need_the_real_label_and_every_job_says_which_it_took(tmp_path, encoder, encoded, capsys):
    def edit(number, post):
        return post | {"label": "", "falsified": number % 2 == 1, "is_real": number % 2 == 0}

    corpus, out = make_corpus(tmp_path / "corpus", 100, edit=edit), tmp_path / "out"
    with pytest.raises(VaeclipError, match="--real-label"):
        vaeclip.run(corpus, out, encoder=encoder, label_column="falsified")
    assert not encoded
    store = vaeclip.embed(corpus, out / "store", encoder=encoder, label_column="falsified").url
    with pytest.raises(VaeclipError, match="--real-label"):
        vaeclip.train(store, out / "model")
    for job in (
        lambda: vaeclip.train(store, out / "model", real_label="False", split="random", **QUICK),
        lambda: vaeclip.evaluate(store, out / "model", out),
        lambda: vaeclip.score(store, out / "model", out / "scores"),
    ):
        capsys.readouterr()
        job()
        assert "real class: false" in capsys.readouterr().out.lower()
    store = vaeclip.embed(corpus, tmp_path / "settled", encoder=encoder, label_column="is_real").url
    assert vaeclip.train(store, tmp_path / "model", split="random", **QUICK).classes == ["true", "false"]


def test_task_ids_are_not_taken_for_post_ids(tmp_path, encoder):
    case = shutil.copytree(Path(__file__).with_name("cases") / "label-studio-task-ids", tmp_path / "case")
    store = vaeclip.embed(case, tmp_path / "store", encoder=encoder)
    right, export = dict(enumerate(["real", "fake"] * 3)), pd.read_json(case / "labels.json")
    assert store.rows == 6 and labels_by_row(store.url, case / "labels.json") == right

    def saved(table):
        table.to_csv(tmp_path / "labels.csv", index=False)
        return tmp_path / "labels.csv"

    renamed = export.rename(columns={"news_id": "post_id"})
    assert labels_by_row(store.url, saved(export[["id", "news_id", "label"]])) == right  # the corpus's own header
    assert labels_by_row(store.url, saved(renamed[["id", "post_id", "text", "label"]])) == right  # the texts agree
    for columns, cause in (
        (["id", "text", "label"], "belong to other posts"),
        (["id", "post_id", "label"], "all match"),
    ):
        with pytest.raises(VaeclipError, match=f"{cause}.*--id-column"):
            labels_by_row(store.url, saved(renamed[columns]))
    assert labels_by_row(store.url, tmp_path / "labels.csv", id_column="post_id") == right
    with pytest.raises(VaeclipError, match="No id"):  # labels for other posts, whose task ids still match
        labels_by_row(store.url, saved(export[["id", "label"]].assign(news_id=range(100, 106))))


def test_a_table_may_use_the_id_that_the_corpus_carried(tmp_path, encoder):
    corpus = make_corpus(
        tmp_path / "corpus", 6, edit=lambda n, post: post | {"id": n + 1, "news_id": n, "uid": n // 3, "label": ""}
    )
    store = vaeclip.embed(corpus, tmp_path / "store", encoder=encoder).url
    by_news_id = write_csv(tmp_path / "a.csv", [{"news_id": 1, "label": "fake"}, {"news_id": 6, "label": "real"}])
    assert labels_by_row(store, by_news_id) == {1: "fake"}
    with_author = write_csv(tmp_path / "b.csv", [{"id": 1, "uid": 0, "label": "fake"}])
    assert labels_by_row(store, with_author) == {0: "fake"}


def test_run_takes_the_label_tables_own_column_names(tmp_path, encoder, encoded):
    corpus = make_corpus(tmp_path / "corpus", 100, edit=lambda n, post: post | {"label": ""})
    rows = [{"ref": f"p{n}", "text": "a remark", "decision": ("real", "fake")[n % 2]} for n in range(100)]
    settings = QUICK | {"encoder": encoder, "labels": write_csv(corpus.with_name("mine.csv"), rows), "split": "random"}
    with pytest.raises(VaeclipError, match="--labels-id-column.*--labels-label-column"):
        vaeclip.run(corpus.parent, tmp_path / "out", **settings)
    assert not encoded
    metrics = vaeclip.run(
        corpus.parent, tmp_path / "out", labels_id_column="ref", labels_label_column="decision", **settings
    )
    assert sum(metrics["split"]["posts"].values()) == len(table(tmp_path / "out/scores")) == 100


def test_no_verdict_means_unlabelled_and_a_typo_stops_the_job(tmp_path, store, encoder, encoded):
    words = ["unsure", "Unknown", "not sure", "?", "Can't tell", "TBD"]
    assert not any(map(class_name, words)) and all(map(class_name, ["unverified", "none", "-1"]))
    corpus = make_corpus(
        tmp_path / "corpus", 120, edit=lambda n, post: post | {"label": words[n % 2]} if n < 20 else post
    )
    unsure = vaeclip.embed(corpus, tmp_path / "store", encoder=encoder).url
    assert vaeclip.train(unsure, tmp_path / "model", split="random", **QUICK).classes == ["real", "fake"]

    cause = "'fkae' is too small.*typo for 'fake'.*Correct those labels"
    with pytest.raises(VaeclipError, match=cause):
        vaeclip.train(store, tmp_path / "typo", labels=write_csv(tmp_path / "a.csv", [{"id": "p1", "label": "fkae"}]))
    encoded.clear()
    with pytest.raises(VaeclipError, match=cause):
        vaeclip.run(put(corpus, corpus.read_text().replace("fake", "fkae", 1)), tmp_path / "run", encoder=encoder)
    assert not encoded


def test_labels_on_the_test_side_are_said_to_train_nothing(tmp_path, encoder, capsys):
    corpus = make_corpus(tmp_path / "corpus", 120, edit=lambda n, post: post | {"split": "test" if n < 30 else "train"})
    store = vaeclip.embed(corpus, tmp_path / "store", encoder=encoder).url
    labels = write_csv(tmp_path / "labels.csv", [{"id": f"p{n}", "label": "fake"} for n in range(21, 33, 2)])
    vaeclip.train(store, tmp_path / "model", labels=labels, **QUICK)
    assert re.search("5 of the 6 posts.*test side.*train nothing.*--split grouped", capsys.readouterr().out)
    satire = write_csv(labels, [{"id": f"p{n}", "label": "satire"} for n in range(8)])
    with pytest.raises(VaeclipError, match="no post of the class 'satire' in train.*test side"):
        vaeclip.train(store, tmp_path / "other", labels=satire)


@pytest.mark.parametrize(
    ("name", "content", "is_posts"),
    [
        ("labels.csv", "id,label,description\np0,fake,looks edited\np1,real,fine\n", False),
        ("round-2.csv", "id,label,description\np0,fake,looks edited\np1,real,fine\n", False),
        ("a.csv", "id,label\nq0,fake\nq1,real\n", False),
        ("annotations.jsonl", '{"id": 7, "post_id": "p0", "label": "fake", "text": "edited"}', False),
        ("videos.csv", "id,label,description\nq0,fake,red\nq1,real,blue\n", True),
        ("more.csv", "id,label,text\np0,fake,red\np1,real,blue\n", True),
        ("labels.csv", "id,label,text,image\np0,fake,red,images/0.png\np1,real,blue,\n", True),
    ],
)
def test_a_table_of_labels_in_the_corpus_is_not_posts(tmp_path, encoder, capsys, name, content, is_posts):
    put(make_corpus(tmp_path / "corpus", 4).with_name(name), content)
    for _ in range(2):
        assert vaeclip.embed(tmp_path / "corpus", tmp_path / "store", encoder=encoder).rows == 4 + 2 * is_posts
        assert bool(re.search(f"Skipped .*{name}.*--labels", capsys.readouterr().out)) != is_posts


def test_posts_in_a_column_of_another_name_are_not_skipped_as_labels(tmp_path, encoder):
    put(make_corpus(tmp_path / "corpus", 4).with_name("claims.csv"), "id,label,statement\nq0,fake,red\n")
    with pytest.raises(VaeclipError, match="claims.csv has no text or image column"):
        vaeclip.embed(tmp_path / "corpus", tmp_path / "store", encoder=encoder)


def test_the_report_sets_test_beside_validation_and_flags_a_gap(tmp_path, model, encoder, capsys):
    def edit(number, post):  # in this event, many real posts look as only fakes did in training
        return post | {"label": "real"} if number % 8 in (1, 3, 5) else post

    shifted = vaeclip.embed(
        make_corpus(tmp_path / "corpus", 120, seed=5, edit=edit), tmp_path / "store", encoder=encoder
    )
    metrics = vaeclip.evaluate(shifted.url, model, tmp_path / "out")
    real_row, gap = np.array(metrics["confusion"][0]), metrics["threshold_gaps"][0]
    (at_half,) = (row for row in metrics["test_thresholds"] if row["threshold"] == 0.5)
    assert at_half["false_positive_rate"] == gap["test"] == pytest.approx(real_row[1] / real_row.sum())
    page = (tmp_path / "out/report.html").read_text()
    assert f'<td class="gap">{gap["test"]:.3f} <small>{gap["validation"]:.3f}</small>' in page
    assert "validation figures do not hold" in page and "validation figures do not hold" in capsys.readouterr().out
    assert not vaeclip.evaluate(model.with_name("store"), model, tmp_path / "same")["threshold_gaps"]
