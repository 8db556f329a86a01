import json
import os
import re
import shutil
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from world import QUICK, cli, make_corpus, table, write_csv

import vaeclip
from vaeclip import VaeclipError
from vaeclip.cli import build_parser
from vaeclip.jobs.settings import TrainSettings

SCORES = [
    "p_real",
    "p_fake",
    "similarity",
    "mismatch_probability",
    "reason_image",
    "reason_text",
    "reason_mismatch",
    "reason_style",
]


def test_every_way_of_scoring_agrees(tmp_path, corpus, store, model, home):
    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    run, *_ = client.search_runs(
        [client.get_experiment_by_name("vaeclip").experiment_id],
        f"params.model = '{model}' and attributes.run_name = 'train' and attributes.status = 'FINISHED'",
        order_by=["attributes.start_time"],
    )
    assert (
        run.data.params["kl_weight"] == "0.01" and len(client.get_metric_history(run.info.run_id, "style.fold0.kl")) > 3
    )
    client.create_registered_model("detector")
    client.create_model_version("detector", f"{run.info.artifact_uri}/model", run.info.run_id)
    posts = pd.read_csv(corpus)
    posts["image"] = [corpus.parent / name for name in posts["image"]]
    ways = {
        "store": (store, model),
        "corpus": (corpus, model),
        "runs": (store, f"runs:/{run.info.run_id}/model"),
        "models": (store, "models:/detector/1"),
    }
    for name, (source, named) in ways.items():
        vaeclip.score(source, named, tmp_path / name)
    detector = vaeclip.Detector.load(model)
    pyfunc = mlflow.pyfunc.load_model(f"{run.info.artifact_uri}/model")
    found = [table(tmp_path / name) for name in ways]
    found += [
        detector.predict(posts["text"], images)
        for images in (posts["image"], [Image.open(path) for path in posts["image"]])
    ]
    for scores in [*found[1:], pyfunc.predict(posts)]:
        np.testing.assert_allclose(scores[SCORES], found[0][SCORES], atol=1e-4)
        assert list(scores["prediction"]) == list(found[0]["prediction"])
    assert not [name for name in os.listdir(model) if name.endswith((".pkl", ".pt", ".bin"))]


def test_the_detector_learns_and_its_reasons_point_at_the_cause(tmp_path, corpus, store, model):
    metrics = vaeclip.evaluate(store, model, tmp_path, slice_by="Reposts")
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["auc"] > 0.9 > metrics["baselines"]["both"]["auc"] and metrics["leakage"]["any"] < 0.1
    assert list(metrics["baselines"]) == ["majority", "image", "text", "both", "ngrams"]
    assert (
        sum(each["n"] for each in metrics["slices"]["reposts"].values())
        == metrics["n"]
        == metrics["split"]["posts"]["test"]
    )
    posts = pd.read_csv(corpus)
    scores = vaeclip.Detector.load(model).predict(posts["text"], [corpus.parent / name for name in posts["image"]])
    hoax, fake = posts["text"].str.contains("HOAX"), posts["label"] == "fake"
    scores = scores.drop(columns="reason_known")
    assert scores[hoax].filter(like="reason").mean().idxmax() == "reason_style"
    assert scores[fake & ~hoax].filter(like="reason").mean().idxmax() == "reason_mismatch"


def test_predict_takes_posts_that_lack_things(model, corpus):
    detector, image = vaeclip.Detector.load(model), corpus.parent / "images/0.png"
    scores = detector.predict(
        ["red", None, float("nan"), "red"], [None, image.read_bytes(), "", [image, "https://example.invalid/a.jpg"]]
    )
    assert list(scores["status"]) == ["no_image", "no_text", "no_image,no_text", "image_missing"]
    assert scores["reason_image"][0] == scores["reason_style"][1] == 0 and detector.predict([], []).empty
    assert {name: values.shape for name, values in detector.features(["red"], [image]).items()} == {
        "style": (1, 16),
        "semantic": (1, 64),
        "fused": (1, 64),
    }
    for texts, images in (("red", None), (["a", "b"], [image])):
        with pytest.raises(VaeclipError):
            detector.predict(texts, images)


