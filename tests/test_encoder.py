import io
import os
import random
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize
from world import COLOURS, make_encoder, picture

from vaeclip import VaeclipError
from vaeclip.features import fast_model
from vaeclip.features.backbone import Backbone
from vaeclip.features.checkpoint import IMAGE_TEXT, find_checkpoint
from vaeclip.features.decode import UnusableImage, decode
from vaeclip.features.fast_model import cpu_precisions
from vaeclip.features.graph import polynomial_gelu
from vaeclip.features.post_encoder import MAX_TEXT_CHARACTERS, DecodedPost, PostEncoder
from vaeclip.settings import DEFAULT_ENCODER

PRECISIONS = cpu_precisions(dict(torch.cpu.get_capabilities()))
HALVES = Image.fromarray(np.array([[(200, 30, 30)] * 32 + [(255, 255, 255)] * 32] * 48, dtype=np.uint8))


def saved(image, form, **options):
    image.save(content := io.BytesIO(), form, **options)
    return content.getvalue()


def reference(folder, images, texts, length):
    """What transformers gives in fp32, with none of our code."""
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    siglip = model.config.model_type.startswith("siglip")
    ids = tokenizer(
        [text.lower() if siglip else text for text in texts],
        padding="max_length",
        padding_side="right",
        max_length=length,
        return_tensors="pt",
        return_attention_mask=not siglip,
    )
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        return [
            normalize(found.pooler_output).numpy()
            for found in (model.get_image_features(**pixels), model.get_text_features(**ids))
        ]


def embedded(encode, contents, texts):
    columns = encode(
        [DecodedPost.of(text, [encode.backbone.preprocessor(content)]) for content, text in zip(contents, texts)]
    )
    return [np.array(columns[name].to_pylist()) for name in ("image_embedding", "text_embedding")]


@pytest.mark.parametrize("precision", [*PRECISIONS, *["int8 on plain AVX2"] * ("int8" in PRECISIONS)])
@pytest.mark.parametrize("family", IMAGE_TEXT.families)
def test_every_family_matches_transformers(tmp_path, monkeypatch, family, precision):
    if precision not in PRECISIONS:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
        precision = "int8"
    folder, rng = make_encoder(tmp_path, family), random.Random(0)
    images = [
        picture(top, "blue", rng).resize(size)
        for top, size in zip(COLOURS, ((32, 32), (90, 41), (20, 70), (2100, 2100), (33, 500)))
    ]
    texts = ["red over", "GREEN w1", "w2", "cyan pink", "black"]
    ours = embedded(
        PostEncoder(Backbone(find_checkpoint(folder), precision, threads=2)),
        [saved(image, "PNG") for image in images],
        texts,
    )
    for found, wanted in zip(ours, reference(folder, images, texts, 12)):
        assert np.abs(found - wanted).max() < (0.003 if precision == "fp32" else 0.03)
        assert np.abs(wanted - np.roll(wanted, 1, 0)).max() > 0.06, (
            "the inputs must be told apart for this to mean anything"
        )


def test_the_real_encoder_meets_the_fidelity_bar():
    checkpoint = find_checkpoint(DEFAULT_ENCODER)
    photos = [
        Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        for name in ("camera", "coins", "retina", "hubble_deep_field", "page", "grass")
    ]
    contents = [saved(photo, "JPEG", quality=90) for photo in photos]
    texts = ["A Man With A CAMERA", "旧硬币", "#eye scan https://t.co/x", "Galaxien, weit weg", "a page 📄", "grass"]
    encode = PostEncoder(Backbone(checkpoint, threads=2))
    assert encode.backbone.precision == PRECISIONS[0]
    wanted = reference(checkpoint.folder, [Image.open(io.BytesIO(content)) for content in contents], texts, 64)
    ours = embedded(encode, contents, texts)
    for found, exact in zip(ours, wanted):
        cosines = (found * exact).sum(1)
        assert cosines.mean() >= 0.998 and cosines.min() >= 0.99
    encode.cache.clear()
    for found, alone in zip(ours, embedded(encode, contents[4:5], texts[4:5])):
        np.testing.assert_allclose(found[4], alone[0], atol=1e-4, err_msg="a post's embedding depends on its batch")


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_the_polynomial_follows_gelu_however_large_its_input(form):
    import openvino  # after vaeclip, which switches its telemetry off

    values = torch.cat([torch.linspace(-6, 6, 1201), torch.tensor([-300.0, -40, 40, 300])])
    source = openvino.opset13.parameter([len(values)], np.float32)
    graph = openvino.Model([polynomial_gelu(source)], [source])
    found = openvino.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(values.numpy())[0]
    np.testing.assert_allclose(found, torch.nn.functional.gelu(values, approximate=form), atol=1e-3)


def test_a_precision_that_misses_the_bar_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_model, "FIDELITY_MEAN", 1 - 1e-6)
    assert Backbone(find_checkpoint(make_encoder(tmp_path, seed=5))).precision == "fp32"


def test_precision_follows_the_instructions_of_the_cpu():
    assert cpu_precisions({"neon": True}) == ["fp32"]
    assert cpu_precisions({"avx2": True}) == ["int8", "fp32"]
    assert cpu_precisions({"avx2": True, "avx512_bf16": True}) == ["int8", "bf16", "fp32"]


