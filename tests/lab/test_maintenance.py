import subprocess

import nbformat
import pytest

from topk.lab import maintenance, runner, store
from topk.lab.experiments import config, revisions
from topk.lab.experiments.cache import find_results, load_results
from topk.lab.experiments.config import ExperimentConfig


@pytest.fixture
def base(tmp_path, monkeypatch):
    def compute_value(config, *, value=0, dependency=None):
        return {"value": value}

    monkeypatch.setitem(config.KINDS, "value", config.ExperimentKind(compute_value, False))
    return ExperimentConfig(directory=tmp_path / "results")


def add_parameter(monkeypatch):
    kind = config.ExperimentKind(lambda _, *, value=0, dependency=None, added=5: {}, False)
    monkeypatch.setitem(config.KINDS, "value", kind)


def test_migration_re_keys_results_and_dependencies_for_an_added_parameter(base, monkeypatch):
    def define_experiment():
        return base.define("value", timed=True, value=2, dependency=base.define("value", value=1))

    rows = load_results(define_experiment())
    add_parameter(monkeypatch)
    assert find_results(define_experiment()) is None
    assert len(maintenance.migrate_results(base.directory)) == 2
    assert find_results(define_experiment()).equals(rows)
    assert maintenance.migrate_results(base.directory) == []
    assert len(maintenance.list_results(base.directory)) == 2


def test_migration_does_not_revive_results_of_an_earlier_revision(base, monkeypatch):
    load_results(base.define("value", dependency=base.define("value", "inner")))
    add_parameter(monkeypatch)
    monkeypatch.setitem(revisions.REVISIONS, "inner", 2)
    assert maintenance.migrate_results(base.directory) == []


@pytest.fixture
def notebook(base, tmp_path):
    """Its record names the committed result with value 0. That with value 1 is committed too."""
    for value in 0, 1:
        load_results(base.define("value", timed=True, value=value))
    identity = "-c user.name=test -c user.email=test@example.org -c commit.gpgsign=false"
    for command in "init -q", "add .", f"{identity} commit -qm results":
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("value = 0")])
    notebook.metadata["topk"] = {
        "scale": "book",
        "code": maintenance.hash_code_cells(notebook),
        "results": [base.define("value", timed=True).key],
    }
    nbformat.write(notebook, tmp_path / "example.ipynb")
    return tmp_path / "example.ipynb"


def test_prune_deletes_only_unused_results_that_git_can_restore(base, notebook):
    load_results(base.define("value", value=2))
    deleted, kept = maintenance.prune_results([notebook], base.directory)
    remaining = [store.read(path)[1].value[0] for path in maintenance.list_results(base.directory)]
    assert (len(deleted), len(kept), sorted(remaining)) == (1, 1, [0, 2])


@pytest.mark.parametrize(
    "change",
    [
        lambda notebook: notebook.metadata.pop("topk"),
        lambda notebook: notebook.cells[0].update(source="value = 1"),
        lambda notebook: notebook.metadata["topk"]["results"].append("value/uncommitted"),
    ],
    ids=["no record", "edited code", "missing result"],
)
def test_prune_refuses_an_outdated_record(base, notebook, change):
    content = nbformat.read(notebook, 4)
    change(content)
    nbformat.write(content, notebook)
    with pytest.raises(ValueError, match="run example --scale book"):
        maintenance.prune_results([notebook], base.directory)
    assert len(maintenance.list_results(base.directory)) == 2


def test_the_repository_stores_exactly_the_results_that_its_notebooks_use():
    directory = store.ROOT / "results"
    committed = store.run_git("ls-files", "results").split()
    unused = maintenance.find_unused_results(runner.find_notebooks(), directory)
    assert committed and not {store.ROOT / name for name in committed} & set(unused)
