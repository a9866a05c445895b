from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import topk
from topk.cli.main import main
from topk.core.ranking import compute_ranks
from topk.io.images import SAMPLES, keep_image


def write_image(path, size=(16, 12)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.open(SAMPLES / "cat.jpg").resize(size).save(path)


def run_attack(*arguments, model="build"):
    return main(["attack", "--model", f"model.py:{model}", "--out", "out", "-k", "3", *arguments])


def compute_file_logits(path, model="build"):
    named = topk.load_model(f"model.py:{model}")
    return named.model(topk.load_photos(path, prepare=named.prepare) / 255)


def test_photos_leave_resnet18s_top_5_when_read_back(read_rows):
    assert main(["attack", "--out", "out"]) == 0
    model = topk.load_model().model
    clean, adversarial = (
        topk.load_photos(f"out/{name}", prepare=keep_image) / 255
        for name in ("clean", "adversarial")
    )
    ranks = compute_ranks(model(adversarial), model(clean).argmax(1))
    assert ranks.tolist() == [int(row["rank"]) for row in read_rows()]
    assert len(ranks) == 3 and ranks.min() >= 5
    distances = (adversarial - clean).flatten(1).norm(dim=1).tolist()
    assert distances == pytest.approx([float(row["distance"]) for row in read_rows()], rel=1e-3)
    assert Image.open("out/summary.png").width > 500


def test_unusable_images_are_skipped_and_stems_stay_distinct(capsys, read_rows):
    for name in "in/A.PNG", "in/a-2.png", "in/deep/a.jpg", "in/$\\é$.png":
        write_image(name, (20, 20))
    for name in "in/notes.txt", "in/._a.jpg", "in/Thumbs.db", "in/empty.png", "in/phone.HEIC":
        Path(name).touch()
    Path("in/cut.jpg").write_bytes((SAMPLES / "cat.jpg").read_bytes()[:3000])
    for name in "in/ first.png", "in/tiny.png":  # Smaller than the model's kernel.
        write_image(name, (2, 2))

    assert run_attack("in") == 1
    errors = capsys.readouterr().err
    skipped = [row["file"] for row in read_rows() if row["status"] == "error"]
    assert skipped == [
        "in/ first.png",
        "in/cut.jpg",
        "in/empty.png",
        "in/phone.HEIC",
        "in/tiny.png",
    ]
    assert all(name in errors for name in skipped)
    written = [row["adversarial"] for row in read_rows() if not row["error"]]
    assert len({name.lower() for name in written}) == 5
    assert {Path("out", name) for name in written} == set(Path("out/adversarial").iterdir())


def test_earlier_output_is_kept(capsys):
    assert run_attack("in") == 0
    expected = Path("out/results.csv").read_bytes()
    assert run_attack("in", "--norm", "inf") == 2
    assert "already holds" in capsys.readouterr().err
    assert Path("out/results.csv").read_bytes() == expected


def test_failure_writes_no_adversarial_image(read_rows):
    assert run_attack("in", model="build_robust") == 0
    (row,) = read_rows()
    assert (row["success"], row["status"], row["distance"]) == ("False", "failure", "inf")
    assert not row["adversarial"] and not Path("out/adversarial").exists()


@pytest.mark.parametrize("size", [(16, 12), (8, 8)], ids=["same chunk", "own chunk"])
def test_zero_gradient_has_its_own_status(capsys, read_rows, size):
    Image.new("RGB", size).save("in/black.png")
    assert run_attack("in", model="build_rectified") == 0
    assert [row["status"] for row in read_rows()] == ["success", "zero_gradient"]
    assert read_rows()[1]["distance"] == "nan"
    assert "1 with a zero gradient" in capsys.readouterr().out


def test_file_name_is_not_a_formula(read_rows):
    write_image("=1+1.png")
    run_attack("=1+1.png")
    assert read_rows()[0]["file"] == "./=1+1.png"


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("build_grey", ["--grey", "--size", "10", "--method", "kfool"], ("L", (10, 10))),
        ("build_with_prepare", ["--norm", "inf"], ("RGB", (9, 9))),
    ],
)
def test_preprocessing_options(model, options, expected):
    assert run_attack("in", *options, model=model) == 0
    image = Image.open("out/adversarial/a.png")
    assert (image.mode, image.size) == expected


@pytest.mark.parametrize(
    ("options", "file", "expected"),
    [
        (["--original-size"], "b.png", ("PNG", (40, 30))),
        (["--jpeg", "75"], "b.jpg", ("JPEG", (9, 9))),
        (["--original-size", "--jpeg", "90"], "b.jpg", ("JPEG", (40, 30))),
    ],
)
def test_file_succeeds_through_the_models_preprocessing(read_rows, options, file, expected):
    write_image("b.png", (40, 30))
    assert run_attack("b.png", *options, model="build_with_prepare") == 0
    (row,) = read_rows()
    assert row["adversarial"] == f"adversarial/{file}"
    image = Image.open(path := f"out/adversarial/{file}")
    assert (image.format, image.size) == expected
    labels = compute_file_logits("b.png", "build_with_prepare").argmax(1)
    rank = compute_ranks(compute_file_logits(path, "build_with_prepare"), labels)
    assert int(row["rank"]) == rank >= 3


