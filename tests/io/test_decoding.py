"""Image files decode to the pixels that a viewer shows, or are refused with the cause."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from topk.io.decoding import FORMATS, decode_image
from topk.io.images import SAMPLES

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def image():
    return Image.open(SAMPLES / "cat.jpg").resize((30, 20))


def encode_image(image, format_name="png", **options):
    buffer = BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def decode_first_row(encoded):
    """Return the red channel of the first row."""
    return np.array(decode_image(encoded))[0, :, 0].tolist()


def build_png(width, bit_depth, colour_type, row, colour_key):
    chunks = [
        b"IHDR" + struct.pack(">2I2B3x", width, 1, bit_depth, colour_type),
        b"tRNS" + struct.pack(f">{len(colour_key)}H", *colour_key),
        b"IDAT" + zlib.compress(b"\0" + row),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def replace_tiff_short(encoded, tag, old, new):
    before, after = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old, new))
    assert before in encoded
    return encoded.replace(before, after)


@pytest.mark.parametrize(
    ("mode", "format_name"),
    [
        *[(mode, "png") for mode in ("RGBA", "L", "LA", "1")],
        ("CMYK", "tiff"),
        ("RGB", "bmp"),
        ("P", "gif"),
    ],
)
def test_every_mode_becomes_rgb(image, mode, format_name):
    converted = image.convert(mode)
    decoded = decode_image(encode_image(converted, format_name))
    assert np.array_equal(decoded, converted.convert("RGB"))


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_format_decodes_to_pillows_pixels(image, mode, format_name):
    encoded = encode_image(image.convert(mode), format_name)
    expected = Image.open(BytesIO(encoded)).convert("RGB")
    assert decode_image(encoded).tobytes() == expected.tobytes()


def test_exif_rotation_is_applied(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        decode_image(encode_image(image.rotate(90, expand=True), exif=exif)), image
    )


@pytest.mark.parametrize("format_name", ["png", "tiff", "ppm"])
def test_16_bit_samples_are_scaled(format_name):
    image = Image.fromarray(np.array([[0, 257, 25700, 65535]], np.uint16))
    assert decode_first_row(encode_image(image, format_name)) == [0, 1, 100, 255]


def test_pgm_is_scaled_by_its_maxval():
    assert decode_first_row(b"P5 3 1 1023\n" + struct.pack(">3H", 0, 512, 1023)) == [0, 128, 255]


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
def test_white_is_zero_tiff_is_inverted(dtype, scale):
    encoded = encode_image(Image.fromarray(scale * np.array([[0, 55, 255]], dtype)), "tiff")
    encoded = replace_tiff_short(encoded, PHOTOMETRIC_INTERPRETATION, 1, 0)
    assert decode_first_row(encoded) == [255, 200, 0]


def test_12_bit_tiff_is_scaled_by_its_own_range():
    samples = np.frombuffer(bytes.fromhex("fff800" + "00"), "<u2")[None]  # 4095, 2048 and padding.
    encoded = replace_tiff_short(encode_image(Image.fromarray(samples), "tiff"), 258, 16, 12)
    assert decode_first_row(encoded) == [255, 128]


def test_alpha_is_composited_on_white():
    pixels = np.array([[[55, 0, 0, alpha] for alpha in (0, 128, 255)]], np.uint8)
    assert decode_first_row(encode_image(Image.fromarray(pixels))) == [255, 155, 55]


@pytest.mark.parametrize(
    ("bit_depth", "colour_type", "row", "colour_key", "expected"),
    [
        (4, 0, bytes([0x35]), [3], [255, 85]),
        (8, 0, bytes([7, 8]), [7], [255, 8]),
        (8, 2, bytes([7, 7, 7, 7, 7, 8]), [7, 7, 7], [255, 7]),
        (16, 0, struct.pack(">2H", 2570, 2571), [2570], [255, 10]),
    ],
)
def test_colour_key_is_white(bit_depth, colour_type, row, colour_key, expected):
    assert decode_first_row(build_png(2, bit_depth, colour_type, row, colour_key)) == expected


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_icc_profile_is_applied(image, mode):
    # sRGB with the tags of its red and blue primaries exchanged.
    profile = SRGB_PROFILE.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ")
    image = image.convert(mode)
    decoded = decode_image(encode_image(image, icc_profile=profile.replace(b"tXYZ", b"bXYZ")))
    assert np.abs(np.array(decoded, int) - np.array(image.convert("RGB"))[..., ::-1]).max() <= 1


@pytest.mark.parametrize(
    ("mode", "profile"),
    [("RGB", SRGB_PROFILE), ("RGB", b"damaged"), ("L", SRGB_PROFILE)],
    ids=["sRGB", "damaged", "other colour space"],
)
def test_srgb_or_unusable_profile_changes_no_pixel(image, mode, profile):
    decoded = decode_image(encode_image(image.convert(mode), icc_profile=profile))
    assert np.array_equal(decoded, image.convert(mode).convert("RGB"))


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        (encode_image(Image.new("F", (2, 2)), "tiff"), "32-bit"),
        (encode_image(Image.new("I", (2, 2)), "tiff"), "32-bit"),
        (encode_image(Image.new("L", (1, 101))), "times as long"),
        (build_png(1, 16, 2, bytes(6), [1, 2, 3]), "colour key"),
    ],
    ids=["float", "int32", "aspect ratio", "16-bit RGB colour key"],
)
def test_refusal_names_the_cause(encoded, message):
    with pytest.raises(ValueError, match=message):
        decode_image(encoded)
