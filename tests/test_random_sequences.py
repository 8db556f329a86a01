"""Seeded sequences of jobs, refusals, kills and users' files, over one folder."""

import functools
import json
import random
import shutil
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import pandas as pd
import pytest
from world import QUICK, make_corpus, put, snapshot, table

import vaeclip
from vaeclip import VaeclipError, storage
from vaeclip.features import shards

HIDDEN_NAMES = ["_notes.txt", "_posts/a.txt", "_training/a.txt", "_training_notes.txt", ".tmp-a", "_part-1.parquet"]
VISIBLE_NAMES = ["part-1.docx", "part-00000.csv", "test/a.txt", "posts.parquet", "report.html", "sweep.json"]
KILL_WITHIN = {"embed": 30, "score": 30, "score corpus": 60, "audit": 25, "train": 22}  # about a job's changes


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes):
    """From then on no file can be changed, so that the job's own cleaning up does nothing, as after SIGKILL."""
    left, lock = [changes], threading.Lock()

    def mortal(operation):
        def call(*given):
            with lock:
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
            return operation(*given)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("write", "move", "remove_file", "remove_tree"):
            patch.setattr(storage, name, mortal(getattr(storage, name)))
        yield


@pytest.fixture(scope="module")
def world(tmp_path_factory, encoder, model, other_model):
    """Three states of one corpus, with what an undisturbed job makes of each."""
    folder = tmp_path_factory.mktemp("world")
    header, *rows = make_corpus(folder / "corpus", 64).read_text().splitlines()
    states = ["\n".join([header, *some]) for some in (rows[2:], rows, rows[::-1][:50])]
    for number, state in enumerate(states):
        vaeclip.embed(
            put(folder / "corpus/posts.csv", state), folder / f"store-{number}", encoder=encoder, shard_size=24
        )
        for which, each in enumerate((model, other_model)):
            vaeclip.score(folder / f"store-{number}", each, folder / f"scores-{number}-{which}")
    return folder, states


def jobs(world, encoder, models, out, rng):
    """For each kind of job: a call with random settings, and what its output must hold once it has succeeded."""
    folder, states = world
    state, which = rng.randrange(3), rng.randrange(2)
    corpus, store = put(folder / "corpus/posts.csv", states[state]), folder / f"store-{state}"
    replace = {"overwrite": rng.random() < 0.7}
    reading = replace | {"shard_size": 24, "allow_removals": rng.random() < 0.7}
    reading |= {"image_column": "reposts"} if rng.random() < 0.1 else {}
    queue = {"top": 3} if rng.random() < 0.4 else {}
    training = QUICK | replace | {"seed": which, "split": "random", "linear_paths": False}
    training |= {"fusion": "absent:Fusion"} if rng.random() < 0.1 else {}
    scores = folder / f"scores-{state}-{which}"
    return {
        "embed": (lambda: vaeclip.embed(corpus, out, encoder=encoder, **reading), store),
        "score": (lambda: vaeclip.score(store, models[which], out, **replace | queue), scores),
        "score corpus": (lambda: vaeclip.score(corpus, models[which], out, **reading | queue), scores),
        "audit": (lambda: vaeclip.audit(store, out, **replace), None),
        "train": (lambda: vaeclip.train(store, out, **training), None),
    }


def assert_reads_whole(out, world):
    """A complete output is one that some job would have left. Any other shows no post twice."""
    manifest = json.loads((out / "_manifest.json").read_text()) if (out / "_manifest.json").exists() else {}
    parts = sorted(out.glob("part-*-*-*.parquet")) + sorted(out.glob("pairs/part-*-*-*.parquet"))
    posts = pd.concat(map(table, parts), ignore_index=True) if parts else pd.DataFrame({"id": []})
    assert posts["id"].is_unique
    if not manifest.get("complete"):
        return
    assert all(storage.file_checksum(f"{out}/{name}") == checksum for name, checksum in manifest["files"].items())
    if manifest["kind"] == "model":
        assert vaeclip.Detector.load(out).card.seed == manifest["job"]["seed"]
    elif manifest["kind"] == "audit":
        assert any(list(table(out / "pairs")["id"]) == list(table(each)["id"]) for each in world[0].glob("store-*"))
    else:
        assert any(posts.equals(table(each)) for each in world[0].glob(f"{manifest['kind']}-*"))


