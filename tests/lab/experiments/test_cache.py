"""The cache key, and loading or computing rows."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf

import nbformat
import pandas as pd
import pytest
import torch

import topk
from topk.lab import paths, store
from topk.lab.data import datasets
from topk.lab.experiments import attacks, cache, config, revisions
from topk.lab.experiments.cache import MissingResult, find_results, load_comparison, load_results
from topk.lab.experiments.config import ExperimentConfig
from topk.lab.models import zoo


@pytest.fixture
def base(tmp_path):
    return ExperimentConfig(
        model="convnet", data="cifar10-tiny", k=2, count=10, scale="quick", directory=tmp_path
    )


@pytest.fixture
def chunks(monkeypatch):
    """Registers the kind "sums" with chunks of 4 images, and records each (offset, size)."""
    computed = []

    def compute_sums(config, model, images, labels, *, offset=0):
        computed.append((offset, len(images)))
        return {"sum": images.flatten(1).sum(1) + offset, "label": labels}

    monkeypatch.setitem(config.KINDS, "sums", config.ExperimentKind(compute_sums))
    monkeypatch.setattr(cache, "_get_chunk_size", lambda _: 4)
    return computed


@pytest.fixture
def use_device(monkeypatch):
    """Returns a function that makes the cache see another device."""
    provenance = store.get_provenance()

    def set_device(device_type, name):
        monkeypatch.setattr(cache, "_get_device_tag", lambda: f"{device_type}_{name}")
        monkeypatch.setattr(store, "get_provenance", lambda: provenance | {"device": name})

    return set_device


def test_equal_experiments_have_one_key_however_they_are_written(base):
    explicit = base.limit(3).define("attack", "kfool", norm=2.0, steps=100, uint8=False)
    assert explicit.key == base.replace(scale="book").define("attack", "kfool").key
    assert ExperimentConfig.from_json(explicit.to_json()).key == explicit.key


def test_the_key_is_the_same_on_every_machine():
    fields = {"kind": "attack", "method": "kfool", "parameters": {"norm": inf, "eps": 8 / 255}}
    assert ExperimentConfig(data="mnist", **fields).key == "attack/mnist-kfool-k1-b99882788016"


def test_everything_that_determines_the_results_changes_the_key(base, monkeypatch):
    keys = []
    for change in {}, {"k": 3}, {"split": "train"}, {"data": "cifar10"}, {"model": "lenet"}:
        keys.append(base.replace(**change).define("attack", "kfool").key)
    for options in {"norm": inf}, {"uint8": True}, {"seed": 1}, {"steps": 3}, {"timed": True}:
        keys.append(base.define("attack", "kfool", **options).key)
    keys.append(base.limit(3).define("attack", "kfool", timed=True).key)
    monkeypatch.setitem(topk.kfool.__kwdefaults__, "steps", 7)
    keys.append(base.define("attack", "kfool").key)
    for name in "kfool", "attack":
        monkeypatch.setitem(revisions.REVISIONS, name, 99)
        keys.append(base.define("attack", "kfool").key)
    assert len(set(keys)) == len(keys)


def test_a_second_models_weights_and_a_dependencys_revision_change_the_key(base, monkeypatch):
    def get_key():
        masks = base.define("masks")
        return base.define("trial", "pgd", region="learned", masks=masks, transfer="lenet").key

    keys = [get_key()]
    get_path = zoo.get_weights_path
    monkeypatch.setattr(zoo, "get_weights_path", lambda n: get_path(n.replace("lenet", "convnet")))
    keys.append(get_key())
    monkeypatch.setitem(revisions.REVISIONS, "masks", 99)
    assert len({*keys, get_key()}) == 3


@pytest.mark.parametrize(
    ("kind", "method", "options", "message"),
    [
        ("attack", "kfool", {"step": 3}, "kfool has no parameter step: it has .*steps"),
        ("attack", "fgsm", {}, "fgsm requires the parameter eps"),
        ("attack", "kfool", {"steps": object()}, "cannot be a object"),
        ("atack", "kfool", {}, "unknown kind of experiment 'atack'"),
    ],
)
def test_invalid_definitions_are_rejected(base, kind, method, options, message):
    with pytest.raises(ValueError, match=message):
        load_results(base.define(kind, method, **options))


def test_an_interrupted_run_resumes_and_a_finished_one_is_read(base, chunks, monkeypatch):
    experiment, write_table = base.define("sums"), store.pq.ParquetWriter.write_table

    def fill_disk(writer, table):
        if len(table) > 4:
            raise OSError("No space left on device")
        write_table(writer, table)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
        patch.setattr(store.pq.ParquetWriter, "write_table", fill_disk)
        load_results(experiment)
    assert len(list((base.directory / "sums").iterdir())) == 1
    chunks.clear()

    rows = load_results(experiment)
    assert rows["sum"].tolist() == base.load_data()[0].flatten(1).sum(1).tolist()
    assert load_results(experiment).equals(rows) and len(load_results(experiment.limit(3))) == 3
    assert chunks == [(0, 4), (0, 2)]
    assert {"device", "versions", "commit", "date"} <= set(rows)


def test_concurrent_requests_compute_each_chunk_once(base, chunks, monkeypatch):
    compute_rows = cache.compute_rows
    monkeypatch.setattr(cache, "compute_rows", lambda *a: time.sleep(0.05) or compute_rows(*a))
    experiments = [base.define("sums", offset=offset) for offset in (0, 1, 0, 1)]
    with ThreadPoolExecutor(4) as pool:
        frames = list(pool.map(load_results, experiments))
    assert sorted(chunks) == [(0, 2), (0, 4), (0, 4), (1, 2), (1, 4), (1, 4)]
    assert frames[0].equals(frames[2]) and (frames[1]["sum"] == frames[0]["sum"] + 1).all()


def test_stored_only_raises_instead_of_computing(base, chunks, monkeypatch):
    load_results(base.limit(4).define("sums"))
    monkeypatch.setenv(cache.STORED_ONLY_VARIABLE, "1")
    assert len(load_results(base.limit(4).define("sums"))) == 4
    with pytest.raises(MissingResult, match="--stored-only"):
        load_results(base.define("sums"))
    assert find_results(base.define("sums")) is None and chunks == [(0, 4)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests the rule for a CPU")
def test_a_cpu_computes_gpu_experiments_except_in_the_books_default_run(base, chunks, monkeypatch):
    pair = [base.replace(scale="book").define("sums", offset=offset) for offset in (0, 1)]
    load_results(pair[0])
    assert cache.load_on_gpu(pair) is None and len(chunks) == 3
    assert cache.load_on_gpu([base.define("external", "peer")]) is None
    computed = cache.load_on_gpu([pair[0], pair[1].replace(tracked=False)])
    assert cache.load_on_gpu(pair)[1].equals(computed[1])
    monkeypatch.setenv(cache.LONG_VARIABLE, "1")
    assert cache.load_on_gpu([pair[0].define("sums", timed=True)]) is None
    assert len(cache.load_on_gpu([pair[0].define("sums", offset=2)])[0]) == base.count


@pytest.mark.parametrize("per_image", [True, False])
def test_other_images_under_the_same_name_are_refused(base, monkeypatch, per_image):
    kind = config.ExperimentKind(lambda *_: {"value": range(10)}, per_image)
    monkeypatch.setitem(config.KINDS, "values", kind)
    load_results(base.define("values"))
    images, labels = base.load_data()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: (images.flip(0), labels))
    with pytest.raises(ValueError, match="other cifar10-tiny images"):
        load_results(base.define("values"))


def test_stored_results_need_no_data_and_new_ones_name_the_missing_file(base, chunks, monkeypatch):
    experiment = base.replace(data="imagenet").define("sums")
    rows = load_results(base.define("sums"))
    store.write(base.directory / f"{experiment.key}.parquet", experiment, rows)
    monkeypatch.setenv("TOPK_DATA", str(base.directory))
    assert load_results(experiment).equals(rows)
    with pytest.raises(paths.MissingData, match=f"{base.directory}/imagenet/test-00000.parquet"):
        load_results(experiment.replace(count=11))


def test_a_cpu_reads_a_gpus_timings_and_another_gpu_measures_its_own(base, chunks, use_device):
    pair = [base.limit(8).define("sums", timed=True, offset=offset) for offset in (0, 1)]

    def get_devices(configs, device_type=None):
        return set(pd.concat(load_comparison(configs, device_type)).device)

    use_device("cuda", "first")
    assert get_devices(pair) == {"first"}
    assert chunks == [(0, 4), (1, 4), (0, 4), (1, 4)]
    with pytest.raises(MissingResult, match="no single cpu device"):
        get_devices(pair, "cpu")
    use_device("cpu", "laptop")
    assert get_devices(pair) == {"first"} and len(chunks) == 4
    assert get_devices([*pair, base.define("sums", timed=True)]) == {"laptop"}
    assert get_devices(pair) == {"first"} and get_devices(pair, "cpu") == {"laptop"}
    use_device("cuda", "second")
    assert get_devices(pair) == {"second"}


def test_an_external_measurement_fixes_the_device_of_its_comparison(base, chunks, use_device):
    pair = [base.define("external", "peer", timed=True, steps=60), base.define("sums", timed=True)]
    use_device("cuda", "first")
    with pytest.raises(MissingResult):
        load_comparison(pair)
    cache.import_results(pair[0], {"l2": torch.ones(10)}, versions={"peer": "abc"})
    assert '"peer": "abc"' in load_comparison(pair)[0].versions[0]
    use_device("cuda", "second")
    assert set(pd.concat(load_comparison(pair)).device) == {"first"}


@pytest.mark.parametrize(
    ("commit", "tracked", "expected"),
    [
        ("1234567", True, "results"),
        ("1234567", False, "build/book/results"),
        ("1234567-dirty", True, "build/book/results"),
        ("unknown", True, "build/book/results"),
    ],
)
def test_only_committed_code_writes_tracked_results(
    base, chunks, tmp_path, monkeypatch, commit, tracked, expected
):
    provenance = store.get_provenance() | {"commit": commit}
    monkeypatch.setattr(store, "get_provenance", lambda: provenance)
    monkeypatch.setattr(paths, "ROOT", tmp_path)
    experiment = base.replace(scale="book", directory=None, tracked=tracked).define("sums")
    assert load_results(experiment).equals(find_results(experiment))
    assert list(tmp_path.rglob("*.parquet")) == [tmp_path / expected / f"{experiment.key}.parquet"]


def test_a_zero_gradient_is_not_counted_as_robust(base, monkeypatch):
    model = zoo.load_model(base.model)

    def detach_bright_images(images):  # The second image is bright.
        is_bright = images.mean((1, 2, 3), keepdim=True) > 0.56
        return model(torch.where(is_bright, images.detach(), images))

    monkeypatch.setattr(zoo, "load_model", lambda _: detach_bright_images)
    rows = attacks.measure_attack(base.limit(2), "kfool")
    assert rows.fooled.tolist() == [True, False] and not rows.robust.any()


NOTEBOOK_CODE = """
from pathlib import Path
from topk.core.distributed import get_process_group
from topk.lab.experiments.cache import load_results
from topk.lab.experiments.config import ExperimentConfig, register_experiment

@register_experiment("offset", per_image=False)
def compute_offset(config):
    return {"offset": 10 + get_process_group().rank}

@register_experiment("process")
def compute_process(config, model, images, labels, *, offset):
    return {"process": load_results(offset).offset[0] + get_process_group().rank, "label": labels}

base = ExperimentConfig(model="convnet", data="cifar10-tiny", directory=Path("results"))
for count in 1, 6:
    rows = load_results(base.replace(count=count).define("process", offset=base.define("offset")))
print(rows.process.tolist(), rows.label.tolist())
"""


def test_torchrun_processes_share_a_notebooks_images(tmp_path):
    cells = [nbformat.v4.new_code_cell(NOTEBOOK_CODE)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    path = tmp_path / "shared.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    (tmp_path / "run.py").write_text(
        "from pathlib import Path\nfrom topk.lab.runner import execute_notebook\n"
        "execute_notebook(Path('shared.ipynb'), Path('shared.ipynb'), {})"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, "run.py"], cwd=tmp_path, env=environment, check=True, timeout=300)
    (cell,) = nbformat.read(path, 4).cells
    assert cell.outputs[0].text == "[10, 10, 10, 10, 11, 11] [3, 8, 8, 0, 6, 6]\n"
