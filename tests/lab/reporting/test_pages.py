import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from topk.core.metrics import Estimate
from topk.lab.reporting import findings, pages, records, verdicts
from topk.lab.reporting.findings import Comparison


@pytest.fixture
def notebooks(monkeypatch):
    """One notebook with two claims, three targets, two findings and three comparisons."""
    cell = nbformat.v4.new_code_cell()

    def capture_output(html, metadata):
        data = {"text/html": html.data}
        cell.outputs.append(nbformat.v4.new_output("display_data", data, metadata=metadata))

    monkeypatch.setattr(records, "display", capture_output)
    cases = [verdicts.Case("MNIST", Estimate(0.5, 0.4, 0.6, 100))]
    common = {"quantity": "The ratio", "control": "Noise.", "evidence": "table", "cases": cases}
    verdicts.display_claim("topk", "It is small.", at_most=1, **common)
    verdicts.display_claim("uncertainty", "It is large.", at_least=1, **common)
    verdicts.display_targets(
        [verdicts.Target("Under <1 s", "2 s\n(n=3)", met) for met in (True, False, False)], "speed"
    )
    findings.display_finding("kfool-fooling-rate", "kFool fools <all> images.", "table")
    findings.display_finding("not-on-the-front-page", "A detail.", "table")
    comparisons = [
        Comparison("topk", "table-1", "close", "rate", 0.9, 0.85, 0.8, 0.88),
        Comparison("topk", "table-4", "far", "rate", 0.7, 0.4, 0.3, 0.5),
        Comparison("topk", "table-2", "norm", "norm", 0.01, 0.02, 0.015, 0.025),
    ]
    findings.export_comparisons(comparisons, "table")
    title = nbformat.v4.new_markdown_cell("# Table 1\n\nText.")
    return {"example": nbformat.v4.new_notebook(cells=[title, cell])}


def parse_html(html):
    return BeautifulSoup(html, "html.parser")


def get_cell_texts(document):
    return [[cell.text for cell in row.select("td")] for row in document.select("tbody tr")]


def test_front_page_lists_only_the_selected_findings(notebooks):
    (item,) = parse_html(pages.render_findings(notebooks)).select("li")
    assert "kFool fools <all> images." in item.text
    assert (item.a.text, item.a["href"]) == ("Table 1", "../notebooks/example.html#table")


def test_tally_counts_verdicts_and_missed_targets(notebooks):
    document = parse_html(pages.render_tally(notebooks))
    counts = ["".join(row[1:]) for row in get_cell_texts(document)]
    assert counts == ["1000", "0100", "0000"]
    assert "we met 1, missed 2 and did not run 0" in document.text


def test_targets_keep_their_status_and_link(notebooks):
    document = parse_html(pages.render_targets(notebooks))
    statuses = ["met", "missed", "missed"]
    assert get_cell_texts(document) == [["Under <1 s", status, "2 s(n=3)"] for status in statuses]
    assert document.a["href"] == "../notebooks/example.html#speed"


def test_overview_counts_the_rates_within_its_band(notebooks):
    assert "contains 1 of 2" in parse_html(pages.render_overview(notebooks)).figcaption.text


def test_overview_plots_published_values_on_the_horizontal_axis():
    comparison = Comparison("topk", "table-4", "far", "rate", 0.7, 0.4, 0.3, 0.5)
    (axes,) = pages.plot_comparisons({"Rates": [comparison]}).axes
    assert axes.containers[0].lines[0].get_xydata().tolist() == [[70, 40]]


def test_measurements_are_counted_by_device(tmp_path):
    for name, device in {"a": "cpu", "b": "cpu", "c": "gpu"}.items():
        columns = {"device": device, "versions": '{"torch": "2"}', "commit": ["abc", "def"]}
        pd.DataFrame(columns).to_parquet(tmp_path / f"{name}.parquet")
    rows = get_cell_texts(parse_html(pages.render_measurements(tmp_path)))
    assert rows == [["cpu", "2", "2", "torch 2"], ["gpu", "1", "2", "torch 2"]]
