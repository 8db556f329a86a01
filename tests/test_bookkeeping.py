"""MLflow and the cache never stand in the way of a job."""

import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import mlflow
import pytest
from servers import answers, free_port, serving, wait_for
from world import cli, make_corpus, put, table

import vaeclip


def runs(folder):
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    return client.search_runs([client.get_experiment_by_name("vaeclip").experiment_id])


@pytest.mark.skipif(sys.platform != "linux", reason="/proc is the folder that not even root can write to")
def test_a_read_only_folder_home_and_cache_cost_a_warning(tmp_path, store, model, encoder, monkeypatch):
    monkeypatch.setenv("VAECLIP_CACHE", "/proc/cache")
    flags = ["--model", model, "--out", tmp_path / "out", "--workers=1"]
    done = cli("score", store, *flags, cwd="/proc", env=os.environ | {"HOME": "/proc"})
    assert done.returncode == 0 and len(table(tmp_path / "out")) == 400, done.stderr
    assert done.stderr.count("warning: MLflow cannot record this job") == 1

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert vaeclip.embed(make_corpus(tmp_path / "corpus", 4), tmp_path / "store", encoder=encoder).rows == 4
    assert list(tmp_path.glob("vaeclip-*/compiled/*"))


@pytest.mark.parametrize("fault", ["not a database", "half made"])
def test_a_broken_database_is_left_alone_and_the_job_goes_on(tmp_path, store, model, monkeypatch, capsys, fault):
    monkeypatch.chdir(tmp_path)
    if fault == "half made":
        sqlite3.connect("mlflow.db").execute("create table experiments (name)").connection.close()
    else:
        put(tmp_path / "mlflow.db", "x" * 5000)
    assert vaeclip.score(store, model, "scores")["posts"] == 400
    assert "MLflow cannot record this job" in capsys.readouterr().err and (tmp_path / "mlflow.db").exists()


TRACKED = """
import resource, signal, sys, vaeclip, mlflow
from vaeclip.runtime.tracking import tracked
if sys.argv[1:]:  # no file can grow past this size, as on a full disk
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
print("ready", flush=True)
sys.stdin.read()
with tracked("job") as run:
    run.log_settings({"a": 1})
"""


def start_together(folder, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    jobs = [
        subprocess.Popen([sys.executable, "-c", TRACKED, *some], cwd=folder, text=True, **pipes) for some in arguments
    ]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.close()
    return [(job.stderr.read(), job.wait()) for job in jobs]


def test_a_full_disk_leaves_no_broken_database_and_two_first_jobs_share_one(tmp_path):
    ((said, code),) = start_together(tmp_path, ["full"])
    assert code == 0 and "MLflow cannot record this job" in said and not list(tmp_path.iterdir())
    assert [code for said, code in start_together(tmp_path, [], []) if "cannot record" not in said] == [0, 0]
    assert [run.info.status for run in runs(tmp_path)] == ["FINISHED"] * 2


def test_the_readmes_command_opens_the_runs_beside_an_old_mlruns_folder(tmp_path, store, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "mlruns/0/meta.yaml", "experiment_id: '0'\nname: Default\nlifecycle_stage: active\n")
    vaeclip.score(store, model, "scores")
    command = re.search(r"(?m)^mlflow ui.*", (Path(__file__).parents[1] / "README.md").read_text())[0]
    port, env = free_port(), {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(
        *shlex.split(command, comments=True),
        f"--port={port}",
        "--workers=1",
        log=tmp_path / "log",
        env=env,
        cwd=tmp_path,
    ) as ui:
        wait_for(lambda: answers(port), ui)
        url = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={runs(tmp_path)[0].info.run_id}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            assert json.load(answer)["run"]["info"]["run_name"] == "score"
