"""Two Ray nodes, S3 and an MLflow server, all real and all on loopback."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import fsspec
import jsonschema
import mlflow
import numpy as np
import pytest
import ray
import yaml
from servers import BIN, answers, free_port, kill_tree, serving, wait_for
from world import VAECLIP, assert_same_rows, cli, table

import vaeclip
from vaeclip.jobs import cluster as jobs_cluster
from vaeclip.store.parts import Store

SECRET = "v3ry-s3cret"
# `ray start`, for a second node on loopback. Ray's one switch means both "loopback only" and "a single node".
LOOPBACK_NODE = """
import ray, ray.scripts.scripts
ray._private.ray_constants.ENABLE_RAY_CLUSTER = True
ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
ray.scripts.scripts.main()
"""


@pytest.fixture(scope="module")
def site(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    s3, tracking, gcs, dashboard = (free_port() for _ in range(4))
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, it keeps a head from asking for cloud metadata
    env = {
        "HOME": str(folder),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "disabled",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{s3}/usage",
        "RAY_health_check_period_ms": "500",
        "RAY_health_check_failure_threshold": "4",
        "RAY_health_check_initial_delay_ms": "0",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3}",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{tracking}",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with contextlib.ExitStack() as running:

        def start(*command, name=None):
            return running.enter_context(serving(*command, log=folder / f"{name or command[0]}.log", env=env))

        def add_node(cpus):
            """A node has a working folder of its own, so /proc/self/cwd is a path that differs between nodes."""
            (folder / "node.log").write_text("")
            node = start(
                "python",
                "-c",
                LOOPBACK_NODE,
                "start",
                f"--address=127.0.0.1:{gcs}",
                f"--num-cpus={cpus}",
                *common,
                name="node",
            )
            wait_for(lambda: "Ray runtime started" in (folder / "node.log").read_text(), node)
            return node

        temporary = running.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))  # short, for sockets
        common = [
            "--block",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=200000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        start("moto_server", "-H", "127.0.0.1", "-p", s3)
        start(
            "mlflow",
            "server",
            "--host=127.0.0.1",
            f"--port={tracking}",
            "--workers=1",
            f"--backend-store-uri=sqlite:///{folder}/server.db",
            f"--artifacts-destination={folder}/artifacts",
        )
        head = start(
            "ray",
            "start",
            "--head",
            f"--port={gcs}",
            f"--dashboard-port={dashboard}",
            f"--dashboard-agent-listen-port={free_port()}",
            "--num-cpus=1",
            f"--temp-dir={temporary}",
            *common,
        )
        wait_for(
            lambda: all(map(answers, (s3, tracking))) and "Ray runtime started" in (folder / "ray.log").read_text(),
            head,
        )
        common.append("--dashboard-agent-listen-port=0")
        files = fsspec.filesystem("s3", endpoint_url=env["AWS_ENDPOINT_URL"], use_listings_cache=False)
        files.mkdir("bucket")
        yield SimpleNamespace(
            env=os.environ | env,
            driver=os.environ | env | {"RAY_ADDRESS": f"127.0.0.1:{gcs}"},
            dashboard=f"http://127.0.0.1:{dashboard}",
            files=files,
            add_node=add_node,
            logs=Path(temporary, "session_latest/logs"),
        )


def test_a_job_submitted_to_two_nodes_reads_and_writes_s3(site, tmp_path, corpus, store, encoder, home):
    node = site.add_node(1)
    site.files.put(str(corpus.parent), "bucket/corpus", recursive=True)
    site.files.put(encoder, "bucket/encoder", recursive=True)
    bucket = f"s3://key:{SECRET}@bucket"
    # The secret is in a file, since Ray records a job's command line as it is.
    (tmp_path / "job.sh").write_text(
        f"vaeclip run {bucket}/corpus/posts.csv --out {bucket}/out --encoder {bucket}/encoder "
        "--shard-size 32 --folds 1 --epochs 2 --style-epochs 2 --matcher-epochs 1 --top 5"
    )
    submitted = subprocess.run(
        [BIN / "ray", "job", "submit", "--address", site.dashboard, "--", "sh", tmp_path / "job.sh"],
        env=site.env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert submitted.returncode == 0, submitted.stdout + submitted.stderr
    site.files.get("bucket/out", str(out := tmp_path / "out"), recursive=True)
    assert_same_rows(out / "store", store)
    assert len(table(out / "scores")) == 400 and "data:image/jpeg" in (out / "report.html").read_text()
    assert len({part["node"] for part in json.loads((out / "store/_manifest.json").read_text())["parts"]}) == 2

    client = mlflow.MlflowClient(site.env["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("vaeclip").experiment_id])
    assert (
        run.info.status == "FINISHED"
        and run.data.metrics["accuracy"] == json.loads((out / "metrics.json").read_text())["accuracy"]
    )
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {
        "model",
        "metrics.json",
        "report.html",
    }
    written = [path for folder in (out, home / "cache/logs", site.logs) for path in folder.rglob("*") if path.is_file()]
    assert (
        SECRET not in submitted.stdout + str(run)
        and [path for path in written if SECRET.encode() in path.read_bytes()] == []
    )

    refused = cli(
        "score", store, "--model", out / "model", "--out", "/proc/self/cwd/scores", env=site.driver, cwd=tmp_path
    )
    assert refused.returncode == 1 and "cannot see /proc/self/cwd/scores" in refused.stderr
    kill_tree(node)


def test_embedding_survives_a_lost_node(site, tmp_path, corpus, store, encoder):
    node = site.add_node(1)
    with subprocess.Popen(
        [*VAECLIP, "embed", corpus, "--out", tmp_path, "--encoder", encoder, "--shard-size=2"], env=site.driver
    ) as job:
        wait_for(lambda: len(list(tmp_path.glob("part-*"))) > 30, job)
        kill_tree(node)
        assert len(list(tmp_path.glob("part-*"))) < 200
    assert job.returncode == 0
    assert_same_rows(tmp_path, store)


def test_two_worker_training_survives_a_lost_node_and_uses_its_replacement(site, tmp_path, store, model):
    node = site.add_node(1)
    with subprocess.Popen(
        [*VAECLIP, "train", store, "--out", tmp_path / "model", "--workers=2", "--folds=3"], env=site.driver
    ) as job:
        wait_for(lambda: len(list(tmp_path.glob("model/_training/*.safetensors"))) >= 2, job)
        kill_tree(node)
        assert not (tmp_path / "model/weights.safetensors").exists()
        site.add_node(1)
    assert job.returncode == 0
    posts = next(Store(store).scan(["text", "status", "image_embedding", "text_embedding"]))
    ours, wanted = (vaeclip.Detector.load(path).score(posts)["p_fake"] for path in (tmp_path / "model", model))
    np.testing.assert_allclose(ours, wanted, atol=0.02)


def test_cluster_yaml_is_valid_and_opens_no_ray_port():
    config = yaml.safe_load((Path(__file__).parents[1] / "cluster.yaml").read_text())
    jsonschema.validate(config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    workers = config["available_node_types"]["gpu"]
    assert workers["min_workers"] == 0 and workers["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert "IpPermissions" not in json.dumps(config) and "0.0.0.0" not in json.dumps(config)


def test_a_gpu_group_at_zero_nodes_is_used(monkeypatch):
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    config = ClusterConfig(node_group_configs=[NodeGroupConfig(resources={"CPU": 8, "GPU": 1}, max_count=4)])
    monkeypatch.setattr(jobs_cluster, "on_cluster", lambda: True)
    monkeypatch.setattr(jobs_cluster, "_nodes", lambda: [{"Resources": {}}])
    monkeypatch.setattr(ray._private.state.state, "get_cluster_config", lambda: config)
    assert jobs_cluster.Capacity.now().device("auto") == "cuda"
