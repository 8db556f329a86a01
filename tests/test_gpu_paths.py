import subprocess
import sys

import numpy as np
import pytest
from world import make_pairs, table

import vaeclip

QUICK = {"folds": 1, "epochs": 2, "style_epochs": 1, "matcher_epochs": 1, "workers": 0}
PRESETS = ("default", "vae-clip", "robust-matching")
PROGRAM = f"""
import sys, vaeclip, pretend_gpu
corpus, store, pairs, encoder, text_encoder = sys.argv[1:]
jobs = [
    lambda: vaeclip.embed(corpus, "store", encoder=encoder, text_encoder=text_encoder, workers=0),
    *(lambda name=name: vaeclip.train(store, name, preset=name, **{QUICK}) for name in {PRESETS}),
    *(
        lambda n=n: vaeclip.finetune(pairs, f"layers-{{n}}", encoder=encoder, layers=n, matcher_epochs=1, workers=0)
        for n in (1, "all")
    ),
]
for job in jobs:
    pretend_gpu.calls.clear()
    job()
    assert pretend_gpu.calls["addmm"] + pretend_gpu.calls["linear"] > 10, "the job did not use the device"
"""


def test_the_gpu_paths_agree_with_the_cpu_on_a_pretended_device(tmp_path, corpus, store, encoder, text_encoder):
    pairs = make_pairs(tmp_path / "pairs", 60)
    arguments = [corpus, store, pairs, encoder, text_encoder]
    subprocess.run([sys.executable, "-c", PROGRAM, *arguments], cwd=tmp_path, check=True)
    for column in ("image_embedding", "text_embedding"):
        ours, wanted = (np.stack(table(folder)[column]).astype(float) for folder in (tmp_path / "store", store))
        assert (ours * wanted).sum(1).min() > 0.99
    for name in PRESETS:
        wanted = vaeclip.train(store, tmp_path / f"cpu-{name}", preset=name, **QUICK).card.validation
        assert vaeclip.Detector.load(tmp_path / name).card.validation == pytest.approx(wanted, abs=0.01)
    assert all((tmp_path / f"layers-{n}/model.safetensors").exists() for n in (1, "all"))
