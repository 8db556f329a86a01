"""Whole commands on a private Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from servers import wait_for
from world import CHECKPOINTS, VAECLIP, assert_same_rows, cli, table

import vaeclip
from vaeclip.manifest import ModelManifest, ScoresManifest, StoreManifest
from vaeclip.store.outputs import open_output

# A network of its own, with an interface that is not loopback and leads nowhere: connections are blocked and recorded.
ISOLATED = """
ip link set lo up && ip link add out type veth peer name end && ip addr add 192.0.2.10/24 dev out &&
ip link set out up && ip link set end up && ip route add default via 192.0.2.1 || exit 99
exec strace -f -qq --seccomp-bpf -e trace=bind,listen,connect,sendto -e signal=none -yy -s 0 -o "$@"
"""


def test_a_local_run_is_quiet_listens_on_loopback_and_contacts_nobody(
    tmp_path, corpus, encoder, text_encoder, store, model
):
    able = (
        all(map(shutil.which, ("unshare", "strace", "ip")))
        and subprocess.run(["unshare", "-rn", "true"]).returncode == 0
    )
    if not able and not os.environ.get("CI"):
        pytest.skip("needs strace, ip and network namespaces")
    # None of the variables that quieten the libraries, under CI or by our own hand, and a home with no files.
    env = {name: value for name, value in os.environ.items() if name == "PATH" or name.startswith("OPENBLAS")}
    env["HOME"] = str(tmp_path)
    command = [
        *VAECLIP,
        "run",
        corpus,
        "--out",
        "out",
        "--encoder",
        encoder,
        f"--text-encoder={text_encoder}",
        "--workers=2",
        "--folds=3",
        "--shard-size=128",
    ]
    done = subprocess.run(
        ["unshare", "-rn", "sh", "-c", ISOLATED, "sh", "calls", *command],
        env=env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) < 22 and [line.split()[0] for line in done.stderr.splitlines()] == [
        "embed",
        "sentences",
        "train",
        "score",
    ]

    calls = (tmp_path / "calls").read_text().splitlines()
    listening = [line for line in calls if "listen(" in line and "<TCP" in line]
    reaching = [line for line in calls if re.search(r"(connect|sendto)\(.*AF_INET", line)]
    assert len(listening) > 5 and len(reaching) > 5
    assert [
        line
        for line in listening + reaching
        if not re.search(r'127\.0\.0\.1|"::1"|\[::1\]', line) or "htons(53)" in line
    ] == []

    assert_same_rows(tmp_path / "out/store", store)
    vaeclip.score(store, model, tmp_path / "one-worker")
    np.testing.assert_allclose(
        table(tmp_path / "out/scores")["p_fake"], table(tmp_path / "one-worker")["p_fake"], atol=0.02
    )
    assert {"metrics.json", "report.html"} < set(os.listdir(tmp_path / "out")) and (tmp_path / "mlflow.db").exists()


@pytest.mark.parametrize(
    ("command", "how"), [("embed", signal.SIGINT), ("score", signal.SIGKILL), ("train", signal.SIGINT)]
)
def test_a_stopped_command_fails_and_continues_with_another_worker_count(
    tmp_path, corpus, encoder, store, model, command, how
):
    out, parts = tmp_path / "out", f"{CHECKPOINTS}/*.safetensors" if command == "train" else "**/part-*"
    source, settings = {
        "embed": (corpus, {"encoder": encoder, "shard_size": 2}),
        "score": (corpus, {"model": model, "shard_size": 2}),
        "train": (store, {"folds": 3}),
    }[command]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with subprocess.Popen([*VAECLIP, command, source, "--out", out, "--workers=1", *flags]) as process:
        wait_for(lambda: len(list(out.glob(parts))) >= 3, process)
        process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGINT else -9)
    with pytest.raises(vaeclip.VaeclipError, match="unfinished"):
        open_output(str(out), {"embed": StoreManifest, "score": ScoresManifest, "train": ModelManifest}[command])
    kept = {path: path.stat().st_mtime_ns for path in sorted(out.glob("**/part-*"))[:2]}

    for folder in (out, tmp_path / "undisturbed"):
        getattr(vaeclip, command)(source, out=folder, workers=0, **settings)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    if command == "train":
        resumed, whole = (vaeclip.Detector.load(folder).card for folder in (out, tmp_path / "undisturbed"))
        assert resumed.validation == pytest.approx(whole.validation, abs=1e-3)
    else:
        assert_same_rows(out, tmp_path / "undisturbed")


def test_ctrl_c_ends_a_command_even_if_a_library_swallows_it():
    program = """
import os, signal, time
from vaeclip.runtime.capture import capture_logs
with capture_logs("test"):
    try:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(600)
    except BaseException:
        pass
    time.sleep(600)
"""
    done = subprocess.run([VAECLIP[0], "-c", program], capture_output=True, text=True, timeout=100)
    assert done.returncode == 130 and "Interrupted" in done.stderr


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    """The wheel's files come first on the path. Its dependencies are this environment's."""
    checkout = Path(__file__).parents[1]
    shutil.copytree(checkout / "vaeclip", tmp_path / "source/vaeclip")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(checkout / name, tmp_path / "source")
    subprocess.run(
        [VAECLIP[0], "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", tmp_path / "source"],
        check=True,
    )
    done = cli("demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stdout and "vaeclip run" in done.stdout
    assert json.loads((tmp_path / "vaeclip-demo/metrics.json").read_text())["auc"] > 0.85
