"""A toy world for tests and benchmarks: pictures of two colours, captions that name them, and tiny encoders."""

import csv
import io
import os
import random
import string
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

COLOURS = {
    "red": (230, 20, 20),
    "green": (20, 200, 20),
    "blue": (20, 20, 230),
    "yellow": (240, 240, 20),
    "black": (10, 10, 10),
    "white": (245, 245, 245),
    "pink": (250, 120, 220),
    "cyan": (20, 230, 230),
}
WORDS = [
    "<pad>",
    "<unk>",
    "<s>",
    "</s>",
    "over",
    "hoax",
    *COLOURS,
    *(f"w{n}" for n in range(50)),
    *string.ascii_lowercase,
]
CLAIM_WORDS = 500
VAECLIP = [sys.executable, "-m", "vaeclip"]
QUICK = {"folds": 1, "epochs": 2, "style_epochs": 1, "matcher_epochs": 1}
CHECKPOINTS = "_vaeclip_work/*/checkpoints"  # under the output of a job that is running or was stopped


def picture(top, bottom, rng):
    """Blotches make each one a different image to a perceptual hash."""
    pixels = np.array([[COLOURS[top]] * 8] * 4 + [[COLOURS[bottom]] * 8] * 4)
    pixels = pixels + np.random.default_rng(rng.randrange(2**32)).integers(-60, 60, (8, 8, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((32, 32), Image.Resampling.NEAREST)


def caption(top, bottom, rng):
    return f"{top} over {bottom} w{rng.randrange(50)} {''.join(rng.choices(string.ascii_lowercase, k=5))}"


def make_corpus(folder, n, seed=0, edit=lambda number, post: post):
    """Half of the posts are fake: most of those name other colours, and the rest say hoax."""
    rng, folder = random.Random(seed), Path(folder)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    posts = []
    for number in range(n):
        shown, fake = rng.choices(list(COLOURS), k=2), number % 2 == 1
        picture(*shown, rng).save(folder / f"images/{number}.png")
        text = caption(*shown, rng)
        if fake:
            others = rng.choices([name for name in COLOURS if name not in shown], k=2)
            text = caption(*others, rng) if rng.random() < 0.7 else f"{text} HOAX"
        post = {"id": f"p{number}", "text": text, "image": f"images/{number}.png", "label": "fake" if fake else "real"}
        posts.append(edit(number, post | {"reposts": rng.randrange(1000)}))
    return write_csv(folder / "posts.csv", [post for post in posts if post])


def make_pairs(folder, n, shuffled=0.0, seed=0):
    """Unlabelled pairs with their own split. The first `shuffled` share, all in train, have wrong captions."""
    rng, folder = random.Random(seed), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    posts = []
    for number in range(n):
        shown = rng.choices(list(COLOURS), k=2)
        picture(*shown, rng).save(folder / f"{number}.png")
        named = rng.choices(list(COLOURS), k=2) if number < shuffled * n else shown
        split = "train" if number < 0.8 * n else "val" if number < 0.9 * n else "test"
        posts.append({"image": f"{number}.png", "caption": caption(*named, rng), "split": split})
    return write_csv(folder / "pairs.csv", posts)


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def tar(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def make_tar(path, n, seed=0):
    """A WebDataset shard."""
    rng, files = random.Random(seed), {}
    for number in range(n):
        shown = rng.choices(list(COLOURS), k=2)
        picture(*shown, rng).save(content := io.BytesIO(), "BMP")
        files |= {f"{seed}-{number}.bmp": content.getvalue(), f"{seed}-{number}.txt": caption(*shown, rng).encode()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar(files))
    return path


def make_encoder(folder, family="siglip", seed=0, taught=False, width=32):
    """`taught` trains it for a few seconds, until it matches the toy pictures with their captions."""
    import tokenizers
    import torch
    import transformers as hf

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    frame = "$A </s>" if family.startswith("siglip") else "<s> $A </s>"
    words.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("<s>", 2), ("</s>", 3)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")
    tower = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = tower | {
        "vocab_size": len(WORDS),
        "max_position_embeddings": 12,
        "pad_token_id": 0,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "initializer_range": 0.2,
    }
    vision = tower | {"patch_size": 8} | ({"num_patches": 16} if family == "siglip2" else {"image_size": 32})
    cropped = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    processor = {
        "siglip": lambda: hf.SiglipImageProcessorPil(size={"height": 32, "width": 32}, resample=2),
        "siglip2": lambda: hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16),
        "clip": lambda: hf.CLIPImageProcessorPil(**cropped),
        "chinese_clip": lambda: hf.ChineseCLIPImageProcessorPil(**cropped),
    }[family]()
    torch.manual_seed(seed)
    projection = {} if family.startswith("siglip") else {"projection_dim": 24}
    model = hf.AutoModel.from_config(
        hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, **projection)
    )
    with torch.no_grad():
        model.logit_scale.fill_(2.5)
        for name, values in model.named_parameters():  # biases start at zero, which would hide a mistake in them
            if name.endswith("bias") or "norm" in name:
                values.add_(0.05 * torch.randn_like(values))
    rng, optimizer = random.Random(seed), torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(150 if taught else 0):
        pairs = [rng.choices(list(COLOURS), k=2) for _ in range(48)]
        pixels = torch.from_numpy(np.stack([picture(*pair, rng) for pair in pairs])).permute(0, 3, 1, 2) / 127.5 - 1
        ids = tokenizer(
            [caption(*pair, rng) for pair in pairs], padding="max_length", max_length=12, return_tensors="pt"
        ).input_ids
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            model(input_ids=ids, pixel_values=pixels).logits_per_image, torch.arange(48)
        ).backward()
        optimizer.step()
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return str(folder)