@pytest.mark.parametrize(
    ("seed", "usual", "steps"),
    [(0, ["embed"], 40), (1, ["score", "score corpus"], 40), (2, ["audit"], 14), (3, ["train"], 14)],
)
def test_no_users_file_is_harmed_and_a_complete_output_reads_whole(
    tmp_path, world, encoder, model, other_model, monkeypatch, seed, usual, steps
):
    monkeypatch.setattr(shards, "Backbone", functools.partial(loaded_once, shards.Backbone, {}))
    rng, out, mine, edits, outcomes = random.Random(seed), tmp_path / "out", {}, [], Counter()
    for step in range(steps):
        has_output = (out / "_manifest.json").exists()
        # A folder with visible files cannot become a store, so those come only to outputs that tolerate them.
        name = rng.choice(
            HIDDEN_NAMES + VISIBLE_NAMES * (has_output and "parts" in (out / "_manifest.json").read_text())
        )
        name = rng.choice(VISIBLE_NAMES[:3]) if usual[0] in ("audit", "train") and rng.random() < 0.4 else name
        if rng.random() < 0.4 and not (out / name).exists():
            mine[name] = put(out / name, f"mine {step}").read_bytes()
        if (out / "_review_queue.csv").exists() and rng.random() < 0.3:
            content = (out / "_review_queue.csv").read_bytes()
            edits = [edit for edit in edits if edit != content] + [content + f"verdict {step}".encode()]
            put(out / "_review_queue.csv", edits[-1])

        kind = rng.choice(list(KILL_WITHIN) if has_output and rng.random() < 0.15 else usual)
        job, expected = jobs(world, encoder, (model, other_model), out, rng)[kind]
        before, outcome = snapshot(out), "killed"
        try:
            with killed_after(rng.randrange(KILL_WITHIN[kind]) if rng.random() < 0.5 else 10**9):
                job()
                outcome = "done"
        except VaeclipError:
            outcome = "refused"
        outcomes[outcome] += 1

        after = snapshot(out)
        assert {name: after.get(name) for name in mine} == mine and set(edits) <= set(after.values())
        assert_reads_whole(out, world)
        if outcome == "refused" and not any("_vaeclip_work" in name for name in before):
            assert after == before
        if outcome == "done":
            assert json.loads(after["_manifest.json"])["complete"] and "_vaeclip_work" not in after
            assert expected is None or pd.concat(
                map(table, sorted(out.glob("part-*.parquet"))), ignore_index=True
            ).equals(table(expected))
    assert min(outcomes[outcome] for outcome in ("done", "killed", "refused")) > 0, outcomes


def loaded_once(build, loaded, checkpoint, *settings):
    """Loading even the tiny encoder takes longer than the rest of a job."""
    if not loaded:
        loaded["backbone"] = build(checkpoint, *settings)
    return loaded["backbone"]


def test_a_replacement_killed_at_any_moment_is_completed_by_the_same_command(tmp_path, world, model, other_model):
    folder, out = world[0], tmp_path / "out"
    for changes in range(100):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(folder / "scores-0-0", out)
        survived = False
        with killed_after(changes):
            survived = vaeclip.score(folder / "store-2", other_model, out, overwrite=True)
        assert_reads_whole(out, world)
        vaeclip.score(folder / "store-2", other_model, out, overwrite=True)
        assert snapshot(out) == snapshot(folder / "scores-2-1")
        if survived:
            break
    assert 10 < changes < 99
