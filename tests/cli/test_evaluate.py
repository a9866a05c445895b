import csv
import re
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from topk.cli import evaluate
from topk.cli.main import main

# The first logit is the image's mean minus a threshold: the L-infinity distance is their gap.
MODELS = """
import torch

def build(threshold=0.5, classes=("bright", "<b>dark<b>"), sign=1):
    def compute_logits(images):
        gap = sign * (images.mean((1, 2, 3)) - threshold)
        return torch.stack([gap, -gap], 1)
    compute_logits.classes = classes
    return compute_logits

def shifted():
    return build(110 / 255, ("<b>dark<b>", "bright"), -1)
"""
LEVELS = {"bright": (120, 130, 140, 150), "<b>dark<b>": (100, 125)}
COMMAND = ["evaluate", "data", "--model", "m.py:build", "--eps", "3/255", "--out", "out", "--quiet"]


@pytest.fixture(autouse=True)
def write_data(workspace):
    Path("m.py").write_text(MODELS)
    for name, levels in LEVELS.items():
        Path("data", name).mkdir(parents=True)
        for level in levels:
            write_image(Path("data", name, f"{level}.png"), level)


def write_image(file, level, side=8):
    Image.new("RGB", (side, side), (level,) * 3).save(file, "png")


def read_table(name, directory="out"):
    with Path(directory, name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_two_models_are_compared_on_labels_matched_by_name(capsys):
    assert main([*COMMAND, "--model", "m.py:shifted", "--eps", "0.5/255", "--eps", "15/255"]) == 0
    assert "upper bound" in capsys.readouterr().out
    assert {path.name for path in Path("out").iterdir()} == set(evaluate.OUTPUT_NAMES)

    summary = read_table("summary.csv")
    assert ",".join(summary[0]) == "model,k,eps,n,clean_accuracy,robust_accuracy,low,high"
    assert [round(6 * float(row["robust_accuracy"])) for row in summary] == [5, 3, 2, 5, 5, 3]
    assert {(row["k"], row["n"], float(row["clean_accuracy"])) for row in summary} == {
        ("1", "6", 5 / 6)
    }
    results = read_table("results.csv")
    assert ",".join(results[0]) == "model,file,label,k,clean_rank,distance"
    assert "".join(row["label"] for row in results) == "110000" + "001111"
    assert [255 * float(row["distance"]) for row in results[:6]] == pytest.approx(
        [27.5, 2.5, 0, 2.5, 12.5, 22.5], rel=0.01
    )

    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "upper bound" in page and "+33.3%" in page
    assert "&lt;b&gt;dark" in page and "<b>dark" not in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 3


def test_parquet_labels_and_a_limit(capsys):
    images = []
    for level in range(130, 140):
        write_image(buffer := BytesIO(), level)
        images.append(buffer.getvalue())
    pq.write_table(pa.table({"image": images, "label": [0] * 9 + [-1]}), "data.parquet")
    command = [COMMAND[0], "data.parquet", *COMMAND[2:]]
    assert main(command) == 1
    assert "data.parquet#9: no label" in capsys.readouterr().err
    assert read_table("summary.csv")[0]["n"] == "9"
    assert main([*command, "--limit", "3", "--seed", "1", "--out", "sample"]) == 0
    assert [row["file"][-1] for row in read_table("results.csv", "sample")] == ["1", "2", "4"]


def test_an_interrupted_run_resumes_and_repeats_only_changed_images(monkeypatch, capsys):
    write_image("data/bright/200.png", 200, side=9)  # Another size starts another chunk.
    Path("data/bright/broken.png").write_text("not an image")
    original, counts = evaluate.evaluate_robustness, []

    def interrupt_second_chunk(model, images, *arguments, **options):
        counts.append(len(images))
        if len(counts) == 2:
            raise KeyboardInterrupt
        return original(model, images, *arguments, **options)

    monkeypatch.setattr(evaluate, "evaluate_robustness", interrupt_second_chunk)
    assert main(COMMAND) == 130 and not Path("out/summary.csv").exists()
    for change in ["--eps", "1/255"], ["--limit", "2"], ["--model", "m.py:shifted"]:
        assert main([*COMMAND, *change]) == 2
    assert main([word.replace("build", "shifted") for word in COMMAND]) == 2
    assert capsys.readouterr().err.count("holds an unfinished run with another") == 4

    write_image("data/bright/120.png", 160)
    assert main(COMMAND) == 1 and counts == [6, 1, 1, 1]
    (row,) = read_table("summary.csv")
    assert (row["n"], float(row["robust_accuracy"])) == ("7", 5 / 7)
    assert main(COMMAND) == 2 and "already holds summary.csv" in capsys.readouterr().err


def test_a_misleading_gradient_is_reported(capsys):
    reverse = "gap = sign * ((2 * images.detach() - images).flatten(1)[:, :4].mean(1) - threshold)"
    Path("m.py").write_text(re.sub("gap = .*", reverse, MODELS))
    assert main(COMMAND) == 0
    assert read_table("summary.csv")[0]["robust_accuracy"] == "0.0"
    assert {row["distance"] for row in read_table("results.csv")} == {"0.0", "nan"}
    for text in capsys.readouterr().out, Path("out/report.html").read_text(encoding="utf-8"):
        assert "misleading on 5 of 6" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*COMMAND, "-k", "2"], "-k 2 must be below"),
        ([*COMMAND, "--eps", "8"], "8/255"),
        ([*COMMAND, "--model", "missing.py:build"], "missing.py"),
        ([*COMMAND[:4], "--norm", "2"], "no default budget"),
        ([COMMAND[0], "data/bright", *COMMAND[2:]], "no labels"),
    ],
)
def test_invalid_arguments_are_refused_before_any_output(command, message, capsys):
    assert main(command) == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_torchrun_gives_the_tables_of_one_process():
    command = [*COMMAND, "--limit", "5", "--device", "cpu"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, "-m", "topk", *command, "--out", "shared"], check=True, timeout=300)
    assert main(command) == 0
    for name in "summary.csv", "results.csv":
        assert read_table(name, "shared") == read_table(name)


def test_a_model_file_needs_none_of_the_slowest_imports():
    command = [sys.executable, "-X", "importtime", "-m", "topk", *COMMAND, "--device", "cpu"]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    packages = set(re.findall(r"\| +(\w+)", completed.stderr))
    assert "torch" in packages and not packages & {"scipy", "sympy", "timm", "torchvision"}
