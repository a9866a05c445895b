"""The book's sources: its contents, the stored notebooks, and the examples of the manual."""

import csv
import doctest
import inspect
import re
import tomllib

import nbformat
import papermill
import pytest
import yaml
from bs4 import BeautifulSoup

import topk
from topk.lab.paths import ROOT
from topk.lab.reporting import pages, verdicts
from topk.lab.reporting.findings import Comparison, Finding

NOTEBOOK_PATHS = sorted((ROOT / "notebooks").glob("*.ipynb"))
CONTENTS = yaml.safe_load((ROOT / "_toc.yml").read_text())
PAGES = [CONTENTS["root"], *(c["file"] for part in CONTENTS["parts"] for c in part["chapters"])]
for_each_notebook = pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def notebooks():
    return {path.stem: nbformat.read(path, 4) for path in NOTEBOOK_PATHS}


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def extract_output_text(notebook):
    outputs = [output for cell in get_code_cells(notebook) for output in cell.outputs]
    html = " ".join(output.get("data", {}).get("text/html", "") for output in outputs)
    return " ".join(BeautifulSoup(html, "html.parser").get_text(" ").split())


def test_contents_list_every_page_and_notebook():
    paths = [*NOTEBOOK_PATHS, *(ROOT / "book").glob("*.md")]
    assert sorted(PAGES) == sorted(f"{path.parent.name}/{path.stem}" for path in paths)


@pytest.mark.parametrize(("paper", "figure_count"), [("topk", 8), ("uncertainty", 6)])
def test_every_table_and_figure_has_a_notebook(paper, figure_count):
    with (ROOT / "book" / "coverage.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["paper"] == paper]
    expected = {f"table-{number}" for number in range(1, 6)}
    expected |= {f"figure-{number}" for number in range(1, figure_count + 1)}
    assert {row["item"] for row in rows} == expected
    assert {ROOT / row["notebook"] for row in rows} <= set(NOTEBOOK_PATHS)


@for_each_notebook
def test_notebook_is_stored_executed_at_the_book_scale(path, notebooks):
    cells = get_code_cells(notebooks[path.stem])
    assert cells[0].source.startswith('scale = "book"')
    assert all(cell.execution_count for cell in cells)
    assert notebooks[path.stem].metadata["topk"]["scale"] == "book"


@for_each_notebook
def test_papermill_finds_every_parameter(path, notebooks):
    expected = re.findall(r"^\w+", get_code_cells(notebooks[path.stem])[0].source, re.MULTILINE)
    assert list(papermill.inspect_notebook(str(path))) == expected


def test_every_front_page_finding_is_stored_once(notebooks):
    keys = [finding.key for _, finding in pages.collect_records(notebooks, Finding)]
    assert len(keys) == len(set(keys))
    assert set(pages.FRONT_PAGE_FINDINGS) <= set(keys)


def test_claim_anchors_are_unique(notebooks):
    anchors = [claim.anchor for _, claim in pages.collect_records(notebooks, verdicts.Claim)]
    assert len(anchors) == len(set(anchors)) > 0


def test_overview_compares_values_of_both_papers(notebooks):
    comparisons = [item for _, item in pages.collect_records(notebooks, Comparison)]
    rates = [item for item in comparisons if item.metric == "rate"]
    assert {item.paper for item in rates} == {"topk", "uncertainty"}
    assert all(0 <= item.published <= 1 and 0 <= item.ours <= 1 for item in rates)


def test_readme_figures_occur_in_the_notebooks_that_they_cite(notebooks):
    section = read_page("README.md").split("## Results")[1].split("\n## ")[0]
    # A paragraph and the table after it form one block.
    blocks = re.split(r"\n\n(?!\|)|\n(?=- )", section)
    figure_count = 0
    for block in blocks:
        cited = re.findall(r"\(notebooks/(\S+)\.ipynb\)", block)
        stored = " ".join(extract_output_text(notebooks[name]) for name in cited)
        figures = re.findall(r"\d[\d,.]*%? \[[^\]]+\]|\d+\.\d+%?|\d+%(?! intervals)", block)
        missing = [f for f in figures if not re.search(rf"(?<![\d.]){re.escape(f)}(?!\d)", stored)]
        assert missing == [], cited
        figure_count += len(figures)
    assert figure_count > 0


def test_readme_links_resolve():
    targets = re.findall(r"\]\((?!https://)([^)#]+)", read_page("README.md"))
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_versions_agree():
    project = tomllib.loads(read_page("pyproject.toml"))["project"]
    assert yaml.safe_load(read_page("CITATION.cff"))["version"] == project["version"]
    assert re.findall(r"^## (.+)", read_page("CHANGELOG.md"), re.MULTILINE)[0] == project["version"]
    assert project["requires-python"] == f">={read_page('.python-version').strip()}"


def test_api_reference_has_an_example_for_every_public_name():
    entries = re.findall(r":: topk\.(\w+)[(\n][^#]*?```pycon\n>>>", read_page("book/api.md"))
    assert sorted(entries) == sorted(topk.__all__)


@pytest.mark.parametrize("name", topk.__all__)
def test_docstring_describes_every_parameter_and_the_result(name):
    member = getattr(topk, name)
    # A subclass's inherited fields are described in its base class.
    docstring = "\n".join(inspect.getdoc(base) for base in getattr(member, "__mro__", [member])[:2])
    parameters = inspect.signature(member).parameters
    assert [p for p in parameters if not re.search(rf"^ +\**{p}: ", docstring, re.MULTILINE)] == []
    assert inspect.isclass(member) or "\nReturns:\n" in docstring


def test_api_reference_examples_give_their_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(find_code_blocks(read_page("book/api.md"), "pycon"))
    examples = doctest.DocTestParser().get_doctest(source, {}, "api", None, None)
    assert doctest.DocTestRunner(verbose=False).run(examples).failed == 0


@pytest.mark.parametrize(
    "page", ["README.md", "book/library.md", "book/fitting.md", "book/masks.md"]
)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in find_code_blocks(read_page(page), "python"):
        exec(block, namespace)
    assert namespace["result"].success.all()


def test_manual_model_file_classifies_a_photo(tmp_path):
    (code,) = find_code_blocks(read_page("book/command-line.md"), "python")
    (tmp_path / "mine.py").write_text(code)
    named = topk.load_model(f"{tmp_path}/mine.py:build")
    espresso_index = 967
    coffee = topk.load_photos(prepare=named.prepare)[1:2] / 255
    assert named.model.eval()(coffee).argmax() == espresso_index
