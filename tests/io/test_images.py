from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import topk
from topk.io.images import SAMPLES, ImageSources, keep_image


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(path)


def list_names(*paths):
    return [source.name for source in ImageSources(paths)]


@pytest.mark.parametrize("make_cell", [bytes, lambda encoded: {"bytes": encoded, "path": "a"}])
def test_parquet_rows_equal_the_files(make_cell):
    path = SAMPLES / "cat.jpg"
    pq.write_table(pa.table({"image": [make_cell(path.read_bytes())]}), "a.parquet")
    (image,) = topk.load_photos("a.parquet", prepare=keep_image)
    assert np.array_equal(image.permute(1, 2, 0), Image.open(path))


def test_oversized_image_is_named():
    Image.new("L", (2049, 2048)).save("a.png")
    with pytest.raises(ValueError, match=r"a\.png.*limit"):
        topk.load_photos("a.png", prepare=keep_image)


def test_paths_can_be_given_as_a_list():
    write_images("a.png", "b.png", "c.png")
    assert len(topk.load_photos(["a.png", Path("b.png")], "c.png", prepare=keep_image)) == 3


@pytest.mark.parametrize("paths", [[], iter([]), ""])
def test_empty_input_does_not_mean_the_bundled_photos_or_the_working_directory(paths):
    write_images("a.png")
    with pytest.raises(ValueError, match="empty"):
        topk.load_photos(paths, prepare=keep_image)


def test_linked_directories_are_read_once():
    write_images("in/real/a.png", "external/b.png")
    Path("in/alias").symlink_to("real")
    Path("in/linked").symlink_to("../external")
    Path("external/cycle").symlink_to("../in")
    assert list_names("in") == ["in/linked/b.png", "in/real/a.png"]


def test_broken_link_is_reported():
    write_images("in/a.png")
    Path("in/unmounted").symlink_to("missing")
    with pytest.raises(ValueError, match=r"in/unmounted.*No such file"):
        topk.load_photos("in", prepare=keep_image)


@pytest.mark.parametrize("directory", ["in", "in/run"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_earlier_output_is_read_only_when_named(directory, is_finished):
    outputs = "clean/a.png", "adversarial/a.png", "summary.png"
    write_images("in/a.png", *(f"{directory}/{name}" for name in outputs))
    if is_finished:
        Path(directory, "results.csv").write_text("file,clean,adversarial,label\n")
    else:
        Path(directory, ".unfinished").mkdir()
    assert list_names("in") == ["in/a.png"]
    assert list_names(f"{directory}/adversarial") == [f"{directory}/adversarial/a.png"]


def test_class_directory_named_clean_is_input():
    write_images("in/clean/a.png", "in/dirty/a.png")
    Path("in/results.csv").write_text("file,score\n")
    assert list_names("in") == ["in/clean/a.png", "in/dirty/a.png"]
