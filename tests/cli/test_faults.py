"""Commands that are killed, run concurrently, exhaust disk or memory, or read damaged files."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from threading import Event
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import topk
from topk.attacks.universal.perturbation import generate_random_signs
from topk.cli import output
from topk.cli.main import main
from topk.io import loader

ATTACK = ["attack", "in", "--model", "model.py:build", "-k", "3", "--quiet"]
APPLY = ["apply", "noise", "in", "--model", "model.py:build", "--quiet"]
UNIVERSAL = ["universal", "in", "--model", "model.py:build", "--steps", "30", "--quiet"]

# Runs a command in chunks of three, and kills it at its n-th rename of a temporary file.
KILLED_COMMAND = """
import os, sys
from topk.attacks.universal import checkpoint
from topk.io import loader

loader.get_chunk_size, loader.THREAD_COUNT = lambda *_: 3, 1
checkpoint.SAVE_INTERVAL_SECONDS = 0
from topk.cli.main import main

countdown, replace = iter(range(int(sys.argv[1]), -9, -1)), os.replace
os.replace = lambda *paths: replace(*paths) if next(countdown) > 1 else os.kill(os.getpid(), 9)
main(sys.argv[2:])
"""


@pytest.fixture(autouse=True)
def prepare_commands(noise_images, monkeypatch):
    topk.Perturbation(generate_random_signs((3, 12, 16), 0.1), "mine", 1, 0.1).save("noise")
    monkeypatch.setattr(loader, "get_chunk_size", lambda *_: 3)


@pytest.fixture
def spy(monkeypatch):
    """Records the number of images in each call of min_norm, and runs `hooks[call index]` once."""
    spy, attack = SimpleNamespace(counts=[], hooks={}), topk.min_norm

    @wraps(attack)
    def record_attack(model, images, **options):
        spy.hooks.pop(len(spy.counts), Mock())()
        spy.counts.append(len(images))
        return attack(model, images, **options)

    monkeypatch.setattr(topk, "min_norm", record_attack, raising=False)
    return spy


def interrupt_command():
    raise KeyboardInterrupt


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def run_and_kill(arguments, rename_count):
    command = [sys.executable, "-c", KILLED_COMMAND, str(rename_count), *arguments]
    assert subprocess.run(command).returncode == -9


@contextmanager
def limit_file_size(size):
    """A write past `size` fails part-way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_killed_attack_resumes_and_keeps_what_it_finished():
    assert main([*ATTACK, "--out", "expected"]) == 0
    run_and_kill([*ATTACK, "--out", "out"], 2 + 3 * 6 + 1)  # The job's entries, and six images.
    finished = {path: path.stat().st_ino for path in Path("out").glob("[ac]*/*")}
    assert len(finished) == 12 and all(Image.open(path).load() for path in finished)

    assert main([*ATTACK, "--out", "out"]) == 0
    assert read_files("out") == read_files("expected")
    assert finished == {path: path.stat().st_ino for path in finished}


def test_killed_fit_resumes_and_leaves_only_its_result(monkeypatch):
    assert main([*UNIVERSAL, "--out", "expected/p"]) == 0
    run_and_kill([*UNIVERSAL, "--out", "out/p"], 22)
    steps = []
    monkeypatch.setattr(topk, "universal", partial(topk.universal, observe=steps.append), False)
    assert main([*UNIVERSAL, "--out", "out/p"]) == 0
    assert len(steps) == 10 and os.listdir("out") == ["p"]
    assert torch.equal(*(topk.load_perturbation(f"{n}/p").values for n in ("out", "expected")))


@pytest.mark.parametrize(
    ("command", "limit", "repeat_count"), [(ATTACK, 300, 10), (ATTACK, 5000, 0), (APPLY, 5000, 0)]
)
def test_full_disk_is_explained_and_the_command_resumes(capsys, spy, command, limit, repeat_count):
    assert main([*command, "--out", "expected"]) == 0
    with limit_file_size(limit):
        assert main([*command, "--out", "out"]) == 2
    assert "cannot write out/" in capsys.readouterr().err
    visible = {name: data for name, data in read_files("out").items() if name[0] != "."}
    assert visible.items() <= read_files("expected").items()
    spy.counts.clear()
    assert main([*command, "--out", "out"]) == 0
    assert read_files("out") == read_files("expected") and sum(spy.counts) == repeat_count


@pytest.mark.parametrize("limit", [1000, 50_000], ids=["images", "checkpoint"])
def test_fit_on_a_full_disk_leaves_no_half_file(capsys, limit):
    with limit_file_size(limit):
        assert main([*UNIVERSAL, "--out", "out/p"]) == 2
    assert "File too large" in capsys.readouterr().err and not read_files("out")


def test_only_changed_or_missing_images_are_attacked_again(spy, read_rows):
    spy.hooks[2] = interrupt_command
    assert main([*ATTACK, "--out", "out"]) == 130 and len(read_rows()) == 6
    shutil.copy("in/deep/8.png", "in/deep/0.png")
    Path("out/adversarial/1.png").unlink()
    Path("in/deep/2.png").write_bytes(b"")
    assert main([*ATTACK, "--out", "out"]) == 1
    assert sum(spy.counts) == 6 + 4 + 2 and not list(Path("out").glob("*/2.png"))
    assert read_files("out")["clean/0.png"] == read_files("out")["clean/8.png"]


def test_output_inside_the_input_is_never_attacked(spy):
    spy.hooks[1] = interrupt_command
    assert [main([*ATTACK, "--out", "in/out"]) for _ in range(2)] == [130, 0]
    assert sum(spy.counts) == len(os.listdir("in/out/clean")) == 10
    assert main([*ATTACK, "--out", "in"]) == 0 and len(os.listdir("in/clean")) == 10


