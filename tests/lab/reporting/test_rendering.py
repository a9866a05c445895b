import re
from base64 import b64decode
from io import BytesIO

import pytest
from PIL import Image

from topk.core.metrics import Estimate
from topk.lab.reporting import figures, tables, text


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        (r"$\rho_\infty$", "<i>\N{GREEK SMALL LETTER RHO}</i><sub>∞</sub>"),
        (r"$\mathrm{FR}_{15}$ at $k<2^n$", "FR<sub>15</sub> at <i>k</i>&lt;2<sup><i>n</i></sup>"),
        ("`<min_norm>` & <script>", "<code>&lt;min_norm&gt;</code> &amp; &lt;script&gt;"),
        ("$5 or $6", "$5 or $6"),
    ],
)
def test_markup_typesets_symbols_and_escapes_text(markup, expected):
    assert text.render_markup(markup) == expected


def test_unsupported_tex_command_is_refused():
    with pytest.raises(ValueError, match="frobnicate"):
        text.render_markup(r"$\frobnicate$")


def test_estimates_are_formatted_without_nan():
    assert text.format_rate([True] * 9 + [False]) == "90.0% [59.6, 98.2]"
    assert text.format_mean([120]) == "120"
    assert text.format_mean([]) == "no images"
    assert text.format_count(1, "pass", "passes") == "1 pass"


def test_table_has_a_caption_an_anchor_and_untruncated_escaped_cells():
    rows = [{"<a>": "0.5 [0.4, 0.6]\npublished: 1"}, {"$k$": "x" * 200}]
    html = tables.render_table(rows, "A <caption>", "table-1")
    assert 'id="table-1"><figcaption>A &lt;caption&gt;</figcaption>' in html
    assert "0.5<br><small>[0.4, 0.6]</small><br><small>published: 1</small>" in html
    assert "<th>&lt;a&gt;</th><th><i>k</i></th>" in html and "x" * 200 in html


def test_chart_has_a_one_column_layout_for_phones(read_notebook):
    figure, panels = figures.create_panels(3)
    for axes in panels:
        figures.plot_estimates(axes, [1], [Estimate(1, 0, 2, 3)], "kfool")
    figures.add_legend(figure)
    figures.display_figure(figure, "Alt text", "Caption")
    html = read_notebook().cells[0].outputs[0].data["text/html"]
    narrow, wide = (
        Image.open(BytesIO(b64decode(data))) for data in re.findall(r'base64,([^"]+)', html)
    )
    assert narrow.height > 2 * narrow.width and wide.width > 2 * wide.height
    assert [label.get_text() for label in figure.legends[0].get_texts()] == ["kFool"]


def test_figure_with_a_color_bar_keeps_its_layout():
    figure, panels = figures.create_panels(2)
    figure.colorbar(panels[0].imshow([[0, 1]]))
    assert figures.reflow_panels(figure, 1) is figure
