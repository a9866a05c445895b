"""The examples in the manual of commit 5293147 still run. A small model replaces the download."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import topk
from topk.cli.main import main

from .generate_fixtures import FIXTURES, build_network

EXAMPLES = json.loads((FIXTURES / "examples.json").read_text())
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def prepare_directory(tmp_path, monkeypatch):
    """Write the files that the examples name, with the manual's own example as model.py."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    network = build_network()
    network[-1] = torch.nn.Linear(16, 20)
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: network)
    Path("model.py").write_text(EXAMPLES["python"]["command-line.md"])
    shutil.copytree(ROOT / "topk" / "samples", "photos", ignore=shutil.ignore_patterns("*.txt"))
    shutil.copy("photos/cat.jpg", "photo.jpg")
    Path("perturbations").symlink_to(ROOT / "perturbations")


@pytest.mark.parametrize("page", ["README.md", "library.md", "fitting.md", "masks.md"])
def test_python_example_runs(page, monkeypatch, capsys):
    named = topk.load_model("model.py:build")
    monkeypatch.setattr(topk, "load_model", lambda name: named)
    namespace = {}
    exec(EXAMPLES["python"][page], namespace)
    assert namespace["result"].images.shape == namespace["images"].shape
    assert capsys.readouterr().out


@pytest.mark.parametrize("command", EXAMPLES["commands"])
def test_command_runs(command):
    _, subcommand, *arguments = shlex.split(command)
    arguments += ["--model", "model.py:build", "--quiet"]
    if subcommand == "universal":
        arguments += ["--steps", "2"]
    assert main([subcommand, *arguments]) == 0
    if subcommand == "universal":
        (path,) = Path().glob("*.safetensors")
        assert topk.load_perturbation(path).values.shape == (3, 224, 224)
    else:
        output_directory = Path(arguments[arguments.index("--out") + 1])
        assert (output_directory / "results.csv").exists()
        with Image.open(next(output_directory.glob("clean/*.png"))) as image:
            assert image.size == (224, 224)
