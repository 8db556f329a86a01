"""Models, encoders and files that are broken or made to do harm."""

import json
import shutil
import struct
import subprocess
import sys
import zlib

import pandas as pd
import pyarrow as pa
import pytest
import transformers
from world import QUICK, make_corpus, make_encoder, put, snapshot, tar, write_csv

import vaeclip
from vaeclip import VaeclipError
from vaeclip.corpus.posts import read_posts
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.corpus.sources import find_sources
from vaeclip.features.decode import UnusableImage, decode
from vaeclip.model.fusion import Fusion

HELPER = """
import pathlib
from vaeclip.model.fusion import AttentionFusion as X
pathlib.Path(__file__).with_name("ran").touch()
"""


def test_a_model_imports_only_a_fusion_that_the_user_allows(tmp_path, store, model, monkeypatch):
    shared, fusion = shutil.copytree(model, tmp_path / "shared_model"), "shared_model.helper:X"
    put(shared / "helper.py", HELPER)
    card, manifest = (json.loads((shared / name).read_text()) for name in ("model.json", "_manifest.json"))
    card["settings"]["fusion"] = fusion
    put(shared / "model.json", json.dumps(card))
    put(shared / "_manifest.json", json.dumps(manifest | {"files": {}}))  # its author can forge the checksums too
    monkeypatch.syspath_prepend(tmp_path)
    for load in (
        lambda: vaeclip.Detector.load(shared),
        lambda: vaeclip.Detector.load(shared, allow_fusion="shared_model.helper:Y"),
        lambda: vaeclip.score(store, shared, tmp_path / "scores"),
        lambda: vaeclip.evaluate(store, model, tmp_path / "evaluation", against=shared),
    ):
        with pytest.raises(VaeclipError, match=f"--allow-fusion {fusion}"):
            load()
    assert not (shared / "ran").exists()
    assert vaeclip.score(store, shared, tmp_path / "scores", allow_fusion=fusion)["posts"] == 400
    assert (shared / "ran").exists() and vaeclip.Detector.load(shared).classes  # it is imported now
    del sys.modules["shared_model.helper"]
    monkeypatch.setenv("VAECLIP_ALLOW_FUSION", f"other:Y,{fusion}")
    assert vaeclip.Detector.load(shared).classes
    del sys.modules["shared_model.helper"], sys.modules["shared_model"]


@pytest.mark.parametrize("module", ["__main__", "made_in_a_notebook"])
def test_a_fusion_that_could_not_be_imported_again_is_refused(tmp_path, store, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, sys.modules.get(module, type(sys)(module)))
    monkeypatch.setattr(sys.modules[module], "G", type("G", (Fusion,), {}), raising=False)
    with pytest.raises(VaeclipError, match="could never be loaded"):
        vaeclip.train(store, tmp_path / "model", fusion=f"{module}:G", **QUICK)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("fault", ["no tokenizer", "empty tokenizer", "classifier"])
