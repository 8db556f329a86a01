"""Where jobs run, and what Ray Train is told."""

import json
import re
from pathlib import Path

import pytest
import ray.train
from world import QUICK

import vaeclip
from vaeclip.runtime.placement import Step, runs_on_ray
from vaeclip.runtime.settings import RuntimeSettings


@pytest.mark.parametrize(
    ("step", "size", "workers", "cluster", "on_ray"),
    [
        (Step.SCORE, 100_000, None, "", False),
        (Step.SCORE, 100_001, None, "", True),
        (Step.SCORE, 1, 1, "", True),
        (Step.SCORE, 1, None, "head:6379", True),
        (Step.SCORE, 10**9, 0, "head:6379", False),
        (Step.COLUMNS, 1, 1, "head:6379", False),
        (Step.COLUMNS, 10**9, None, "", True),
        (Step.FINETUNE, 1, None, "", True),
        (Step.MATCH, 10**9, None, "", False),
        (Step.MATCH, 1, None, "head:6379", True),
    ],
)
def test_one_policy_places_every_step(monkeypatch, step, size, workers, cluster, on_ray):
    monkeypatch.setattr("vaeclip.runtime.session.this_node", lambda: None)
    monkeypatch.setattr("vaeclip.runtime.placement.cores", lambda: 4)
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    assert runs_on_ray(step, size, RuntimeSettings(workers=workers)) == on_ray


def test_ray_trains_callbacks_see_every_epoch_and_the_checkpoints(tmp_path, store):
    log = tmp_path / "reports.jsonl"

    class Recorder(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            files = json.loads(Path(checkpoint.path, "checkpoint.json").read_text())["files"] if checkpoint else []
            with log.open("a") as lines:
                print(json.dumps(metrics[0] | {"saved": [Path(file).exists() for file in files]}), file=lines)

    history = vaeclip.train(store, tmp_path / "model", callbacks=[Recorder()], **QUICK).card.history
    reports = [json.loads(line) for line in log.read_text().splitlines()]
    epochs = [epoch for report in reports for epoch in report["epochs"]]
    assert epochs == [{name: value for name, value in epoch.items() if name != "kept"} for epoch in history]
    assert reports[-1]["stage"] == "classifier" and reports[-1]["loss"] == history[-1]["loss"]
    assert max(report["saved"] for report in reports) == [True] * 8  # five quick sources and three stages


def test_a_users_error_in_a_ray_train_worker_ends_the_job_with_its_message(tmp_path, store):
    with pytest.raises(vaeclip.VaeclipError, match="^The style stage diverged"):
        vaeclip.train(store, tmp_path / "model", workers=1, learning_rate=1e30, linear_paths=False, **QUICK)


def test_one_file_holds_every_private_use_of_ray_and_nothing_is_mocked():
    package = Path(vaeclip.__file__).parent
    sources = {path.relative_to(package).as_posix(): path.read_text() for path in package.rglob("*.py")}
    private = re.compile(r"\bray(\.\w+)*(\.| import )_")
    assert [name for name, source in sources.items() if private.search(source)] == ["runtime/ray_internals.py"]
    assert not [name for name, source in sources.items() if "unittest" in source]