LARGEST_PRODUCTS = """
import vaeclip, numpy as np, openvino as ov
from vaeclip.features.graph import _int8_linear
weight = np.random.default_rng(0).choice(np.float32([-1, 1, 1, 1]), (32, 64))
for dot_products in (False, True):
    source = ov.opset13.parameter([2, 8, 64], np.float32)
    graph = ov.Model([_int8_linear(source, weight, np.zeros(32), dot_products, rotate=False)], [source])
    found = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(np.ones((2, 8, 64), np.float32))[0]
    print(np.abs(found / weight.sum(1) - 1).max())
"""


@pytest.mark.skipif("int8" not in PRECISIONS, reason="needs AVX2")
def test_int8_sums_do_not_saturate_on_plain_avx2():
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    ours, unguarded = subprocess.check_output([sys.executable, "-c", LARGEST_PRODUCTS], env=limited).split()
    assert float(ours) < 0.01 and float(unguarded) > 0.2


def test_long_texts_and_several_images_are_pooled_and_repeats_encoded_once(encoder, monkeypatch):
    encode, calls, run = PostEncoder(Backbone(find_checkpoint(encoder), "fp32")), [], Backbone.__call__
    monkeypatch.setattr(Backbone, "__call__", lambda self, items: calls.extend(items) or run(self, items))
    first, rest = "red " * 11, "blue over w1"
    a, b = (encode.backbone.preprocessor(picture(name, name, random.Random(0))) for name in ("red", "blue"))
    columns = encode(
        [
            DecodedPost.of(first, [a]),
            DecodedPost.of(rest, [b]),
            DecodedPost.of(first + rest, [a, b]),
            DecodedPost.of(rest, [a]),
        ]
    )
    images, texts = (torch.tensor(columns[name].to_pylist()) for name in ("image_embedding", "text_embedding"))
    torch.testing.assert_close(texts[2], normalize(11 * texts[0] + 3 * texts[1], dim=0), atol=2e-3, rtol=0)
    torch.testing.assert_close(images[2], normalize(images[0] + images[1], dim=0), atol=2e-3, rtol=0)
    assert len(calls) == 2 + 4


def test_status_says_what_a_post_lacks():
    assert DecodedPost.of(None, []).status == "no_image,no_text"
    assert DecodedPost.of("x" * (MAX_TEXT_CHARACTERS + 1), ["image_missing"]) == DecodedPost(
        None, [], "image_missing,text_too_long"
    )


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(HALVES.rotate(90, expand=True), "JPEG", exif=exif, quality=95)


def transparent():
    pixels = np.array(HALVES.convert("RGBA"))
    pixels[:, 32:] = 0
    return Image.fromarray(pixels)


LOOKS_LIKE_HALVES = {
    "exif": rotated,
    "alpha": lambda: saved(transparent(), "PNG"),
    "palette": lambda: saved(transparent().quantize(), "PNG"),
    "cmyk": lambda: saved(HALVES.convert("CMYK"), "JPEG", quality=95),
    "animated": lambda: saved(HALVES, "GIF", save_all=True, append_images=[HALVES.rotate(180)]),
    **{form: lambda form=form: saved(HALVES, form, quality=95) for form in ("WEBP", "AVIF", "HEIF")},
    **{form: lambda form=form: saved(HALVES, form) for form in ("BMP", "TIFF")},
}


@pytest.mark.parametrize("name", LOOKS_LIKE_HALVES)
def test_an_image_decodes_as_a_person_sees_it(name):
    assert np.abs(np.array(decode(LOOKS_LIKE_HALVES[name](), 224), int) - np.array(HALVES)).mean() < 4


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = Image.fromarray(np.full((8, 8), 0x8000, dtype=np.uint16))
    assert decode(saved(grey, "PNG"), 224).getpixel((0, 0)) == (128, 128, 128)


def test_a_very_tall_screenshot_is_read():
    assert decode(saved(HALVES.resize((600, 40_000)), "PNG"), 224).size == (300, 20_000)


def bomb():
    content = saved(HALVES, "PNG")
    header = b"IHDR" + struct.pack(">II", 13_000, 13_000) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (lambda: b"", "image_unreadable"),
        (lambda: b"<html>403</html>", "image_unreadable"),
        (lambda: saved(Image.fromarray(skimage.data.coffee()), "JPEG")[:9000], "image_unreadable"),
        (lambda: saved(HALVES, "EPS"), "image_unreadable"),
        (bomb, "image_too_large"),
        (lambda: bytes(100 * 2**20 + 1), "image_too_large"),
    ],
)
def test_an_unusable_image_gives_a_status(content, status):
    with pytest.raises(UnusableImage, match=status):
        decode(content(), 224)


def test_an_encoder_is_known_by_its_weights(encoder, tmp_path):
    weights = find_checkpoint(encoder).weights
    assert find_checkpoint(str(shutil.copytree(encoder, tmp_path / "moved")), weights).weights == weights
    with pytest.raises(VaeclipError, match="other weights"):
        find_checkpoint(make_encoder(tmp_path / "other", seed=1), weights)
    with pytest.raises(VaeclipError, match="neither a folder"):
        find_checkpoint(str(tmp_path / "absent"))
