"""Two jobs on one folder, and readers beside a job: on a local disk and on a real S3 server."""

import errno
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import duckdb
import fsspec
import pytest
from servers import answers, free_port, serving, wait_for
from world import assert_same_rows, make_corpus, table

import vaeclip
from vaeclip import VaeclipError, storage
from vaeclip.detector.scoring import PartScorer
from vaeclip.store import locks


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    port = free_port()
    with (
        serving("moto_server", "-H", "127.0.0.1", "-p", port, log=tmp_path_factory.mktemp("s3") / "log") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        wait_for(lambda: answers(port), server)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        files.mkdir("bucket")
        yield files
        files.clear_instance_cache()


@pytest.fixture(params=["disk", "s3", "disk without locks"])
def out(request, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.2)
    if request.param == "disk without locks":

        def flock(*_):
            raise OSError(errno.ENOSYS, "Function not implemented")

        monkeypatch.setattr(locks.fcntl, "flock", flock)
    if request.param != "s3":
        return str(tmp_path / "out")
    request.getfixturevalue("s3")
    return f"s3://bucket/{tmp_path.name}"


def test_a_second_job_is_refused_and_the_first_is_whole(out, store, model, other_model, monkeypatch):
    scoring, go_on, score = threading.Event(), threading.Event(), PartScorer.__call__
    monkeypatch.setattr(PartScorer, "__call__", lambda *given: (scoring.set(), go_on.wait(60), score(*given))[2])
    with ThreadPoolExecutor() as pool:
        first = pool.submit(vaeclip.score, store, model, out)
        assert scoring.wait(60)
        try:
            for second in (model, other_model):
                with pytest.raises(VaeclipError, match="Another job is writing"):
                    vaeclip.score(store, second, out, overwrite=True)
        finally:
            go_on.set()
        assert first.result()["posts"] == 400
    assert not any(storage.walk(f"{out}/_vaeclip_work"))
    assert vaeclip.score(store, other_model, out, overwrite=True)["posts"] == 400


def test_of_jobs_that_start_together_exactly_one_gets_the_folder(out):
    start, refusals = threading.Barrier(4), []

    def contend(_):
        start.wait()
        try:
            with locks.hold(out):
                return wait_for(lambda: len(refusals) == 3, seconds=60)
        except VaeclipError as error:
            refusals.append(error)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(map(bool, pool.map(contend, range(4)))) == [False, False, False, True]


HOLDER = """
import sys, time
from vaeclip.store.locks import hold
with hold(sys.argv[1]), hold(sys.argv[1] + "/inner"):
    print("held", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("out", ["disk", "s3"], indirect=True)
def test_a_killed_job_does_not_block_its_rerun(out, store, model, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", HOLDER, out], stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(VaeclipError, match="Another job is writing"):
                vaeclip.score(store, model, f"{out}/inner")
        finally:
            holder.kill()
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", 0.5)
    assert vaeclip.score(store, model, f"{out}/inner")["posts"] == 400
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", 3600)  # the job's other folders are not waited for again
    with locks.hold(out):
        pass


@pytest.mark.parametrize("out", ["s3"], indirect=True)
def test_a_job_that_has_lost_its_lease_publishes_nothing(out, s3, store, model, other_model, monkeypatch):
    vaeclip.score(store, model, out)
    before, score = s3.cat(f"{out}/_manifest.json"), PartScorer.__call__

    def stall(*given):
        with monkeypatch.context() as patch:
            patch.setattr(locks._Lease, "_renew", lambda self: None)
            time.sleep(0.3)
            s3.rm(s3.glob(f"{out}/_vaeclip_work/lock-*"))  # as another job does once the lease has expired
        return score(*given)

    monkeypatch.setattr(PartScorer, "__call__", stall)
    with pytest.raises(VaeclipError, match="took over"):
        vaeclip.score(store, other_model, out, overwrite=True)
    assert s3.cat(f"{out}/_manifest.json") == before


def test_an_object_store_is_read_again_only_if_a_file_has_changed(s3, tmp_path, encoder, monkeypatch):
    corpus, out, checked = make_corpus(tmp_path / "corpus", 20), "s3://bucket/stor[e]", []
    s3.pipe_file("bucket/store/_vaeclip_work/x", b"mine")  # the name above, read as a pattern, would match this
    vaeclip.embed(corpus, tmp_path / "store", encoder=encoder, shard_size=8)
    first = vaeclip.embed(corpus, out, encoder=encoder, shard_size=8)
    checksum = storage.file_checksum
    monkeypatch.setattr(storage, "file_checksum", lambda url: checked.append(url) or checksum(url))
    vaeclip.embed(corpus, out, encoder=encoder, shard_size=8)
    assert not [url for url in checked if "/part-" in url]
    s3.pipe_file(f"{out}/{first.parts[0]}", b"overwritten")
    for name in vaeclip.embed(corpus, out, encoder=encoder, shard_size=8).parts:
        storage.write(str(tmp_path / "copy" / name), s3.cat_file(f"{out}/{name}"))
    assert_same_rows(tmp_path / "copy", tmp_path / "store")
    assert s3.cat_file("bucket/store/_vaeclip_work/x") == b"mine"


@pytest.mark.parametrize("job", ["embed", "score"])
def test_a_reader_gets_the_old_posts_or_the_new_ones_or_an_error(tmp_path, encoder, model, monkeypatch, job):
    corpus, out, seen = make_corpus(tmp_path / "corpus", 40), tmp_path / "out", []
    settings = {"out": out, "shard_size": 8} | ({"encoder": encoder} if job == "embed" else {"model": model})
    getattr(vaeclip, job)(corpus, **settings)
    header, *rows = corpus.read_text().splitlines()
    corpus.write_text("\n".join([header, "new,red,images/0.png,real,1", *rows]))  # this renames every part

    def read_after(operation):
        def call(*given):
            operation(*given)
            try:
                seen.append(list(table(out)["id"]))
            except (OSError, ValueError):
                seen.append(None)
            # DuckDB looks into every subfolder.
            with suppress(duckdb.Error):
                assert duckdb.sql(f"select count(*) from '{out}/**/*.parquet'").fetchall() in ([(40,)], [(41,)])

        return call

    for name in ("write", "move", "remove_file"):
        monkeypatch.setattr(storage, name, read_after(getattr(storage, name, None)), raising=False)
    getattr(vaeclip, job)(corpus, **settings)
    old = [f"p{n}" for n in range(40)]
    assert seen[0] == old and seen[-1] == ["new", *old] and all(ids in (old, ["new", *old], None) for ids in seen)
