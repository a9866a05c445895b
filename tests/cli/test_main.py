import gc
import subprocess
import sys
from argparse import ArgumentTypeError
from importlib import metadata
from unittest.mock import Mock

import pytest

from topk.cli.main import main, parse_fraction


@pytest.mark.parametrize(
    ("text", "expected"), [("8/255", 8 / 255), ("0.5/255", 0.5 / 255), ("1e-2", 0.01), ("3", 3)]
)
def test_fraction_is_parsed(text, expected):
    assert parse_fraction(text) == expected


@pytest.mark.parametrize("text", ["", "1/", "1/0", "1/2/3", "nan", "1e999999999", "0,5"])
def test_invalid_fraction_is_refused(text):
    with pytest.raises(ArgumentTypeError, match="10/255"):
        parse_fraction(text)


def test_empty_path_is_not_the_working_directory(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["attack", ""])
    assert "the path is empty" in capsys.readouterr().err


def test_version_works_without_an_installed_package(monkeypatch, capsys):
    monkeypatch.setattr(metadata, "version", Mock(side_effect=metadata.PackageNotFoundError))
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert "not installed" in capsys.readouterr().out


def test_exception_in_the_model_file_gives_status_2_and_its_traceback(capsys):
    assert main(["attack", "in", "--model", "model.py:raise_error"]) == 2
    errors = capsys.readouterr().err
    assert "in raise_error" in errors and "KeyError: 'fc.weight'" in errors


def test_garbage_collector_is_restored():
    """Frozen objects are never finalized, which nanobind extensions report as leaks at exit."""
    expected = gc.get_freeze_count(), gc.get_threshold(), gc.isenabled()
    assert main(["attack", "missing"]) == 2
    assert (gc.get_freeze_count(), gc.get_threshold(), gc.isenabled()) == expected


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "topk", "attack", "--help"]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--targets" in completed.stdout and "torch" not in completed.stderr
