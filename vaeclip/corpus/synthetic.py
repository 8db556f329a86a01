"""The demo's corpus: the freely licensed photos in scikit-image, with posts made from templates."""

import csv
import io
import random

import skimage.data
from PIL import Image

from vaeclip import storage

# All are public domain or CC0, according to scikit-image's notes on them.
SUBJECTS = {
    "astronaut": ["an astronaut", "a space suit", "a NASA portrait"],
    "brick": ["a brick wall", "old bricks", "brickwork"],
    "camera": ["a cameraman", "a man and tripod", "a photographer"],
    "cell": ["a single cell", "a microscope view", "a glowing cell"],
    "chelsea": ["a tabby cat", "our cat", "a cat's face"],
    "clock": ["a blurry clock", "a wall clock", "a clock in motion"],
    "coffee": ["a cup of coffee", "an espresso", "a cup and saucer"],
    "coins": ["old coins", "Greek coins", "rows of coins"],
    "grass": ["grass", "a lawn", "dry grass"],
    "gravel": ["gravel", "small stones", "pebbles"],
    "horse": ["a horse", "a horse outline", "a horse shape"],
    "hubble_deep_field": ["galaxies", "deep space", "a Hubble view"],
    "retina": ["a retina", "an eye scan", "the back of an eye"],
    "rocket": ["a rocket", "a launch pad", "a rocket at dusk"],
    "text": ["handwriting", "maths notes", "formulas"],
}
_DECOYS = ["flood", "shark", "riot", "ghost", "fire", "tank", "whale", "storm", "crash", "crowd", "wolf", "yacht"]
_CALM = ["{}", "see: {}", "{}.", "here, {}"]
_BREATHLESS = ["WOW {}!!", "{}?!", "BANNED {}!", "OMG {}"]
_POSTS_A_PHOTO = 12


def write_demo_corpus(folder: str) -> str:
    """A fake post names something else, or is breathless, or both. A few real ones are breathless too."""
    rng, table = random.Random(0), io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["id", "text", "image", "label", "split"])
    for place, (name, subjects) in enumerate(SUBJECTS.items()):
        image = f"images/{name}.jpg"
        if not storage.info(f"{folder}/{image}"):  # a new time stamp would have it embedded again
            Image.fromarray(getattr(skimage.data, name)()).convert("RGB").save(jpeg := io.BytesIO(), "JPEG")
            storage.write(f"{folder}/{image}", jpeg.getvalue())
        for number in range(_POSTS_A_PHOTO):
            fake = number % 2 == 1
            mismatched = fake and rng.random() < 0.7
            breathless = (fake and not mismatched) or rng.random() < (0.5 if fake else 0.08)
            shown = f"a {rng.choice(_DECOYS)}" if mismatched else rng.choice(subjects)
            text = f"{rng.choice(_BREATHLESS if breathless else _CALM).format(shown)} #{rng.randrange(1000)}"
            writer.writerow(
                [f"{name}-{number}", text, image, "fake" if fake else "real", "train" if place % 3 else "test"]
            )
    if not storage.info(f"{folder}/posts.csv"):  # one that is there may have been edited
        storage.write(f"{folder}/posts.csv", table.getvalue().encode())
    return f"{folder}/posts.csv"
