import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from topk.io.class_names import load_imagenet_names
from topk.io.images import ImageSources
from topk.io.labels import read_labels

PETS = [("dog",), ("cat",)]


@pytest.fixture(scope="module")
def imagenet():
    return load_imagenet_names("imagenet-1k")


def write_class_directories(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "a.png").touch()
    return root


def write_table(path, labels, names=None):
    metadata = {"info": {"features": {"label": {"names": names}}}}
    table = pa.table({"image": [b""] * len(labels), "label": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), path)
    return path


def test_directories_match_by_name_or_wordnet_id_and_not_by_order(tmp_path, imagenet):
    write_class_directories(tmp_path, "Espresso", "n02085620-Chihuahua", "tabby_cat")
    assert read_labels(ImageSources([tmp_path]), imagenet) == [967, 151, 281]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("expresso", "no class named 'expresso'. The most similar are 'espresso'"),
        ("3", "no class named '3'"),
        ("crane", "n02012849"),
    ],
)
def test_unknown_or_ambiguous_directory_is_named(tmp_path, imagenet, name, message):
    with pytest.raises(ValueError, match=message):
        read_labels(ImageSources([write_class_directories(tmp_path, "tabby", name)]), imagenet)


def test_images_outside_class_directories_are_unlabelled_or_an_error(tmp_path):
    write_class_directories(tmp_path, "cat")
    assert read_labels(ImageSources([tmp_path / "cat"]), PETS) == [None]
    (tmp_path / "extra.png").touch()
    with pytest.raises(ValueError, match=r"extra\.png"):
        read_labels(ImageSources([tmp_path]), PETS)


@pytest.mark.parametrize(
    ("column", "listed", "names", "expected"),
    [
        ([0, 1], ["cat", "dog"], PETS, [1, 0]),
        ([0, 1], ["cat", "dog"], [("0",), ("1",)], [0, 1]),
        (["cat", None, "dog"], None, PETS, [1, None, 0]),
        ([0, -1, 1], None, PETS, [0, None, 1]),
        ([-1, -1], None, PETS, [None, None]),
    ],
)
def test_parquet_labels(tmp_path, column, listed, names, expected):
    path = write_table(tmp_path / "a.parquet", column, listed)
    assert read_labels(ImageSources([path]), names) == expected


def test_parquet_label_out_of_range_is_refused(tmp_path):
    with pytest.raises(ValueError, match="from 0 to 1"):
        read_labels(ImageSources([write_table(tmp_path / "a.parquet", [1, 2])]), PETS)


def test_labels_of_several_paths_follow_the_order_of_the_images(tmp_path):
    directory = write_class_directories(tmp_path / "pets", "cat", "dog")
    paths = [directory / "dog/a.png", write_table(tmp_path / "a.parquet", [0, 0]), directory]
    assert read_labels(ImageSources(paths), PETS) == [None, 0, 0, 1]
