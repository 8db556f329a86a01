"""A job deletes only what its manifest lists, and does no harm when it is refused."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from world import QUICK, make_corpus, make_pairs, put, snapshot, table, write_csv, zero_the_middle

import vaeclip
from vaeclip import VaeclipError

USERS_FILES = ["part-1.docx", "_posts/a.txt", "_training_notes.txt", "_training/a", "test/a.txt", "pairs/a", ".tmp-a"]


def test_an_output_may_not_contain_an_input(tmp_path, encoder, store, model):
    folder = tmp_path / "data"
    make_corpus(folder, 20).rename(folder / "part-00000.csv")
    weights, inner = shutil.copytree(encoder, tmp_path / "encoder"), shutil.copytree(store, tmp_path / "outer/store")
    labels = write_csv(tmp_path / "outer/labels.csv", [{"id": "p0", "label": "real"}])
    (tmp_path / "link").symlink_to(folder)
    before = snapshot(tmp_path)
    for job in (
        lambda: vaeclip.run(folder, folder, encoder=encoder),
        lambda: vaeclip.run(f"{folder}/*.csv", tmp_path / "link", encoder=encoder, overwrite=True),
        lambda: vaeclip.embed(folder, folder, encoder=encoder, overwrite=True),
        lambda: vaeclip.score(folder / "part-00000.csv", model, folder, overwrite=True),
        lambda: vaeclip.finetune(folder, weights, encoder=weights, overwrite=True),
        lambda: vaeclip.train(inner, inner.parent, overwrite=True),
        lambda: vaeclip.train(store, labels.parent, labels=labels, overwrite=True),
        lambda: vaeclip.audit(inner, inner.parent),
    ):
        with pytest.raises(VaeclipError, match="may not contain its own input"):
            job()
        assert snapshot(tmp_path) == before


@pytest.mark.parametrize("job", ["train", "evaluate", "audit"])
def test_a_users_files_outlive_a_job_and_its_replacement(tmp_path, store, model, other_model, encoder, job):
    out = tmp_path / "out"
    mine = [put(out / name, name) for name in USERS_FILES]
    for number in range(2):
        if job == "train":
            vaeclip.train(store, out, seed=number, overwrite=number > 0, **QUICK)
        elif job == "evaluate":
            vaeclip.evaluate(store, (model, other_model)[number], out, overwrite=number > 0)
        else:
            small = vaeclip.embed(
                make_corpus(tmp_path / f"{number}", 12, number), tmp_path / f"s{number}", encoder=encoder
            )
            vaeclip.audit(small.url, out, overwrite=number > 0)
        assert [path.read_text() for path in mine] == USERS_FILES
        listed = json.loads((out / "_manifest.json").read_text())["files"]
        assert {name for name, content in snapshot(out).items() if content} == {*USERS_FILES, *listed, "_manifest.json"}


@pytest.mark.parametrize("name", ["posts.parquet", "model.json", "_manifest.json"])
def test_not_even_overwrite_replaces_a_file_that_no_manifest_lists(tmp_path, store, name):
    put(tmp_path / name, '{"mine": 1}')
    with pytest.raises(VaeclipError, match=f"would replace .*{name}"):
        vaeclip.train(store, tmp_path, overwrite=True, **QUICK)
    assert snapshot(tmp_path) == {name: b'{"mine": 1}'}


def test_a_refused_job_changes_nothing(tmp_path, encoder, store, model):
    corpus, out = make_corpus(tmp_path / "corpus", 20, edit=lambda n, post: post | {"blank": ""}), tmp_path / "out"
    vaeclip.embed(corpus, out / "store", encoder=encoder)
    vaeclip.score(corpus, model, out / "scores", top=3)
    shutil.copytree(model, out / "model")
    before = snapshot(out)

    def refused(job, *arguments, **settings):
        with pytest.raises(VaeclipError):
            job(*arguments, **settings)
        assert snapshot(out) == before

    for column in ("reposts", "blank"):
        refused(vaeclip.embed, corpus, out / "store", encoder=encoder, image_column=column, overwrite=True)
    refused(
        vaeclip.embed, corpus, out / "new", encoder=encoder, image_column="reposts", id_column="id", split_column="text"
    )
    refused(vaeclip.train, store, out / "model", fusion="absent:Fusion", overwrite=True)
    refused(vaeclip.run, corpus, out, encoder=encoder, precision="fp32", fusion="absent:Fusion", overwrite=True)
    shutil.rmtree(corpus.parent / "images")
    refused(vaeclip.score, corpus, model, out / "scores")


def test_a_job_that_fails_late_leaves_the_old_output_in_use(tmp_path, store, model):
    out = shutil.copytree(model, tmp_path / "model")
    with pytest.raises(VaeclipError, match="diverged"):
        vaeclip.train(store, out, learning_rate=1e30, overwrite=True, **QUICK)
    assert vaeclip.Detector.load(out).card == vaeclip.Detector.load(model).card


def test_a_reviewers_edits_are_never_lost(tmp_path, store, model, other_model, capsys):
    queue = tmp_path / "_review_queue.csv"
    vaeclip.score(store, model, tmp_path, top=5)
    vaeclip.score(store, model, tmp_path, top=6)
    assert len(pd.read_csv(queue)) == 6 and len(list(tmp_path.glob("_review*"))) == 1
    edited = pd.read_csv(queue).assign(label="fake").to_csv().encode()
    queue.write_bytes(edited)
    vaeclip.score(store, model, tmp_path)
    vaeclip.score(store, other_model, tmp_path, overwrite=True)
    assert queue.read_bytes() == edited and "made from earlier scores" in capsys.readouterr().out
    vaeclip.score(store, other_model, tmp_path, top=7)
    assert (tmp_path / "_review_queue.edited-1.csv").read_bytes() == edited and len(pd.read_csv(queue)) == 7
    vaeclip.score(store, model, tmp_path, overwrite=True)  # an untouched queue goes with the scores that it describes
    assert [path.name for path in tmp_path.glob("_review*")] == ["_review_queue.edited-1.csv"]


def test_an_output_hides_only_its_own_files_from_a_corpus(tmp_path, encoder, store):
    corpus = tmp_path / "corpus"
    for seed, name in enumerate("ab"):
        make_corpus(corpus / name, 6, seed)
    vaeclip.audit(store, corpus / "b")
    for _ in range(2):
        assert vaeclip.embed(corpus, corpus / "store", encoder=encoder).rows == 12


def test_a_manifest_cannot_name_files_elsewhere(tmp_path, store, model):
    victim, out = put(tmp_path / "thesis.txt", "mine"), shutil.copytree(model, tmp_path / "model")
    manifest = json.loads((out / "_manifest.json").read_text())
    put(out / "_manifest.json", json.dumps(manifest | {"files": manifest["files"] | {"../thesis.txt": None}}))
    with pytest.raises(VaeclipError, match="not in that folder"):
        vaeclip.train(store, out, overwrite=True, **QUICK)
    assert victim.exists()


def test_outputs_without_a_list_of_files_are_replaced_as_carefully(tmp_path, store, model):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    mine = [
        put(tmp_path / name, "mine") for name in ("model/test/a.txt", "model/sweep.png", "scores/_review_queue.csv")
    ]
    vaeclip.train(store, tmp_path / "model", overwrite=True, **QUICK)
    vaeclip.score(store, model, tmp_path / "scores", overwrite=True)
    assert len(table(tmp_path / "scores")) == 400 and {path.read_text() for path in mine} == {"mine"}


def test_finetune_notices_edited_captions_and_labels_and_repairs_its_weights(tmp_path, encoder):
    pairs, out = make_pairs(tmp_path / "pairs", 40), tmp_path / "tuned"
    labels = write_csv(
        tmp_path / "labels.csv", [{"post": f"pairs.csv:{n}", "is": ("real", "fake")[n < 3]} for n in range(1, 41)]
    )
    settings = {
        "encoder": encoder,
        "matcher_epochs": 1,
        "patience": 0,
        "workers": 0,
        "pair_weights": "none",
        "precision": "fp32",
    }
    settings |= {"labels": labels, "labels_id_column": "post", "labels_label_column": "is"}
    vaeclip.finetune(pairs, out, **settings)
    before = snapshot(out)
    vaeclip.finetune(pairs, out, **settings)
    assert snapshot(out) == before
    for path, old, new in ((labels, b":5,real", b":5,fake"), (pairs, b"blue", b"pink")):
        original = path.read_bytes()
        path.write_bytes(original.replace(old, new))
        with pytest.raises(VaeclipError, match="differs in: posts or labels"):
            vaeclip.finetune(pairs, out, **settings)
        if path == labels:
            path.write_bytes(original)
    vaeclip.finetune(pairs, out, overwrite=True, **settings)
    assert snapshot(out)["model.safetensors"] != before["model.safetensors"]

    whole = snapshot(out)
    zero_the_middle(out / "model.safetensors")
    with pytest.raises(VaeclipError, match="model.safetensors is missing or damaged"):
        vaeclip.embed(pairs, tmp_path / "store", encoder=out)
    vaeclip.finetune(pairs, out, **settings)
    assert snapshot(out) == whole


def test_finetune_notices_a_changed_image_of_a_table_that_is_named_like_labels(tmp_path, encoder):
    for seed, side in enumerate(("a", "b")):
        make_corpus(tmp_path / "corpus" / side, 40, seed).rename(tmp_path / "corpus" / side / "labels.csv")
    settings = {"encoder": encoder, "matcher_epochs": 1, "workers": 0, "precision": "fp32", "split": "random"}
    vaeclip.finetune(tmp_path / "corpus", tmp_path / "tuned", **settings)
    shutil.copy(tmp_path / "corpus/b/images/0.png", tmp_path / "corpus/a/images/0.png")
    with pytest.raises(VaeclipError, match="differs in: posts or labels"):
        vaeclip.finetune(tmp_path / "corpus", tmp_path / "tuned", **settings)
