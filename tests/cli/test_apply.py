from pathlib import Path

import torch
from PIL import Image

import topk
from topk.attacks.universal.perturbation import generate_random_signs
from topk.cli.main import main
from topk.core.ranking import compute_ranks
from topk.io.images import keep_image

ROOT = Path(__file__).parents[2]


def run_apply(*arguments):
    return main(["apply", *map(str, arguments), "--out", "out", "--quiet"])


def load_written_images():
    return [topk.load_photos(path, prepare=keep_image) for path in ("out/clean", "out/adversarial")]


def save_perturbation(shape, model):
    perturbation = topk.Perturbation(generate_random_signs(shape, 1 / 255), model, 9, 1 / 255)
    perturbation.save("p")
    return perturbation


def test_committed_perturbation_fools_the_bundled_photos(read_rows):
    assert run_apply(ROOT / "perturbations" / "resnet18-universal.safetensors") == 0
    clean, perturbed = (images / 255 for images in load_written_images())
    model = topk.load_model().model
    ranks = compute_ranks(model(perturbed), model(clean).argmax(1))
    assert ranks.tolist() == [int(row["rank"]) for row in read_rows()]
    assert (ranks >= 3).sum() >= 2 and (perturbed - clean).abs().max() <= 10.01 / 255


def test_code_that_the_file_names_is_never_run(read_rows):
    Path("untrusted.py").write_text("open('ran', 'w').close()")
    perturbation = save_perturbation((3, 10, 14), "untrusted.py:build")
    assert run_apply("p", "in") == 0
    clean, perturbed = load_written_images()
    assert torch.equal(perturbed, perturbation.apply(clean))
    assert read_rows()[0]["success"] == "" and not Path("ran").exists()


def test_image_is_written_even_if_it_is_not_fooled(read_rows):
    save_perturbation((3, 9, 9), "mine")
    assert run_apply("p", "in", "--model", "model.py:build_with_prepare") == 0
    assert (read_rows()[0]["success"], read_rows()[0]["adversarial"]) == (
        "False",
        "adversarial/a.png",
    )


def test_wrong_size_is_explained_and_leaves_nothing(capsys):
    save_perturbation((3, 8, 8), "mine")
    assert run_apply("p", "in", "--model", "model.py:build_with_prepare") == 2
    assert "size 3 x 8 x 8 but the images have 3 x 9 x 9" in capsys.readouterr().err
    assert not Path("out").exists()


def test_one_image_of_another_size_is_skipped(read_rows):
    save_perturbation((3, 12, 16), "mine")
    Image.new("RGB", (5, 5)).save("in/0.png")
    assert run_apply("p", "in", "--model", "model.py:build") == 1
    assert [row["adversarial"] for row in read_rows()] == ["", "adversarial/a.png"]
    assert "3 x 5 x 5" in read_rows()[0]["error"]
