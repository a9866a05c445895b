"""The generated parts of the front, claims and status pages, from the executed notebooks."""

import json
import os
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from topk.lab.maintenance import list_results
from topk.lab.reporting import figures, verdicts
from topk.lab.reporting.findings import Comparison, Finding
from topk.lab.reporting.records import read_records
from topk.lab.reporting.text import describe_scale, render_markup

type Notebooks = Mapping[str, Any]  # By name, in the order of the table of contents.

# The front page's findings, in order: each `Finding.key` with its topic.
FRONT_PAGE_FINDINGS = {
    "kfool-fooling-rate": "Out of the top k",
    "kfool-speed": "kFool's speed",
    "kuap-against-uap": "One perturbation for all images",
    "uncertainty-mask": "Attacking where the model is uncertain",
    "min-norm-against-peers": "Our minimum-norm attack",
    "universal-against-kuap": "Our universal attack",
    "sparse-against-mask": "Our sparse attack",
    "ordered-attack": "Choosing the top five",
}
_RATE_TOLERANCE = 0.1  # The overview figure's band around a published rate, as a fraction.
_NORM_TOLERANCE = 2.0  # Its band around a published norm, as a factor.


def write_pages(
    notebooks: Notebooks, scale: str, results_directory: Path, output_directory: Path
) -> None:
    """Create `output_directory` with the files that the book's pages include."""
    parts = {
        "scale": describe_scale(scale),
        "findings": render_findings(notebooks),
        "overview": render_overview(notebooks),
        "tally": render_tally(notebooks),
        "claims": render_claims(notebooks),
        "targets": render_targets(notebooks),
        "comparisons": render_comparisons(notebooks),
        "notebooks": render_runs(notebooks),
        "measurements": render_measurements(results_directory),
        "source": render_source_link(),
    }
    output_directory.mkdir()
    for name, text in parts.items():
        (output_directory / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    (output_directory / "front.avif").write_bytes(extract_slider_frame(notebooks["tutorial"]))


def collect_records[Record](
    notebooks: Notebooks, record_type: type[Record]
) -> list[tuple[str, Record]]:
    """Return every record of `record_type`, with the name of its notebook."""
    return [
        (name, record)
        for name, notebook in notebooks.items()
        for record in read_records(notebook, record_type)
    ]


def extract_slider_frame(notebook: Any) -> bytes:
    """Return the AVIF image that the slider of `notebook` shows initially."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    frame = re.search(r'<div><img src="data:image/avif;base64,([^"]+)', html)
    if frame is None:
        raise ValueError("the notebook has no slider with AVIF frames")
    return b64decode(frame[1])


def _get_title(notebook: Any) -> str:
    return notebook.cells[0].source.partition("\n")[0].removeprefix("# ")


def _render_link(text: str, notebook_name: str, anchor: str = "") -> str:
    fragment = f"#{escape(anchor)}" if anchor else ""
    return f'<a href="../notebooks/{notebook_name}.html{fragment}">{render_markup(text)}</a>'


def _render_table(rows: Iterable[Mapping[str, object]]) -> str:
    """Render `rows`, whose cells are HTML, on one line, so that Markdown leaves them unchanged."""
    table = pd.DataFrame(rows).to_html(index=False, escape=False, border=0)
    return f'<div class="table-scroll" tabindex="0">{re.sub(r"\n *", "", table)}</div>'


def render_findings(notebooks: Notebooks) -> str:
    """Render the `FRONT_PAGE_FINDINGS` as a list, each with a link to its evidence."""
    items = {
        finding.key: f"{render_markup(finding.sentence)} "
        + _render_link(_get_title(notebooks[name]), name, finding.evidence)
        for name, finding in collect_records(notebooks, Finding)
    }
    selected = (
        f"<li><b>{topic}.</b> {items[key]}</li>"
        for key, topic in FRONT_PAGE_FINDINGS.items()
        if key in items
    )
    return f'<ol class="findings">{"".join(selected)}</ol>'


def plot_comparisons(panels: Mapping[str, list[Comparison]]) -> Figure:
    """Plot our values against the published ones, with a panel for each title in `panels`."""
    figure, all_axes = figures.create_panels(len(panels), height=3.2)
    for axes, (title, comparisons) in zip(all_axes, panels.items(), strict=True):
        frame = pd.DataFrame(comparisons)
        if comparisons[0].metric == "rate":
            frame[["published", "ours", "low", "high"]] *= 100
            limits, unit = pd.Series([-3, 103]), " (%)"
            band = limits - 100 * _RATE_TOLERANCE, limits + 100 * _RATE_TOLERANCE
        else:
            values = pd.concat([frame.published, frame.ours])
            limits, unit = pd.Series([values[values > 0].min() / 2, values.max() * 2]), ""
            band = limits / _NORM_TOLERANCE, limits * _NORM_TOLERANCE
            axes.set(xscale="log", yscale="log")
        axes.fill_between(limits, *band, color="0.9", linewidth=0)
        axes.plot(limits, limits, color="0.5", linewidth=0.8)
        for (item, rows), marker in zip(frame.groupby("item"), "os^vDPX*<>", strict=False):
            errors = [(rows.ours - rows.low).clip(0), (rows.high - rows.ours).clip(0)]
            style = {"fmt": marker, "markersize": 3.5, "elinewidth": 0.7, "alpha": 0.8}
            label = str(item).replace("-", " ").capitalize()
            axes.errorbar(rows.published, rows.ours, errors, label=label, **style)
        axes.set(title=title, xlabel=f"published{unit}", ylabel=f"ours{unit}")
        axes.set(xlim=tuple(limits), ylim=tuple(limits))
        axes.legend(fontsize=7, handletextpad=0.1, labelspacing=0.2, borderpad=0.2)
    return figure


def render_overview(notebooks: Notebooks) -> str:
    """Render the figure of published against reproduced rates and norms."""
    comparisons = [comparison for _, comparison in collect_records(notebooks, Comparison)]
    titles = {
        ("topk", "rate"): "Top-k paper: fooling rates",
        ("topk", "norm"): "Top-k paper: norms",
        ("uncertainty", "rate"): "Uncertainty paper: rates",
    }
    panels = {
        title: selected
        for key, title in titles.items()
        if (selected := [item for item in comparisons if (item.paper, item.metric) == key])
    }
    if not panels:
        return "No run at this scale has a published counterpart."
    rates = [item for item in comparisons if item.metric == "rate" and item.published is not None]
    close_count = sum(abs(item.ours - (item.published or 0)) <= _RATE_TOLERANCE for item in rates)
    caption = (
        "Each point is one published value against ours, with our 95% interval. On the diagonal "
        f"they agree. The band is {100 * _RATE_TOLERANCE:g} percentage points to either side for "
        f"rates, and contains {close_count} of {len(rates)}; for norms it is a factor of "
        f"{_NORM_TOLERANCE:g}. Experiments that we did not run are left out."
    )
    alt = "Scatter plots of our values against the published values of both papers."
    return figures.render_figure(plot_comparisons(panels), alt, caption, "overview")


def render_comparisons(notebooks: Notebooks) -> str:
    """Render a table of every published value beside ours."""
    rows = []
    for name, item in collect_records(notebooks, Comparison):
        spec = ".1%" if item.metric == "rate" else ".3g"
        source = f"{verdicts.PAPERS[item.paper]}, {item.item.replace('-', ' ').capitalize()}"
        interval = f"[{item.low:{spec}}, {item.high:{spec}}]"
        link = _render_link(item.name, name, item.evidence)
        rows.append(
            {
                "value": f"{link}<br><small>{source}</small>",
                "published": format(item.published, spec),
                "ours": f"{item.ours:{spec}}<br><small>{interval}</small>",
            }
        )
    return f"<details><summary>All {len(rows)} values</summary>{_render_table(rows)}</details>"


def render_tally(notebooks: Notebooks) -> str:
    """Render the count of each verdict on the papers' claims, and of our targets by status."""
    claims = collect_records(notebooks, verdicts.Claim)
    counts = Counter((claim.paper, claim.verdict) for _, claim in claims)
    rows = [
        {"claims": f'<a href="claims.html#claims-{paper}">{title}</a>'}
        | {verdict: counts[paper, verdict] for verdict in verdicts.VERDICTS}
        for paper, title in verdicts.PAPERS.items()
        if paper != "ours"  # Our methods are counted by their targets.
    ]
    statuses = Counter(target.status for _, target in collect_records(notebooks, verdicts.Target))
    return (
        f'{_render_table(rows)}\n\n<p>Of the <a href="claims.html#targets">{statuses.total()} '
        f"targets for our own methods</a>, we met {statuses['met']}, missed {statuses['missed']} "
        f"and did not run {statuses['not run']}.</p>"
    )


def render_claims(notebooks: Notebooks) -> str:
    """Render every claim under its paper's heading, with a link to its evidence."""
    claims = collect_records(notebooks, verdicts.Claim)
    blocks = []
    for paper, title in verdicts.PAPERS.items():
        blocks.append(f"(claims-{paper})=\n## {title}")
        for name, claim in claims:
            if claim.paper == paper:
                link = _render_link(_get_title(notebooks[name]), name, claim.evidence)
                html = claim.render_html(f"Evidence: {link}")
                blocks.append(html.replace("<details open>", "<details>"))
    return "\n\n".join(blocks)


def render_targets(notebooks: Notebooks) -> str:
    """Render a table of our targets, each with a link to its evidence."""
    return _render_table(
        {
            "target": render_markup(target.statement),
            "status": _render_link(target.status, name, target.evidence),
            "measured": render_markup(target.measured).replace("\n", "<br>"),
        }
        for name, target in collect_records(notebooks, verdicts.Target)
    )


def render_runs(notebooks: Notebooks) -> str:
    """Render a table of each notebook's last run, and the package versions of those runs."""
    runs = {name: notebook.metadata["topk"] for name, notebook in notebooks.items()}
    versions = list(dict.fromkeys(run["versions"] for run in runs.values()))
    table = _render_table(
        {"notebook": _render_link(_get_title(notebooks[name]), name)}
        | {field: escape(str(run[field])) for field in ("scale", "seconds", "commit", "date")}
        | {"versions": 1 + versions.index(run["versions"]), "device": escape(run["device"])}
        | {"download": f'<a href="../_sources/notebooks/{name}.ipynb" download>ipynb</a>'}
        for name, run in runs.items()
    )
    legend = (f"Versions {i}: {_format_versions(text)}." for i, text in enumerate(versions, 1))
    return "\n\n".join([table, *legend])


def render_measurements(results_directory: Path) -> str:
    """Render a table of the devices and package versions behind the stored results."""
    frames = [
        pd.read_parquet(path, columns=["device", "versions", "commit"]).assign(path=path)
        for path in list_results(results_directory)
    ]
    if not frames:
        return "None are stored at this scale."
    return _render_table(
        {
            "device": escape(device),
            "experiments": rows.path.nunique(),
            "commits": rows.commit.nunique(),
            "versions": escape(_format_versions(versions)),
        }
        for (device, versions), rows in pd.concat(frames).groupby(["device", "versions"])
    )


def render_source_link() -> str:
    """Link to the repository when GitHub Actions builds the book, or else to the code listing."""
    repository = os.environ.get("GITHUB_REPOSITORY")
    url = f"https://github.com/{repository}" if repository else "../_modules/index.html"
    return f'<p>The <a href="{escape(url)}">source code</a> is under the MIT licence.</p>'


def _format_versions(versions_json: str) -> str:
    return ", ".join(f"{name} {version}" for name, version in json.loads(versions_json).items())
