import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output
from papermill import PapermillExecutionError

from topk.lab import maintenance, runner
from topk.lab.experiments.attacks import build_configs
from topk.lab.experiments.cache import USAGE_LOG_VARIABLE, load_results
from topk.lab.experiments.config import KINDS, ExperimentConfig, ExperimentKind


def write_notebook(path, parameters, *cells):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    first = new_code_cell(parameters, metadata={"tags": ["parameters"]})
    nbformat.write(new_notebook(cells=[first, *cells], metadata={"kernelspec": kernel}), path)
    return path


@pytest.fixture
def notebook(tmp_path):
    log_key = f"import os\nprint('kind/key', file=open(os.environ['{USAGE_LOG_VARIABLE}'], 'a'))"
    cells = map(new_code_cell, [log_key, "print(6 // k)"])
    return write_notebook(tmp_path / "demo.ipynb", "k = 1", *cells)


def test_parameters_take_effect_results_are_recorded_and_no_path_is_stored(notebook, tmp_path):
    runner.execute_notebook(notebook, notebook, {"k": 2})
    executed = nbformat.read(notebook, 4)
    assert executed.cells[-1].outputs[0].text == "3\n"
    assert executed.metadata.topk.results == ["kind/key"]
    assert executed.metadata.topk.code == maintenance.hash_code_cells(executed)
    assert str(tmp_path) not in notebook.read_text()


def test_a_stored_results_dependencies_are_logged_as_used(tmp_path, monkeypatch):
    kind = ExperimentKind(lambda _, *, dependency=None: {"value": 1}, per_image=False)
    monkeypatch.setitem(KINDS, "value", kind)
    inner = ExperimentConfig(directory=tmp_path).define("value")
    outer = inner.define("value", dependency=inner)
    load_results(outer)
    monkeypatch.setenv(USAGE_LOG_VARIABLE, str(tmp_path / "usage.log"))
    load_results(outer)
    assert (tmp_path / "usage.log").read_text().split() == [outer.key, inner.key]


def test_a_misspelt_parameter_or_a_failed_run_changes_nothing(notebook):
    before = notebook.read_bytes()
    with pytest.raises(ValueError, match="no parameter K: it has k"):
        runner.execute_notebook(notebook, notebook, {"K": 2})
    with pytest.raises(PapermillExecutionError):
        runner.execute_notebook(notebook, notebook, {"k": 0})
    assert notebook.read_bytes() == before


@pytest.mark.parametrize(
    ("scale", "changes", "is_stored"),
    [("book", {}, True), ("book", {"k": 2}, False), ("quick", {}, False), ("paper", {}, False)],
)
def test_only_the_default_book_run_replaces_a_stored_notebook(scale, changes, is_stored):
    (notebook,) = runner.find_notebooks(["topk-table-1"])
    assert (runner.get_output_path(notebook, scale, changes) == notebook) == is_stored
    assert build_configs(scale, "mnist", **changes)[0].tracked == (not changes)


def test_notebooks_are_in_the_order_of_the_table_of_contents():
    names = [path.stem for path in runner.find_notebooks()]
    assert names.index("tutorial") < names.index("topk-table-1") < names.index("benchmark")


@pytest.mark.parametrize(("stored_text", "exit_code"), [("0.25\n", 0), ("0.26\n", 1)])
def test_check_compares_only_deterministic_cells(tmp_path, monkeypatch, stored_text, exit_code):
    monkeypatch.setattr(runner, "_prepare_quick_run", lambda: None)
    varying, deterministic = (
        new_code_cell(code, execution_count=1, outputs=[new_output("stream", text=text)])
        for code, text in [
            ("assert scale == 'quick'\nprint(scale)", "book\n"),
            ("print(1 / 4)", stored_text),
        ]
    )
    path = write_notebook(tmp_path / "demo.ipynb", "scale = 'book'", varying)
    with pytest.raises(ValueError, match="no cell tagged 'deterministic'"):
        runner.check_notebooks([path])
    deterministic.metadata.tags = ["deterministic"]
    write_notebook(path, "scale = 'book'", varying, deterministic)
    assert runner.check_notebooks([path]) == exit_code