def claim(number, language="w", extra=0):
    """Twelve words that no other number gives. In the language "x", the tiny text encoder reads them as the same."""
    words = random.Random(number).sample(range(CLAIM_WORDS), 12 + extra)
    return " ".join(spelling(word, language) for word in words)


def spelling(word, language):
    letters = string.ascii_lowercase[:13] if language == "w" else string.ascii_lowercase[13:]
    return "".join(random.Random(word).choices(letters, k=7))


def make_text_encoder(folder, family="xlm-roberta", seed=0):
    """Its random weights make it little more than a bag of words."""
    import tokenizers
    import torch
    import transformers as hf

    vocabulary = [*WORDS, *(spelling(word, language) for language in "wx" for word in range(CLAIM_WORDS))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(seed)
    model = hf.AutoModel.from_config(
        hf.AutoConfig.for_model(family, vocab_size=len(vocabulary), pad_token_id=0, **sizes)
    )
    with torch.no_grad():
        embeddings = model.get_input_embeddings().weight.mul_(10)
        embeddings[-CLAIM_WORDS:] = embeddings[-2 * CLAIM_WORDS : -CLAIM_WORDS]
        for name, values in model.named_parameters():
            if name.endswith("bias"):
                values.add_(0.01 * torch.randn_like(values))
    model.save_pretrained(folder)
    words.save(f"{folder}/tokenizer.json")
    return str(folder)


def unpack_released_outputs(folder):
    """Two toy stores, and six kinds of model with their scores and metrics. Release 0.2.0 wrote them all."""
    with tarfile.open(Path(__file__).with_name("format-1-variants.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return Path(folder)


def cli(*arguments, **options):
    return subprocess.run([*VAECLIP, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


def table(folder):
    return pd.read_parquet(folder)


def assert_same_rows(first, second):
    pd.testing.assert_frame_equal(table(first), table(second), check_exact=True)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def snapshot(folder):
    """Every file under a folder with its content, and every folder with None."""
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def zero_the_middle(path):
    """Damage as a disk does it: the size and the modification time stay."""
    before, content = path.stat(), bytearray(path.read_bytes())
    start, length = len(content) // 2, min(4096, len(content) // 4)
    content[start : start + length] = bytes(length) if any(content[start : start + length]) else b"\1" * length
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
