"""HTML tables with a caption and an anchor, in a container that scrolls horizontally."""

import re
from collections.abc import Mapping, Sequence
from html import escape

import pandas as pd
from IPython.display import HTML, display

from topk.lab.reporting.text import render_markup

type Rows = Sequence[Mapping[str, object]] | pd.DataFrame


def render_id(anchor: str | None) -> str:
    """Return the HTML `id` attribute for `anchor`, or an empty string for None."""
    return f' id="{escape(anchor)}"' if anchor else ""


def _render_cell(value: object) -> str:
    first_line, *details = map(render_markup, re.split(r"\n| (?=\[[-+\d])", str(value)))
    return first_line + "".join(f"<br><small>{line}</small>" for line in details)


def render_table(rows: Rows, caption: str = "", anchor: str | None = None) -> str:
    """Render `rows` as HTML. In a cell, an interval or a further line is set in small print."""
    frame = pd.DataFrame(rows, dtype=object).fillna("").map(_render_cell)
    table = frame.rename(columns=_render_cell).to_html(index=False, escape=False, border=0)
    table = re.sub(r"\n *", "", table)  # Markdown would parse indented HTML as a code block.
    heading = f"<figcaption>{render_markup(caption)}</figcaption>" if caption else ""
    return (
        f'<figure class="result-table"{render_id(anchor)}>{heading}'
        f'<div class="table-scroll" tabindex="0">{table}</div></figure>'
    )


def display_table(rows: Rows, caption: str, anchor: str | None = None) -> None:
    """Display `rows` under `caption`. Claims refer to the table by `anchor`."""
    display(HTML(render_table(rows, caption, anchor)))