@pytest.mark.parametrize(
    ("options", "change_files", "message"),
    [
        (["-k", "2"], Mock(), "another --k"),
        (["--size", "8"], Mock(), "another --size"),
        (["--jpeg", "90"], Mock(), "another --jpeg"),
        ([], lambda: shutil.copy("in/a.jpg", "in/b.jpg"), "another list of images"),
        ([], lambda: os.truncate("out/.unfinished/1.gz", 90), "1.gz is damaged"),
    ],
)
def test_other_job_or_damaged_journal_is_refused_and_kept(
    capsys, spy, options, change_files, message
):
    spy.hooks[1] = interrupt_command
    assert main([*ATTACK, "--out", "out"]) == 130
    change_files()
    expected = read_files("out")
    assert main([*ATTACK, "--out", "out", *options]) == 2
    assert message in capsys.readouterr().err and read_files("out") == expected


@pytest.mark.parametrize("command", [ATTACK, APPLY], ids=["attack", "apply"])
def test_model_is_identified_by_its_logits_and_not_by_its_file(capsys, monkeypatch, command):
    command = [*command, "--out", "out", "--model", "model.py:build_function"]
    command += ["--device", "cpu"]  # The function's weights are on the CPU.
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", Mock(side_effect=KeyboardInterrupt))
        assert main(command) == 130
    with monkeypatch.context() as patch:
        patch.setenv("MODEL_SEED", "1")
        assert main(command) == 2 and "another model" in capsys.readouterr().err
    Path("renamed.py").write_text(Path("model.py").read_text() + "# A comment.")
    assert main([*command, "--model", "renamed.py:build"]) == 0


def test_changed_labels_are_attacked_again(spy, read_rows):
    cells = [Path(f"in/deep/{i}.png").read_bytes() for i in range(4)]
    spy.hooks[1] = interrupt_command
    for labels, exit_status in ([1, 1, 1, 1], 130), ([1, 2, 1, 1], 0):
        pq.write_table(pa.table({"image": cells, "label": labels}), "a.parquet")
        assert main(["attack", "a.parquet", *ATTACK[2:], "--out", "out"]) == exit_status
    assert [int(row["label"]) for row in read_rows()] == labels and spy.counts == [3, 2]


def test_second_command_cannot_share_the_output_directory(capsys, spy, read_rows):
    exit_statuses = []
    spy.hooks[0] = lambda: exit_statuses.append(main([*APPLY, "--out", "out"]))
    assert main([*ATTACK, "--out", "out"]) == 0 and exit_statuses == [2]
    assert "out is in use" in capsys.readouterr().err and len(read_rows()) == 10


def test_second_fit_cannot_share_the_output_file(capsys, monkeypatch):
    exit_statuses = []

    def start_second_fit(_snapshot):
        exit_statuses.append(main([*UNIVERSAL, "--out", "p"]))

    monkeypatch.setattr(topk, "universal", partial(topk.universal, observe=start_second_fit), False)
    assert main([*UNIVERSAL, "--steps", "2", "--out", "p"]) == 0 and set(exit_statuses) == {2}
    assert "p is in use" in capsys.readouterr().err


def test_files_are_written_while_the_next_chunk_is_attacked(spy, monkeypatch):
    is_attacking, encode_png = Event(), output._encode_png

    def wait_and_encode(image):
        assert is_attacking.wait(60)
        return encode_png(image)

    monkeypatch.setattr(output, "_encode_png", wait_and_encode)
    spy.hooks[1] = is_attacking.set
    assert main([*ATTACK, "--out", "out"]) == 0


def test_damaged_checkpoint_is_named(capsys):
    Path("p.checkpoint").write_bytes(Path("noise").read_bytes()[:100])
    assert main([*UNIVERSAL, "--out", "p"]) == 2
    assert "p.checkpoint is damaged" in capsys.readouterr().err


def test_damaged_table_is_named(capsys):
    cells = [Path(f"in/deep/{i}.png").read_bytes() for i in range(9)]
    pq.write_table(pa.table({"image": cells}), "t.parquet", write_page_checksum=True)
    with open("t.parquet", "r+b") as file:
        file.seek(2000)
        file.write(b"damage")
    assert main(["attack", "t.parquet", "--model", "model.py:build"]) == 2
    assert "t.parquet is damaged" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_images_are_refused_under_a_memory_cap():
    Image.new("1", (20_000, 20_000)).save("large.png")
    Image.new("1", (1, 10**6)).save("narrow.png")
    Image.new("RGB", (4000, 3000)).save("phone.jpg")
    script = """
import resource, sys, torch, topk.cli.attack
from topk.cli.main import main

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300 * 2**20,) * 2)
options = ["--model", "model.py:build", "--quiet", "--device", "cpu"]
print(main(["attack", "large.png", "narrow.png", "phone.jpg", *options]))
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    completed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert completed.stdout.splitlines() == ["No image could be read.", "1"]
    for reason in "exceeds limit", "times as long", "4000 x 3000 is over":
        assert reason in completed.stderr


def test_resumed_attack_keeps_its_mask_model(monkeypatch, read_rows):
    command = [*ATTACK, "--method", "uncertainty_attack", "--eps", "0.3", "--out", "out"]
    monkeypatch.setattr(topk, "fit_masks", partial(topk.fit_masks, steps=2), raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", Mock(side_effect=KeyboardInterrupt))
        assert main(command) == 130
    Path("out/clean/3.png").unlink()
    first = read_rows()
    monkeypatch.setattr(topk, "fit_masks", pytest.fail)
    assert main(command) == 0 and Path("out/clean/3.png").exists()
    assert [row["success"] for row in read_rows()] == [row["success"] for row in first]