def test_an_incomplete_encoder_is_refused(tmp_path, encoder, fault):
    folder, corpus = tmp_path / "encoder", make_corpus(tmp_path / "corpus", 2)
    make_encoder(folder, "clip")
    if fault == "classifier":
        transformers.CLIPForImageClassification(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    else:
        for file in folder.glob("tokenizer*"):
            file.unlink()
    if fault == "empty tokenizer":
        transformers.CLIPTokenizer().save_pretrained(folder)
    with pytest.raises(VaeclipError, match="missing .* weights" if fault == "classifier" else "tokenizer"):
        vaeclip.embed(corpus, tmp_path / "store", encoder=folder)
    assert not list(tmp_path.glob("store/part-*"))
    assert vaeclip.embed(corpus, tmp_path / "store", encoder=encoder).rows == 2  # with no need to overwrite


def test_predict_takes_a_table_and_refuses_what_is_not_posts(model, corpus):
    detector, posts = vaeclip.Detector.load(model), pd.read_csv(corpus)[5:8]
    posts["image"] = [str(corpus.parent / name) for name in posts["image"]]
    expected = detector.predict(list(posts["text"]), list(posts["image"]))
    pd.testing.assert_frame_equal(
        detector.predict(posts.rename(columns={"text": "Caption"})), expected.set_axis([5, 6, 7])
    )
    pd.testing.assert_frame_equal(detector.predict(pa.table(posts)), expected)
    assert list(detector.predict(pa.array(["red", None]))["status"]) == ["no_image", "no_image,no_text"]
    for given in (
        posts.to_dict("list"),
        posts.to_dict("records"),
        posts.to_numpy(),
        {"red"},
        [b"red"],
        7,
        posts[["id"]],
    ):
        with pytest.raises(VaeclipError, match="DataFrame of posts|needs a column"):
            detector.predict(given)
    for texts, images in ((posts, posts["image"]), (posts["text"], posts[["image"]])):
        with pytest.raises(VaeclipError):
            detector.predict(texts, images)


def blank_png(width, height, colour=0, rows=None):
    """With `rows`, only that many are there, which is enough for a file that must be refused by its header."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, 0)
    pixels = zlib.compress(bytes((1 + width * {0: 1, 6: 4}[colour]) * (height if rows is None else rows)), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(140_000_000, 1), (1, 140_000_000), (12_200, 12_200)])
def test_an_image_that_would_exhaust_memory_is_refused_by_its_header(size):
    with pytest.raises(UnusableImage, match="image_too_large"):
        decode(blank_png(*size, rows=0), 224)


LARGEST_IMAGES = """
import sys
from concurrent.futures import ThreadPoolExecutor
from vaeclip.features.decode import decode
content = sys.stdin.buffer.read()
print(*{image.width for image in ThreadPoolExecutor(4).map(lambda _: decode(content, 672), range(4))})
print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_several_of_the_largest_images_take_the_memory_of_one():
    done = subprocess.run([sys.executable, "-c", LARGEST_IMAGES], input=blank_png(7200, 7200, 6), capture_output=True)
    width, kilobytes = map(int, done.stdout.split())
    assert width == 720 and kilobytes < 800_000


NESTED = "[" * 1200 + "]" * 1200
OVERSIZED = {
    "quoted.tsv": (lambda: 'id\ttext\n1\t"' + "x" * 60_000_000 + '"\n', "line 2 is too long"),
    "first-rows.csv": (lambda: "id,text\n1," + "x" * 70_000_000 + "\n", "line 2 is too long"),
    "later-rows.csv": (lambda: "id,text\n" + "1,a\n" * 40 + "1," + "x" * 17_000_000, "line 42 is too long"),
    "many-lines.csv": (lambda: 'id,text\n1,"' + ("x" * 999 + "\n") * 17_000 + '"\n', "line 2: field larger"),
    "line.jsonl": (lambda: json.dumps({"text": "x" * 17_000_000}), "line 1 is too long"),
    "item.json": (lambda: json.dumps([{"text": "x" * 40_000_000}]), "line 1 is too long"),
    "caption.tar": (lambda: tar({"0.txt": b"x" * 17_000_000}), "0.txt is too long"),
    "nested.jsonl": (lambda: f'{{"text": {NESTED}}}', "line 1 holds JSON that is nested too deeply"),
    "nested.json": (lambda: f'[{{"text": "a", "more": {NESTED}}}]', "nested too deeply"),
    "nested.tar": (lambda: tar({"0.json": NESTED.encode()}), "nested too deeply"),
    "nested.csv": (lambda: f'text,image\na,"[""a"",{NESTED},""b""]"\n', "nested too deeply"),
    "wide.csv": (lambda: "text," + ",".join(map(str, range(100_000))) + "\n", "over 2,500 columns"),
    "wide.jsonl": (lambda: "\n".join(f'{{"text": "a", "k{n}": 1}}' for n in range(3000)), "over 2,500 columns"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_input_past_a_limit_gets_a_named_refusal(tmp_path, name):
    content, cause = OVERSIZED[name]
    with pytest.raises(VaeclipError, match=f"{name}.*{cause}"):
        list(read_posts(*find_sources(str(put(tmp_path / name, content()))), CorpusSettings())[1])


def test_input_just_within_the_limits_is_read(tmp_path):
    header = ["text", "image", *(f"c{n}" for n in range(2498))]
    row = ['"' + 'x""' * 4_000_000 + '"', "a" + " " * 1_000_000 + "b", *["1"] * 2498]
    path = put(tmp_path / "a.tsv", "\t".join(header) + "\n" + "\t".join(row) + "\n")
    carried, (post,) = read_posts(*find_sources(str(path)), CorpusSettings())
    assert len(carried) == 2498 and post["text"] == 'x"' * 4_000_000 and len(post["missing_images"]) == 1


def test_escape_sequences_never_reach_the_terminal(tmp_path, store, capsys):
    attack = "\x1b]0;title\x07\x9b2j\rx"
    labels = write_csv(
        tmp_path / "labels.csv",
        [{"id": f"p{n}", "label": attack} for n in range(1, 400, 2)] + [{"id": attack, "label": "real"}],
    )
    vaeclip.train(store, tmp_path / "model", labels=labels, **QUICK)
    vaeclip.score(store, tmp_path / "model", tmp_path / "old")
    vaeclip.score(store, tmp_path / "model", tmp_path / "new", compare=tmp_path / "old")
    said = capsys.readouterr().out + str(VaeclipError(attack))
    assert said.count("\\x1b]0;title") >= 5 and not set("\x1b\x07\x9b\r") & set(said)
