"""Two processes on loopback must give the result of one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import topk
from topk.cli.main import main

pytestmark = pytest.mark.usefixtures("noise_images")

MODEL = ["--model", "model.py:build_rectified", "--quiet"]
UNIVERSAL = ["universal", "in", "--steps", "3", "--norm", "2", "--eps", "2"]
COMMANDS = {
    "some-fail": ["attack", "in", "black.png", "-k", "3"],
    "one-image": ["attack", "in/a.jpg", "-k", "3"],
    "batch-of-3": [*UNIVERSAL, "--batch-size", "3"],
    "batch-of-1": [*UNIVERSAL, "--batch-size", "1"],
}
# One launch runs all the commands, because importing torch takes longer than they do.
SCRIPT = f"""
from topk.cli.main import main
from topk.core import distributed

join_process_group = distributed.join_process_group
for name, command in {COMMANDS}.items():
    distributed.join_process_group = lambda _, cuda: join_process_group(name, cuda)
    assert main([*command, *{MODEL}, "--device", "cpu", "--out", f"two/{{name}}"]) == 0
"""


def run_torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    completed = subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def test_two_processes_equal_one(read_rows):
    Image.new("RGB", (16, 12)).save("black.png")
    Path("in/deep/0.png").rename("in/deep/a.png")  # Its stem repeats in the other process.
    for name, command in COMMANDS.items():
        assert main([*command, *MODEL, "--device", "cpu", "--out", f"one/{name}"]) == 0
    Path("script.py").write_text(SCRIPT)
    printed = run_torchrun("script.py")
    assert printed.count("labels out of the top 3") == printed.count("on 2 held-out images") == 2

    one, two = ({p.relative_to(root) for p in Path(root).rglob("*")} for root in ("one", "two"))
    assert one == two
    columns = "file", "clean", "adversarial", "label", "success"
    for name, outcome_count in ("some-fail", 2), ("one-image", 1):
        tables = (read_rows(f"{root}/{name}") for root in ("one", "two"))
        one, two = ([[row[column] for column in columns] for row in rows] for rows in tables)
        assert one == two and len({row[-1] for row in one}) == outcome_count
    for name in "batch-of-3", "batch-of-1":
        one, two = (topk.load_perturbation(f"{root}/{name}").values for root in ("one", "two"))
        assert torch.cosine_similarity(one.flatten(), two.flatten(), 0) > 0.99


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_universal_on_two_gpus():
    run_torchrun("-m", "topk", "universal", "in", *MODEL, "--steps", "50", "--out", "p")
    assert topk.load_perturbation("p").values.abs().max() > 0