def test_evaluating_another_store_leaves_out_training_posts_and_compares_models(
    tmp_path, corpus, store, model, encoder
):
    shutil.copytree(corpus.parent, tmp_path / "both/old")
    make_corpus(tmp_path / "both/new", 100, seed=7)
    both = vaeclip.embed(tmp_path / "both", tmp_path / "store", encoder=encoder).url
    vaeclip.train(store, tmp_path / "weak", modalities="image", **QUICK)
    metrics = vaeclip.evaluate(both, model, tmp_path / "out", against=tmp_path / "weak")
    sides = metrics["split"]["posts"]
    assert metrics["left_out"]["trained_on"] == sides["train"] + sides["val"] and metrics["n"] == 100 + sides["test"]
    difference = metrics["against"]["difference"]
    assert (
        difference["auc"] == pytest.approx(metrics["auc"] - metrics["against"]["other"]["auc"])
        and difference["intervals"]["auc"][0] > 0
    )


def test_labels_may_arrive_after_embedding(tmp_path, encoder, capsys):
    corpus = make_corpus(
        tmp_path / "corpus", 200, edit=lambda number, post: post | {"label": "1" if number == 3 else ""}
    )
    store = vaeclip.embed(corpus, tmp_path / "store", encoder=encoder).url
    rows = [{"ID": f"p{n}", "Label": n % 3} for n in range(150)] + [
        {"ID": "p0", "Label": 1},
        {"ID": "nobody", "Label": 1},
    ]
    labels = write_csv(tmp_path / "labels.csv", rows)
    with pytest.raises(VaeclipError, match="--real-label"):
        vaeclip.train(store, tmp_path / "model", labels=labels)
    assert vaeclip.train(store, tmp_path / "model", labels=labels, real_label=2, **QUICK).classes == ["2", "0", "1"]
    said = capsys.readouterr().out
    assert (
        re.search("1 ids are unmatched.*nobody", said)
        and re.search("conflicting.*p0", said)
        and re.search("store's label.*p3", said)
    )
    metrics = vaeclip.evaluate(store, tmp_path / "model", tmp_path / "out", labels=labels)
    assert sum(metrics["split"]["posts"].values()) == 149 and list(metrics["classes"]) == ["2", "0", "1"]
    with pytest.raises(VaeclipError, match="No id"):
        vaeclip.train(store, tmp_path / "other", labels=write_csv(labels, [{"id": "x", "label": "real"}]))


