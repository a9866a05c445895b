"""Images for the book's figures, since the data sets' licences do not allow showing theirs."""

from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

import topk

FONTS = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSerif",
    "DejaVuSerif-BoldItalic",
    "DejaVuSansMono",
    "STIXGeneralBol",
    "STIXGeneralBolIta",
    "cmb10",
    "cmss10",
)


def draw_digit(value: int, font: str) -> Image.Image:
    """A printed digit in MNIST's form, in one of the fonts that matplotlib ships."""
    file = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / f"{font}.ttf"
    large = Image.new("L", (200, 200))
    face = ImageFont.truetype(file, 100)
    ImageDraw.Draw(large).text((50, 30), str(value), 255, face, stroke_width=2)
    return ImageOps.expand(ImageOps.pad(large.crop(large.getbbox()), (20, 20)), 4)


def write_digits(directory: Path) -> Path:
    """Every digit in every font, in a directory for each class."""
    for value in range(10):
        (directory / str(value)).mkdir(parents=True, exist_ok=True)
        for font in FONTS:
            draw_digit(value, font).save(directory / str(value) / f"{font}.png")
    return directory


def load_examples(shape: tuple[int, ...]) -> Tensor:
    """Three float images of this shape: digits for one channel, or else the bundled images."""
    if shape[0] == 1:
        digits = np.array([draw_digit(value, FONTS[1]) for value in (2, 5, 9)])
        return torch.from_numpy(digits)[:, None] / 255
    return topk.load_photos(prepare=lambda image: ImageOps.fit(image, (shape[2], shape[1]))) / 255
