"""The file format. The fixtures are files that commit 5293147 stored, one of each kind."""

from math import inf
from pathlib import Path

import pandas as pd
import pytest
import torch

from topk.lab import store
from topk.lab.experiments.config import ExperimentConfig

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(
    ("name", "expected_fields", "expected_parameters"),
    [
        ("attack", ("attack", "ddn", "resnet18.tv_in1k", 5), {"norm": 2, "gamma": 0.02}),
        ("trial", ("trial", "pgd", "resnet32-delta", 1), {"region": "learned", "kappa": 1}),
        ("agreement", ("agreement", "pgd", "lenet", 1), {"bayesian": "lenet-bayes", "eps": 0.3}),
        ("fit", ("fit", "universal", "resnet18.tv_in1k", 3), {"steps": 25, "eps": 10 / 255}),
        ("ranks", ("ranks", "ranks", "convnet", 1), {"perturbation": None}),
        ("function_timing", ("function_timing", "pgd", "resnet20", 3), {}),
    ],
)
def test_format_1_opens_whole(name, expected_fields, expected_parameters):
    path = FIXTURES / f"{name}.parquet"
    config, rows = store.read(path)
    assert (config.kind, config.method, config.model, config.k) == expected_fields
    assert expected_parameters.items() <= config.parameters.items()
    pd.testing.assert_frame_equal(rows, pd.read_parquet(path))


def test_a_written_file_keeps_its_experiment_and_dtypes(tmp_path):
    config = ExperimentConfig(model="lenet", data="mnist").define("attack", "kfool", norm=inf)
    rows = store.read(FIXTURES / "attack.parquet")[1]
    store.write(tmp_path / "new.parquet", config, rows)
    read_config, read_rows = store.read(tmp_path / "new.parquet")
    assert read_config == config
    pd.testing.assert_frame_equal(read_rows, rows)
    assert (tmp_path / "new.parquet").stat().st_size < (FIXTURES / "attack.parquet").stat().st_size


def test_a_truncated_file_is_named(tmp_path):
    path = tmp_path / "truncated.parquet"
    path.write_bytes((FIXTURES / "attack.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{path.name} is corrupt"):
        store.read(path)


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 3)
        store.write(tmp_path / "new.parquet", ExperimentConfig(), pd.DataFrame({"value": [1]}))
    with pytest.raises(ValueError, match="has format 3; this topk reads 2: upgrade topk"):
        store.read(tmp_path / "new.parquet")


def test_cpus_with_and_without_bfloat16_are_different_devices(monkeypatch):
    names = set()
    for has_bfloat16 in False, True:
        capabilities = {"cpu_name": "AMD EPYC", "avx512_bf16": has_bfloat16}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda result=capabilities: result)
        names.add(store.describe_device(torch.device("cpu")).partition(",")[0])
    assert names == {"AMD EPYC", "AMD EPYC with bfloat16"}
