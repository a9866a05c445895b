import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from topk.io.images import SAMPLES

MODEL = """
import os

import torch
from torch import nn

def build(channel_count=3):
    torch.manual_seed(int(os.environ.get("MODEL_SEED", 0)))
    features = nn.Conv2d(channel_count, 4, 3), nn.AdaptiveAvgPool2d(6), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(144, 10))

def build_grey():
    return build(1)

def build_with_prepare():
    return build(), lambda image: image.resize((9, 9))

def build_named(names="ant bee cat dog eel fox gnu hen ibis jay"):
    model = build()
    model.classes = names.split()
    return model

def build_misnamed():
    return build_named("ant bee")

def build_function():
    model = build().eval()
    return lambda images: model(images)

def build_robust():
    model = build()
    model[-1].bias.data[0] += 1000
    return model

def build_rectified():
    return nn.Sequential(nn.Threshold(0.1, 0), build())

def raise_error():
    raise KeyError("fc.weight")
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The working directory: model.py, the image in/a.jpg and the empty directory in/deep."""
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    Path("in/deep").mkdir(parents=True)
    Image.open(SAMPLES / "cat.jpg").resize((16, 12)).save("in/a.jpg")


@pytest.fixture
def noise_images(workspace):
    """Nine more images, in/deep/0.png to in/deep/8.png."""
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (9, 12, 16, 3), np.uint8)):
        Image.fromarray(pixels).save(f"in/deep/{i}.png")


@pytest.fixture
def read_rows():
    def read_results(directory="out"):
        with Path(directory, "results.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read_results
