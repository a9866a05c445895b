import hashlib
import json
import sys
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save, save_file

import topk
from topk.io.images import SAMPLES

IMAGE_PATH = SAMPLES / "coffee.jpg"


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_image_logits(named):
    return named.model(topk.load_photos(IMAGE_PATH, prepare=named.prepare) / 255)


def build_timm_files(class_count, **config):
    """Return the weights and the config.json text of a random timm model."""
    weights = timm.create_model("test_resnet", num_classes=class_count).state_dict()
    config |= {"architecture": "test_resnet", "num_classes": class_count}
    return weights, json.dumps(config | {"pretrained_cfg": {"input_size": [3, 32, 32]}})


def load_local_timm_model(class_count, **config):
    weights, config_text = build_timm_files(class_count, **config)
    save_file(weights, "model.safetensors")
    Path("config.json").write_text(config_text)
    return topk.load_model("local-dir:.")


def test_timm_model_has_timms_preprocessing_and_imagenet_names():
    named = topk.load_model("timm/resnet18.tv_in1k")
    network = named.model.network
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    logits = compute_image_logits(named)
    torch.testing.assert_close(logits, network(transform(Image.open(IMAGE_PATH))[None]))
    assert named.class_name(int(logits.argmax())) == "espresso"


def test_timm_label_names_and_descriptions_are_used():
    named = load_local_timm_model(2, label_names=["a1", "b2"], label_descriptions={"b2": "beech"})
    assert named.classes == ["a1", "beech"] and "b2" in named.names[1]


def test_model_without_a_head_is_refused():
    with pytest.raises(ValueError, match="no trained classification head"):
        load_local_timm_model(0)
    source = "import timm\nbuild = lambda: timm.create_model('test_resnet', num_classes=0)"
    Path("model.py").write_text(source)
    with pytest.raises(ValueError, match="no trained classification head"):
        topk.load_model("model.py:build")


@pytest.mark.parametrize("has_xet", [False, True])
@pytest.mark.parametrize("damage", [None, "truncated", "overwritten"])
def test_cached_download_is_verified(monkeypatch, has_xet, damage):
    weights, config_text = build_timm_files(2)
    content, revision = save(weights), "0" * 40
    repository = Path("hub/models--user--model").absolute()
    snapshot = repository / "snapshots" / revision
    for directory in snapshot, repository / "blobs", repository / "refs", Path("hub/blobs"):
        directory.mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    (snapshot / "config.json").write_text(config_text)
    blob = repository / "blobs" / hashlib.sha256(content).hexdigest()
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    if has_xet:  # The shared blob's name is a hash of the same length, but not the SHA-256.
        blob.symlink_to(f"../../blobs/{'f' * 64}")
    damaged = {"truncated": content[:1000], "overwritten": content[:-9] + b"x" * 9}
    blob.write_bytes(damaged.get(damage, content))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    if damage:
        with pytest.raises(ValueError, match=f"{blob.resolve().name} is damaged"):
            topk.load_model("hf-hub:user/model")
    else:
        loaded = topk.load_model("hf-hub:user/model").model.network
        assert torch.equal(loaded.fc.weight, weights["fc.weight"])


def save_transformers_model(architecture, processor_name, **processor_options):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "tea", 1: "coffee, black"}
    )
    network = getattr(transformers, architecture)(config).eval()
    processor = getattr(transformers, processor_name)(**processor_options)
    network.save_pretrained("saved")
    processor.save_pretrained("saved")
    return network, processor


@pytest.mark.parametrize(
    ("processor_name", "options"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "image_std": [0.2, 0.3, 0.4]}),
        ("MobileViTImageProcessor", {}),  # BGR, and no normalisation.
        ("EfficientNetImageProcessor", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_transformers_model_has_its_own_preprocessing_and_names(processor_name, options):
    architecture = "ResNetForImageClassification"
    network, processor = save_transformers_model(architecture, processor_name, **options)
    named = topk.load_model("saved")
    expected = network(**processor(Image.open(IMAGE_PATH), return_tensors="pt")).logits
    torch.testing.assert_close(compute_image_logits(named), expected)
    assert named.classes == ["tea", "coffee, black"]


def test_transformers_backbone_is_refused():
    save_transformers_model("ResNetModel", "ConvNextImageProcessor")
    with pytest.raises(ValueError, match="no trained classification head"):
        topk.load_model("saved")


def test_missing_transformers_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="pip install transformers"):
        topk.load_model("microsoft/resnet-50")
