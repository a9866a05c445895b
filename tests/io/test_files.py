import csv

import pytest

from topk.io.files import lock_output, write_csv


def test_lock_is_exclusive_and_leaves_nothing(tmp_path):
    output = tmp_path / "new/out"
    with lock_output(output, output / "lock"):
        with pytest.raises(ValueError, match="in use"), lock_output(output, output / "lock"):
            pytest.fail("the lock was acquired twice")
        assert (output / "lock").exists()
    assert not list(tmp_path.iterdir())


def test_csv_text_is_not_a_formula_and_numbers_are_unchanged(tmp_path):
    row = {"file": "=1.png", "name": " @a", "value": -1 / 3, "unlisted": 1}
    write_csv(tmp_path / "a.csv", [row], ["file", "name", "value", "missing"])
    _, cells = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert cells == ["./=1.png", "' @a", repr(-1 / 3), ""]
