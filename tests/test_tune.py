import json
import signal
import subprocess

import mlflow
import pytest
from ray import tune
from servers import wait_for
from world import CHECKPOINTS, VAECLIP, make_pairs, put

import vaeclip
from vaeclip import VaeclipError
from vaeclip.runtime.search import WarmOptuna
from vaeclip.store.writer import Writer

QUICK = {"folds": 3, "epochs": 3, "style_epochs": 3, "matcher_epochs": 2}


def test_a_killed_sweep_keeps_its_trials_and_saves_the_winner(tmp_path, store, home, capsys):
    ledger, flags = tmp_path / "sweep.json", [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]
    with subprocess.Popen([*VAECLIP, "tune", store, "--out", tmp_path, "--trials=14", *flags]) as process:
        wait_for(lambda: ledger.exists() and len(json.loads(ledger.read_text())["trials"]) >= 4, process)
        process.send_signal(signal.SIGKILL)
    before = json.loads(ledger.read_text())["trials"]
    sweep = vaeclip.tune(store, tmp_path, trials=14, **QUICK)
    assert len(before) < 16 and sweep["trials"][: len(before)] == before and len(sweep["trials"]) == 14 + 2
    assert sweep["defaults"]["settings"] == {"gmm_threshold": 0.5, "kl_weight": 0.01}
    assert len({trial["objective"] for trial in sweep["trials"]}) > 10 and "seed noise" in capsys.readouterr().out
    card = vaeclip.Detector.load(tmp_path).card
    assert card.settings.model_dump().items() >= sweep["best"]["settings"].items()
    assert card.validation["log_loss"] == pytest.approx(sweep["best"]["objective"], abs=1e-3)
    assert (
        (tmp_path / "sweep.png").exists()
        and (tmp_path / "test/metrics.json").exists()
        and not (tmp_path / "_vaeclip_work").exists()
    )
    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    children = client.search_runs(
        [client.get_run(sweep["run"]).info.experiment_id], f"tags.mlflow.parentRunId = '{sweep['run']}'"
    )
    assert len(children) >= 15  # the kill may fall between a trial's record and its run

    extended = vaeclip.tune(store, tmp_path, trials=15, **QUICK)
    assert extended["trials"][:-1] == sweep["trials"] and json.loads(ledger.read_text()) == extended

    notes = put(tmp_path / "test/notes.txt", "mine")
    vaeclip.train(store, tmp_path, overwrite=True, **QUICK)  # the sweep's files go, and nothing else
    assert list(tmp_path.glob("test/*")) == [notes] and not list(tmp_path.glob("sweep.*"))


def test_a_grid_shares_its_stages_and_stops_poor_trials(tmp_path, store, monkeypatch):
    stages, publish = [], Writer.publish

    def count_stages_and_publish(self, *given, **options):
        stages.extend(tmp_path.glob(f"{CHECKPOINTS}/*.safetensors"))
        publish(self, *given, **options)

    monkeypatch.setattr(Writer, "publish", count_stages_and_publish)
    space = {
        "modality_dropout": tune.grid_search([0.3, 0.2, 0.1]),
        "similarity_weight": tune.grid_search([1.0, 0.0, 30.0]),
    }
    sweep = vaeclip.tune(store, tmp_path, space, **QUICK)
    assert len(sweep["trials"]) == 9 + 2 and any(trial["stopped_early"] for trial in sweep["trials"])
    # Each of three seeds has five quick sources, and a matcher and a style VAE a fold. Only classifiers multiply.
    shared = 3 * (5 + 2 * 3)
    assert shared < len(stages) <= shared + 11 * 3


def test_large_trials_get_their_own_train_workers(tmp_path, encoder):
    store = vaeclip.embed(make_pairs(tmp_path / "pairs", 200, 0.3), tmp_path / "store", encoder=encoder).url
    sweep = vaeclip.tune(store, tmp_path / "model", trials=1, workers=1, matcher_epochs=1)
    assert (
        sweep["objective"] == "recall_sum"
        and list(sweep["best"]["settings"]) == ["gmm_threshold"]
        and -600 <= sweep["best"]["objective"] < -300
    )


def test_the_searcher_never_takes_a_stopped_trial_for_a_good_one():
    results = [(0.1, 0.5, False), (0.2, 0.6, False), (0.3, 0.1, True)]
    finished = [
        {"settings": {"dropout": x}, "seed": 0, "objective": y, "stopped_early": stopped} for x, y, stopped in results
    ]
    study = WarmOptuna({"dropout": tune.uniform(0, 0.5)}, [], finished, 0)._ot_study
    assert [trial.value for trial in study.trials] == [0.5, 0.6, 0.6]


def test_a_space_that_cannot_be_searched_is_refused(tmp_path, store):
    with pytest.raises(VaeclipError, match="Cannot search .'split'."):
        vaeclip.tune(store, tmp_path, {"split": tune.choice(["random"])})
    with pytest.raises(VaeclipError, match="--dropout"):
        vaeclip.tune(store, tmp_path, {"dropout": tune.uniform(2, 3)}, trials=2, **QUICK)