@pytest.mark.parametrize("method", [["min_norm"], ["pgd", "--eps", "0.5"]])
def test_ordered_targets_by_name_and_index(capsys, method):
    options = "--targets", "Fox", "2", "--ordered", "--method", *method
    assert run_attack("in", *options, model="build_named") == 0
    assert compute_file_logits("out/adversarial").topk(2).indices.tolist() == [[5, 2]]
    assert "1 of 1 images with fox, cat first" in capsys.readouterr().out


def test_labels_from_parquet_and_class_directories_are_used(read_rows):
    write_image("classes/gnu/b.png")
    table = pa.table({"image": [Path("in/a.jpg").read_bytes()] * 2, "label": [8, None]})
    pq.write_table(table, "a.parquet")
    prediction = str(int(compute_file_logits("in").argmax()))
    assert prediction not in ("6", "8")

    assert run_attack("a.parquet", "classes", model="build_named") == 0
    expected = [("8", "given"), (prediction, "predicted"), ("6", "given")]
    assert [(row["label"], row["label_source"]) for row in read_rows()] == expected
    assert run_attack("a.parquet", "--ignore-labels", "--out", "other") == 0
    assert [row["label"] for row in read_rows("other")] == [prediction] * 2


def test_directories_that_are_not_all_classes_are_not_labels(capsys, read_rows):
    for name in "gnu", "holiday":
        write_image(f"album/{name}/a.png")
    assert run_attack("album", model="build_named") == 0
    assert {row["label_source"] for row in read_rows()} == {"predicted"}
    assert "no class named 'holiday'" in capsys.readouterr().err


def test_names_that_do_not_fit_the_logits_are_not_used(read_rows):
    write_image("classes/1/a.png")
    assert run_attack("classes", model="build_misnamed") == 0
    assert read_rows()[0]["label_name"] == "1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing does not exist"),
        (["in/deep"], "no images found"),
        (["in", "-k", "10"], "k <= 9"),
        (["in", "--model", "model.py:typo"], "no function 'typo'"),
        (["in", "--model", "model.py"], "model.py:build"),
        (["in", "--model", "runs/best.pt"], "is a weights file"),
        (["in", "--model", "resnet19"], "unknown model"),
        (["in", "--model", "resnet18.typo"], "unknown model"),
        (["in", "--model", "model.py:build_grey"], "number of channels"),
        (["in", "--device", "abacus"], "cannot use the device"),
        (["in", "--size", "100000"], "over the limit"),
        (["in", "--eps", "8/255"], "min_norm has no --eps"),
        (["in", "--method", "pgd", "--eps", "0.5/255"], "below one 8-bit level"),
        (["in", "--ordered"], "needs --targets"),
        (["in", "--targets", "10"], "classes are 0 to 9"),
        (["in", "--targets", "yak"], "no class named 'yak'"),
        (["in", "--targets", "1", "1"], "targets"),
        (["in", "--targets", "1", "2", "3", "4"], "k=3"),
        (["in", "--targets", "1", "--method", "kfool"], "kfool has no --targets"),
        (["in", "--jpeg", "101"], "from 1 to 100"),
        (["in", "--original-size", "--method", "pgd"], "need --method min_norm"),
    ],
)
def test_invalid_arguments_are_explained_and_leave_nothing(capsys, arguments, message):
    assert run_attack(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("method", [["sparse", "--count", "pixel"], ["pgd", "--threat", "recolor"]])
def test_reported_eps_is_the_applied_one(capsys, read_rows, method):
    assert run_attack("in", "--eps", "60.9/255", "--method", *method) == 0
    assert "eps=60/255" in capsys.readouterr().out
    clean, adversarial = topk.load_photos("out/clean", "out/adversarial", prepare=keep_image).int()
    assert 0 < (adversarial - clean).abs().max() <= 60
    assert 0 < float(read_rows()[0]["distance"]) <= 60 / 255


def test_mask_model_is_saved_and_then_reused(capsys, read_rows, monkeypatch):
    options = "in", "--method", "uncertainty_attack", "--masks", "masks", "--eps", "0.3"
    monkeypatch.setattr(topk, "fit_masks", partial(topk.fit_masks, steps=2), raising=False)
    assert run_attack(*options) == 0
    assert "mask model on 1 image" in capsys.readouterr().err
    monkeypatch.setattr(topk, "fit_masks", pytest.fail)
    assert run_attack(*options, "--out", "second") == 0
    assert read_rows("second") == read_rows() and float(read_rows()[0]["changed"]) > 0
