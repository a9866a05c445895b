import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import topk
from topk.cli.main import main
from topk.core.metrics import estimate_rate

pytestmark = pytest.mark.usefixtures("noise_images")


def run_universal(*arguments, out="p"):
    return main(["universal", "--model", "model.py:build", "--out", out, "--quiet", *arguments])


@pytest.mark.parametrize(
    "options", [["--steps", "30"], ["--method", "kuap", "--passes", "1"], ["--method", "uap"]]
)
def test_printed_rates_are_those_of_the_images_that_apply_writes(capsys, read_rows, options):
    shutil.copytree("in/deep", "test", ignore=shutil.ignore_patterns("[0-3].png"))
    assert run_universal("in", "--test", "test", "--eps", "40.9/255", "-k", "2", *options) == 0
    printed = capsys.readouterr().out
    assert "Fitted on 5 images with Linf eps=40/255" in printed and "on 5 held-out" in printed
    saved = topk.load_perturbation("p")
    assert (saved.model, saved.k, saved.eps) == ("model.py:build", 2, 40 / 255)
    assert main(["apply", "p", "test", "--model", "model.py:build", "--out", "out"]) == 0
    for k in 1, 2:
        rate = estimate_rate([int(row["rank"]) >= k for row in read_rows()])
        assert f"top-{k}: {rate:.1%}" in printed
    assert sorted(path.name for path in Path().glob("[p.]*")) == ["p"]


def test_duplicates_count_once_and_unreadable_files_are_named(capsys):
    shutil.copytree("in", "copy")
    Path("in/empty.png").touch()
    assert run_universal("in", "copy", "--steps", "2") == 1
    printed = capsys.readouterr()
    assert "Fitted on 8 images" in printed.out and "on 2 held-out" in printed.out
    assert "in/empty.png" in printed.err


def test_same_command_resumes(monkeypatch):
    assert run_universal("in", "--steps", "9", out="whole") == 0
    universal, snapshots = topk.universal, []

    def observe(snapshot):
        snapshots.append(snapshot)
        if len(snapshots) == 6:
            raise KeyboardInterrupt

    def fit_with_observer(*arguments, **options):
        return universal(*arguments, observe=observe, **options)

    monkeypatch.setattr(topk, "universal", fit_with_observer, raising=False)
    assert run_universal("in", "--steps", "9") == 130 and not Path("p").exists()
    assert run_universal("in", "--steps", "9") == 0 and len(snapshots) == 10
    assert torch.equal(*(topk.load_perturbation(name).values for name in ("p", "whole")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in/a.jpg"], "give more images"),
        (["in", "--test", "in"], "give more images"),
        (["in", "--eps", "10"], "10/255"),
        (["in", "--eps", "0.5/255"], "below one 8-bit level"),
        (["in", "--norm", "2"], "needs --eps"),
        (["in", "--holdout", "20"], "between 0 and 1"),
        (["in", "--passes", "2"], "has no --passes"),
        (["in", "-k", "10"], "k <= 9"),
        (["in", "--out", "in"], "is a directory"),
        (["in", "--out", "model.py"], "already exists"),
        (["in", "big.png"], "give --size"),
    ],
)
def test_invalid_arguments_are_explained_and_leave_nothing(capsys, arguments, message):
    Image.new("RGB", (30, 30)).save("big.png")
    assert run_universal(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("p*"))
