"""Two Ray nodes, S3 and an MLflow server, all real and all on loopback."""

import contextlib
import json
import os
import re
import socket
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
from ray.autoscaler._private.util import fillout_defaults
from servers import BIN, answers, free_port, kill_tree, serving, wait_for
from world import CHECKPOINTS, VAECLIP, assert_same_rows, cli, table

import vaeclip
from vaeclip.detector.settings import VerdictSettings
from vaeclip.runtime.session import connect
from vaeclip.store.reader import Store

CLUSTER_YAML = Path(__file__).parents[1] / "cluster.yaml"
SECRET = "v3ry-s3cret"
NODE = [
    "--block",
    "--node-ip-address=127.0.0.1",
    "--object-store-memory=200000000",
    "--min-worker-port=0",
    "--max-worker-port=0",
]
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

        def add_node(cpus, gpus=0):
            (folder / "node.log").write_text("")
            node = start(
                "python",
                "-c",
                LOOPBACK_NODE,
                "start",
                f"--address=127.0.0.1:{gcs}",
                f"--num-cpus={cpus}",
                f"--num-gpus={gpus}",
                *common,
                name="node",
            )
            wait_for(lambda: "Ray runtime started" in (folder / "node.log").read_text(), node)
            return node

        temporary = running.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))  # short, for sockets
        common = NODE.copy()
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

    # The driver has a working folder of its own, so this path differs between it and the nodes.
    refused = cli(
        "score", store, "--model", out / "model", "--out", "/proc/self/cwd/scores", env=site.driver, cwd=tmp_path
    )
    assert refused.returncode == 1 and "cannot see /proc/self/cwd/scores" in refused.stderr
    kill_tree(node)


LATE_NODE = """
import os, time, vaeclip
from vaeclip.runtime import session
from vaeclip.runtime.placement import place_on_ray
from vaeclip.runtime.pools import Pool
from vaeclip.runtime.pools import map_tasks
from vaeclip.runtime.settings import RuntimeSettings
def work(task):
    time.sleep(0.2)
    return session.this_node()
def placed(out):
    return place_on_ray(RuntimeSettings(), out=out, inputs=[])
try:
    list(map_tasks([0], Pool(lambda: work), placement=placed("/proc/self/cwd/out")))
except vaeclip.VaeclipError as error:
    print(error, flush=True)
placement, nodes = placed(os.getcwd()), []
for node in map_tasks(range(600), Pool(lambda: work), placement=placement):
    if node not in nodes:
        nodes.append(node)
        print("working", flush=True)
    if len(nodes) == 2:
        break
print(list(map_tasks([0], Pool(lambda: work, cpus=0, gpus=1), placement=placement)) == nodes[1:])
"""


def test_a_pool_grows_onto_a_node_that_joins_later_and_each_worker_checks_the_paths(site, tmp_path):
    log = tmp_path / "log"
    with serving("python", "-c", LATE_NODE, log=log, env=site.driver, cwd=tmp_path) as job:
        wait_for(lambda: "working" in log.read_text(), job)
        node = site.add_node(1, gpus=1)
        assert job.wait(200) == 0, log.read_text()
    kill_tree(node)
    assert re.search(r"(?s)cannot see /proc/self/cwd/out.*working\n.*working\n.*True\n", log.read_text())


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
        wait_for(lambda: len(list(tmp_path.glob(f"model/{CHECKPOINTS}/*.safetensors"))) >= 2, job)
        kill_tree(node)
        assert not (tmp_path / "model/weights.safetensors").exists()
        site.add_node(1)
    assert job.returncode == 0
    posts = next(Store(store).scan(["text", "status", "image_embedding", "text_embedding"]))
    # Remembered labels would hide a difference between the two models.
    detectors = map(vaeclip.Detector.load, (tmp_path / "model", model))
    ours, wanted = (each.model.score(each.batch(posts), VerdictSettings())["p_fake"] for each in detectors)
    np.testing.assert_allclose(ours, wanted, atol=0.02)


def test_cluster_yaml_is_valid_and_opens_no_ray_port():
    config = yaml.safe_load(CLUSTER_YAML.read_text())
    jsonschema.validate(config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    workers = config["available_node_types"]["gpu"]
    assert workers["min_workers"] == 0 and workers["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert "IpPermissions" not in json.dumps(config) and "0.0.0.0" not in json.dumps(config)


ON_PRETENDED_GPUS = """
import sys, ray, vaeclip
from vaeclip.jobs import embed
def on_cpu(name, weights, precision, embeds_texts, device, threads, build=embed._encoder):
    assert device == "cuda" and len(ray.get_gpu_ids()) == 1
    encode = build(name, weights, precision, embeds_texts, "cpu", threads)
    def encode_decoded(shard):
        if not hasattr(shard, "decoded"):
            raise vaeclip.VaeclipError("The shard was not decoded by another pool.")
        return encode(shard)
    return encode_decoded
embed._encoder = on_cpu
vaeclip.embed(sys.argv[1], sys.argv[2], encoder=sys.argv[3], shard_size=128)
"""


def test_the_autoscaler_starts_a_gpu_group_from_zero(site, tmp_path, corpus, store, encoder):
    """cluster.yaml's layout under Ray's own autoscaler, whose nodes are local processes that claim to have a GPU."""
    config = fillout_defaults(yaml.safe_load(CLUSTER_YAML.read_text()))  # as `ray up` does
    gcs, head_id = free_port(), "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
    config["available_node_types"]["ray.head.default"] = config["available_node_types"].pop("head")
    config["available_node_types"]["gpu"] |= {
        "max_workers": 1,
        "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 200_000_000},
    }
    config |= {
        "head_node_type": "ray.head.default",
        "file_mounts": {},
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{gcs}",
            "head_node_id": head_id,
        }
        | dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    env = site.env | dict.fromkeys(
        ("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"), "1"
    )
    env |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), head_id)
    flags = [f"--port={gcs}", "--num-cpus=0", "--include-dashboard=false", "--dashboard-agent-listen-port=0", *NODE]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        serving(
            *("ray", "start", "--head", *flags, f"--temp-dir={temporary}", "--autoscaling-config=cluster.yaml"),
            log=tmp_path / "log",
            env=env,
            cwd=tmp_path,
        ) as head,
    ):
        wait_for(lambda: "Ray runtime started" in (tmp_path / "log").read_text(), head)
        program = ("python", "-c", ON_PRETENDED_GPUS, corpus, tmp_path / "store", encoder)
        with serving(*program, log=tmp_path / "log", env=site.env | {"RAY_ADDRESS": f"127.0.0.1:{gcs}"}) as job:
            wait_for(lambda: job.poll() is not None, head)
    assert job.returncode == 0, (tmp_path / "log").read_text()
    assert_same_rows(tmp_path / "store", store)


def test_an_address_where_no_head_listens_is_refused(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # stay on loopback
    monkeypatch.setattr("vaeclip.runtime.session._HEAD_SECONDS", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(vaeclip.VaeclipError, match=f"nothing answers at {address}"):
            connect()
