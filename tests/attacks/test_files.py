from io import BytesIO
from math import inf

import pytest
import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

import topk

PREPARE = {
    "resize and crop": transforms.Compose([transforms.Resize(36), transforms.CenterCrop(32)]),
    "nearest": lambda image: image.resize((32, 32), Image.Resampling.NEAREST),
    "pad": lambda image: ImageOps.pad(image, (32, 32), Image.Resampling.LANCZOS),
    "grey": lambda image: ImageOps.fit(image, (32, 32)).convert("L"),
}


def build_model(channel_count=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(channel_count, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 15 * 15, 10)
    return nn.Sequential(*layers)


def load_images(width=75, height=50):
    return topk.load_photos(prepare=lambda image: image.resize((width, height)))


def read_files(result, prepare=lambda image: image):
    return torch.stack([pil_to_tensor(prepare(Image.open(BytesIO(f)))) for f in result.files])


def count_classes_ahead(logits, labels):
    return (logits > logits.gather(1, labels[:, None])).sum(1)


@pytest.mark.parametrize(
    ("name", "jpeg", "norm"),
    [*((name, None, 2) for name in PREPARE), ("resize and crop", 75, 2), ("pad", 90, inf)],
)
def test_files_succeed_through_prepare_at_their_own_size(name, jpeg, norm):
    model, images = build_model(1 if name == "grey" else 3), load_images()
    result = topk.min_norm_files(model, images, k=3, prepare=PREPARE[name], jpeg=jpeg, norm=norm)
    logits = model(read_files(result, PREPARE[name]) / 255)
    assert result.success.all() and (count_classes_ahead(logits, result.labels) >= 3).all()
    torch.testing.assert_close(result.logits, logits)
    assert Image.open(BytesIO(result.files[0])).format == ("JPEG" if jpeg else "PNG")
    assert result.images.shape == images.shape and torch.equal(result.images, read_files(result))
    expected = (result.images / 255 - images / 255).flatten(1).norm(norm, 1)
    torch.testing.assert_close(result.distance, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("quality", [10, 75, 100])
def test_jpeg_succeeds_on_images_that_were_compressed_at_the_same_quality(quality):
    def compress_image(image):
        image.resize((32, 32)).save(buffer := BytesIO(), "jpeg", quality=quality)
        return Image.open(buffer)

    model, images = build_model(), topk.load_photos(prepare=compress_image)
    result = topk.min_norm_files(model, images, k=3, jpeg=quality)
    assert torch.equal(result.labels, model(images / 255).argmax(1))
    assert (count_classes_ahead(model(read_files(result) / 255), result.labels) >= 3).all()


def test_ordered_targets_survive_jpeg():
    model, targets = build_model(), torch.tensor([[4, 1, 7]] * 3)
    options = {"targets": targets, "ordered": True, "prepare": PREPARE["resize and crop"]}
    result = topk.min_norm_files(model, load_images(), k=3, jpeg=75, **options)
    assert torch.equal(model(read_files(result, options["prepare"]) / 255).topk(3).indices, targets)


@pytest.mark.parametrize("jpeg", [None, 75])
def test_a_large_image_is_perturbed_in_blocks_and_keeps_its_own_targets(jpeg):
    model, images, prepare = build_model(), load_images(251, 182), PREPARE["resize and crop"]
    options = {"k": 2, "prepare": prepare, "jpeg": jpeg, "ordered": True}
    targets = [[4, 1], [2, 3], [9, 0]]
    result = topk.min_norm_files(model, images, targets=targets, **options)
    assert model(read_files(result, prepare) / 255).topk(2).indices.tolist() == targets
    assert result.success.all() and result.clean is images and result.images.shape == images.shape
    change = result.images.short() - images
    assert jpeg or (change[..., 0:249:3] == change[..., 2:251:3]).float().mean() > 0.98
    with pytest.raises(ValueError, match="a row for each of the 3 images"):
        topk.min_norm_files(model, images, targets=targets[:2], **options)


def test_pixels_outside_the_crop_are_unchanged():
    images = load_images()
    result = topk.min_norm_files(build_model(), images, k=1, prepare=transforms.CenterCrop(32))
    is_changed = (result.images != images).any(0).any(0)
    assert is_changed.sum() == is_changed[9:41, 22:54].sum() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jpeg": 0}, "from 1 to 100"),
        ({"jpeg": True}, "from 1 to 100"),
        ({"images": torch.rand(1, 3, 32, 32)}, "must be uint8"),
        ({"prepare": pil_to_tensor}, "must return a PIL image"),
        ({"prepare": lambda image: image.resize((32, 32)).rotate(90)}, "resize, crop or padding"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        topk.min_norm_files(build_model(), **{"images": load_images(), "k": 1} | options)
