"""Ways in which people edit a photo before they post it again, and pictures that only look like copies."""

import io
import random
import textwrap
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

FONTS = Path(matplotlib.get_data_path(), "fonts/ttf")
WORDS = (
    "breaking shocking truth they never told you about the storm flood police city share before deleted look what "
    "happened today when my friend found this on her street officials deny everything nobody is talking wake up people"
)


def phrase(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=words)).capitalize()


def write(image: Image.Image, place: tuple, text: str, size: float, bold: bool = False, **style: object) -> None:
    font = ImageFont.truetype(FONTS / f"DejaVuSans{'-Bold' * bold}.ttf", max(8, int(size)))
    ImageDraw.Draw(image).multiline_text(place, text, font=font, **style)


def jpeg(image: Image.Image, quality: int = 85) -> bytes:
    image.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()


def scaled(image: Image.Image, x: float, y: float | None = None) -> Image.Image:
    return image.resize((max(1, int(image.width * x)), max(1, int(image.height * (y or x)))))


def recompressed(image, rng):
    return Image.open(io.BytesIO(jpeg(scaled(image, rng.uniform(0.5, 0.8)), rng.randint(20, 40))))


def cropped(image, rng, least=0.65, most=0.85):
    width, height = (length * rng.uniform(least, most) for length in image.size)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def tilted(image, rng):
    return image.rotate(rng.choice([-1, 1]) * rng.uniform(4, 12), Image.Resampling.BICUBIC, expand=rng.random() < 0.5)


def caption_bar(image, rng):
    bar = image.width // 4
    framed = ImageOps.expand(image, (0, bar, 0, 0), "white")
    write(framed, (bar // 8, bar // 6), f"{phrase(rng, 4)}\n{phrase(rng, 4)}", bar / 4.5, fill="black")
    return framed


def text_over_it(image, rng):
    image, size = image.copy(), image.width / 12
    style = {"bold": True, "fill": "white", "stroke_fill": "black", "stroke_width": max(1, int(size / 14))}
    write(image, (image.width / 2, image.height * 0.03), phrase(rng, 3).upper(), size, anchor="ma", **style)
    write(image, (image.width / 2, image.height * 0.97), phrase(rng, 3).upper(), size, anchor="md", **style)
    return image


def screenshot(image, rng, dark=None):
    """A phone's screen with one post, which may have no image."""
    paper, ink = ("#15202b", "white") if (rng.random() < 0.5 if dark is None else dark) else ("white", "black")
    screen = Image.new("RGB", (720, 1280 if image else 640), paper)
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, 720, 90), "#1d9bf0")
    write(screen, (24, 24), "←   Post                            9:41  LTE", 32, bold=True, fill="white")
    draw.ellipse((24, 115, 104, 195), "#e0245e")
    write(screen, (124, 118), "Daily Witness\n@dailywitness · Follow", 28, fill=ink)
    write(screen, (24, 220), textwrap.fill(phrase(rng, rng.randint(6, 18)), 40), 30, fill=ink)
    if image:
        screen.paste(ImageOps.contain(image, (672, 740)), (24, 380))
    write(
        screen, (24, screen.height - 130), "10:02 AM · Web App\n\nReply     Repost     Like     Share", 28, fill="grey"
    )
    return screen


def sticker(image, rng):
    image, side = image.copy(), min(image.size) * 0.35
    left, top = rng.uniform(0, image.width - side), rng.uniform(0, image.height - side)
    ImageDraw.Draw(image).ellipse((left, top, left + side, top + side), "gold", "red", int(side / 10))
    write(image, (left + side / 2, top + side / 2), "WOW", side / 4, bold=True, fill="black", anchor="mm")
    return image


def filtered(image, rng):
    for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhance(image).enhance(rng.uniform(0.6, 1.5))
    return image


def in_a_border(image, rng):
    """As a tall video shows a wide photo: on a blurred and enlarged copy of itself."""
    frame = ImageOps.fit(image, (540, 960)).filter(ImageFilter.GaussianBlur(25))
    inner = ImageOps.contain(image, (500, 800))
    frame.paste(inner, ((540 - inner.width) // 2, (960 - inner.height) // 2))
    return frame


EDITS = {
    "recompressed": recompressed,
    "cropped": cropped,
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "grey": lambda image, rng: image.convert("L"),
    "tilted": tilted,
    "caption bar": caption_bar,
    "text over it": text_over_it,
    "screenshot": screenshot,
    "stretched": lambda image, rng: scaled(image, *rng.sample([1, rng.uniform(0.65, 0.85)], 2)),
    "sticker": sticker,
    "colour filter": filtered,
    "blurred border": in_a_border,
    "mirrored, cropped and recompressed": lambda image, rng: recompressed(cropped(ImageOps.mirror(image), rng), rng),
}
# Each gives two pictures that are not the same post, from two different photos.
LOOK_ALIKES = {
    "screenshots of two texts": lambda photos, rng: [screenshot(None, rng, dark) for dark in [rng.random() < 0.5] * 2],
    "screenshots of two photos": lambda photos, rng: [screenshot(photo, rng, False) for photo in photos],
    "screenshots of two texts on one photo": lambda photos, rng: [screenshot(photos[0], rng, False) for _ in photos],
    "memes with text over one template": lambda photos, rng: [text_over_it(photos[0], rng) for _ in photos],
    "memes with a bar over one template": lambda photos, rng: [caption_bar(photos[0], rng) for _ in photos],
}