def test_splits_by_column_and_time_on_a_text_only_corpus(tmp_path, encoder, capsys):
    def edit(n, post):
        return {
            "id": n,
            "text": post["text"],
            "label": post["label"],
            "event": n // 10,
            "day": 1e9 + n,
            "era": 1e9 + n % 2 * 1000 + n,
        }

    store = vaeclip.embed(make_corpus(tmp_path / "corpus", 200, edit=edit), tmp_path / "store", encoder=encoder).url
    vaeclip.train(store, tmp_path / "event", split_by="event", **QUICK)
    assert "matcher was skipped" in capsys.readouterr().out
    assert (table(tmp_path / "event/posts.parquet")["side"].groupby(np.arange(200) // 10).nunique() == 1).all()
    vaeclip.train(store, tmp_path / "time", split="time", split_by="day", **QUICK)
    assert list(table(tmp_path / "time/posts.parquet")["side"]) == ["train"] * 140 + ["val"] * 20 + ["test"] * 40
    with pytest.raises(VaeclipError, match="nearly one class"):
        vaeclip.train(store, tmp_path / "era", split="time", split_by="era")


@pytest.mark.parametrize(
    "settings", [{"preset": "vae-clip"}, {"preset": "robust-matching"}, {"fusion": "gated_fusion:GatedFusion"}]
)
def test_presets_and_a_custom_fusion_train_save_and_load(tmp_path, store, settings):
    vaeclip.train(store, tmp_path / "model", **QUICK | settings | {"epochs": 12})
    assert vaeclip.evaluate(store, tmp_path / "model", tmp_path / "out")["auc"] > 0.6
    fusion = vaeclip.Detector.load(tmp_path / "model").model.network().fusion
    assert type(fusion).__name__ == ("GatedFusion" if "fusion" in settings else "AttentionFusion")


def test_the_report_shows_chinese_and_html_as_text_in_a_browser(tmp_path, encoder):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    markup = "震惊</p><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"

    def edit(number, post):
        return post | {
            "id": f"<i>{number}",
            "text": f"{post['text']} {markup}",
            "label": "<b>假$x$" if number % 2 else "real",
        }

    vaeclip.run(
        make_corpus(tmp_path / "corpus", 100, edit=edit), tmp_path / "out", encoder=encoder, split="random", **QUICK
    )
    page = (tmp_path / "out/report.html").read_text()
    # Without its own policy, the page shows whether escaping alone holds. The probe counts images that decoded.
    probe = """<script>onload = () =>
        document.body.append(`loaded ${[...document.images].filter(i => i.naturalWidth).length}.`)</script>"""
    (tmp_path / "page.html").write_text(re.sub("<meta http-equiv[^>]*>", "", page) + probe)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --dump-dom"""
    more = [
        f"--user-data-dir={tmp_path}/profile",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    dom = subprocess.run(
        [browser, *flags.split(), *more, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    assert (
        "<title>vaeclip report</title>" in dom
        and "震惊&lt;/p&gt;&lt;script&gt;" in dom
        and "&lt;b&gt;假" in dom
        and "<i>" not in dom
    )
    assert f"loaded {page.count('<img ')}." in dom and page.count("<img ") == page.count('src="data:') >= 8 + 2
    assert "Nearest training post by image" in dom


def test_flags_win_over_the_config_file_and_that_over_the_preset(tmp_path):
    (tmp_path / "config.yaml").write_text("preset: vae-clip\nkl-weight: 1e-3\nepochs: 7\n")
    given = vars(
        build_parser().parse_args(
            ["train", "s", "--out", "m", "--config", str(tmp_path / "config.yaml"), "--epochs", "2", "--matcher"]
        )
    )
    settings = TrainSettings.of(
        {name: value for name, value in given.items() if name not in ("command", "source", "out")}
    )
    assert (settings.epochs, settings.kl_weight, settings.style, settings.matcher) == (2, 0.001, "conv", True)
    with pytest.raises(VaeclipError, match="--kl-wieght: this command has no such setting"):
        TrainSettings.of({"kl_wieght": 1})


def test_help_groups_its_flags_and_loads_nothing_heavy():
    program = """
import contextlib, sys, vaeclip.cli
with contextlib.suppress(SystemExit):
    vaeclip.cli.main()
print({"torch", "ray", "mlflow", "numpy", "pyarrow"} & set(sys.modules))
"""
    said = subprocess.check_output([sys.executable, "-c", program, "run", "--help"], text=True)
    flags = {group.partition(":")[0]: re.findall(r"(?m)^  (--[\w-]+)", group) for group in said.split("\n\n")}
    assert "--kl-weight" in flags["style VAE (stage one)"] and max(map(len, flags.values())) <= 12
    assert said.endswith("set()\n")


def test_mistakes_are_reported_before_anything_heavy_loads(tmp_path, corpus):
    program = """
import sys, vaeclip.cli
for given in ({"corpus": "absent.csv"}, {"text_column": "txet"}, {"epochs": 0}):
    try:
        vaeclip.run(out=sys.argv[2], **{"corpus": sys.argv[1]} | given)
    except vaeclip.VaeclipError as error:
        print(error)
print({"torch", "ray", "mlflow", "transformers"} & set(sys.modules))
"""
    said = subprocess.run([sys.executable, "-c", program, corpus, tmp_path], capture_output=True, text=True).stdout
    assert re.fullmatch(r".*does not exist.*\n.*no column 'txet'.*\n--epochs.*\nset\(\)\n", said)
    failed = cli("embed", "absent.csv", "--out", tmp_path)
    assert failed.returncode == 1 and re.fullmatch(r"error: .*absent.csv does not exist.\n", failed.stderr)


def test_run_refuses_what_it_could_not_train_before_it_encodes(tmp_path, corpus, encoder):
    numbered = make_corpus(tmp_path / "corpus", 4, edit=lambda number, post: post | {"label": number % 2})
    for source, settings, cause in ((numbered, {}, "--real-label"), (corpus, {"slice_by": "evnt"}, "no column 'evnt'")):
        with pytest.raises(VaeclipError, match=cause):
            vaeclip.run(source, tmp_path / "out", encoder=encoder, **settings)
        assert not list(tmp_path.glob("out/store/*"))


def test_the_library_works_without_ray_and_mlflow(model):
    program = """
import sys
sys.modules.update(ray=None, mlflow=None)
import vaeclip.detector.fitting, vaeclip.evaluation.detection, vaeclip.review.audit
print(vaeclip.Detector.load(sys.argv[1]).predict(["red"])["status"][0])
"""
    assert subprocess.run([sys.executable, "-c", program, model], capture_output=True, text=True).stdout == "no_image\n"
