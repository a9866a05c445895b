"""Decoding an image file to the 8-bit sRGB pixels that a viewer shows."""

from functools import lru_cache
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
MAX_ASPECT_RATIO = 100  # Beyond it, resizing the short side would exhaust memory.


def decode_image(source: Path | bytes) -> Image.Image:
    """Return `source` in RGB: upright, converted to sRGB, and white where it is transparent."""
    file = BytesIO(source) if isinstance(source, bytes) else source
    image: Image.Image
    with Image.open(file, formats=FORMATS) as image:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"more than {MAX_ASPECT_RATIO} times as long as it is wide")
        if "transparency" in image.info and any(tile.args == "RGB;16B" for tile in image.tile):
            # Pillow keeps 8 bits of each sample, too few to compare with the key.
            raise ValueError("a transparent colour key in 16-bit RGB: save it as RGBA")
        ImageOps.exif_transpose(image, in_place=True)  # This also loads the pixels.
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = _reduce_bit_depth(image)
    if image.mode in ("I", "F"):
        raise ValueError("signed or 32-bit values have no fixed range: save it with 8 or 16 bits")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image.info.pop("transparency", None)
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if profile and (transform := _build_transform(profile, mode)):
        image = transform.apply(image.convert(mode))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """Scale 12-bit or 16-bit grey samples to 8 bits. `Image.convert` would clip them to white."""
    tags, samples = getattr(image, "tag_v2", {}), np.array(image)
    levels = (samples * (255 / (2 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1))).round()
    if tags.get(PHOTOMETRIC_INTERPRETATION) == 0:  # WhiteIsZero
        levels = 255 - levels
    levels[samples == image.info.get("transparency", -1)] = 255
    return Image.fromarray(levels.astype(np.uint8))


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a damaged profile or one of another colour space, which viewers ignore."""
    srgb = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.buildTransform(BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
