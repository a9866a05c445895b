"""The self-contained HTML page of `topk evaluate`."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from io import BytesIO
from itertools import combinations

from matplotlib.figure import Figure

from topk.core.metrics import Estimate
from topk.core.result import Result
from topk.evaluation import UPPER_BOUND_NOTE, RobustnessReport, format_eps
from topk.plotting import plot_examples

STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60em; margin: auto; padding: 1em }
h2, p { overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .8em; border-bottom: 1px solid #8886; text-align: right }
tr > :first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere; min-width: 6em }
small { display: block; opacity: .75; white-space: nowrap }
img { max-width: 100%; width: 42em }
.curves img { width: 29em }
@media (max-width: 600px) {
  th, td { padding: .3em; font-size: 13px }
  small { white-space: normal }
}
.warning { border-left: 4px solid #d55e00; padding-left: .8em }
"""


@dataclass(frozen=True)
class ModelSection:
    name: str
    report: RobustnessReport
    class_names: Sequence[str]
    examples: Sequence[Result]


def render_report(models: Sequence[ModelSection], skipped_count: int) -> str:
    """Return the page for `models`, whose reports share their images, ks, eps and norm."""
    first = models[0].report
    budgets = (0, *first.eps)
    columns = ["k", "clean", *(f"ε = {format_eps(eps, first.norm)}" for eps in first.eps)]
    skipped = f" ({skipped_count} more were unreadable or unlabelled)" if skipped_count else ""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Top-k robustness</title><style>{STYLE}</style><h1>Top-k robustness</h1>",
        f"<p>Top-k accuracy against the true labels of {len(first)} images{skipped}, when each may "
        f"be perturbed by up to ε in the L<sub>{'2' if first.norm == 2 else '∞'}</sub> norm. "
        f"Higher is better. Small print and bands show 95% intervals. <b>{UPPER_BOUND_NOTE}</b>",
        *(
            f'<p class="warning">{escape(model.name)}: {model.report.describe_limits()}'
            for model in models
            if model.report.unreliable_count
        ),
        "<h2>Accuracy</h2>",
        _render_table(
            ["model", *columns],
            (
                [model.name, k, *(model.report.estimate_accuracy(k, eps) for eps in budgets)]
                for k in first.distance
                for model in models
            ),
        ),
    ]
    if len(models) > 1:
        rows = (
            [f"{b.name} \N{MINUS SIGN} {a.name}", k]
            + [b.report.estimate_difference(a.report, k, eps) for eps in budgets]
            for k in first.distance
            for a, b in combinations(models, 2)
        )
        parts += [
            "<h2>Paired differences</h2><p>On the same images. A positive difference favours the "
            "model that is named first; it is in bold if its interval excludes zero.",
            _render_table(["models", *columns], rows, is_difference=True),
        ]
    parts += ['<h2>Accuracy against the budget</h2><div class="curves">']
    parts += [*(_render_curves(models, k) for k in first.distance), "</div>"]
    return "\n".join([*parts, *map(_render_model, models), "</html>"])


def _render_curves(models: Sequence[ModelSection], k: int) -> str:
    figure = Figure(figsize=(4.8, 3.3 + 0.22 * len(models)), layout="constrained")
    axes = figure.subplots()
    for model in models:
        model.report.plot_accuracy(axes, k, [other.report for other in models])
    axes.set_title(f"Top-{k}")
    axes.grid(alpha=0.3)
    names = [model.name[-50:] for model in models]
    legend = figure.legend(axes.lines, names, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return _render_figure(figure, f"Top-{k} accuracy of each model against the budget")


def _render_model(model: ModelSection) -> str:
    report, k = model.report, max(model.report.distance)
    rows = (
        (model.class_names[label], count, correct_count, format_eps(median, report.norm))
        for label, count, correct_count, median in map(dict.values, report.find_weakest_classes(k))
    )
    html = (
        f"<h2>{escape(model.name)}</h2><h3>Weakest classes</h3><p>By the median size of the "
        f"perturbation that removes the label from the top {k}. An image that is misclassified "
        "already, or whose gradient is unreliable, counts as 0."
    ) + _render_table(["class", "images", "correct when clean", "median distance"], rows)
    if not model.examples:
        return html
    examples = [result.get_examples(model.class_names.__getitem__)[0] for result in model.examples]
    figure = plot_examples(examples, f"Out of the top {k}: from a small to a large perturbation")
    alt = "Clean images, adversarial examples and their magnified perturbations"
    return f"{html}<h3>Examples</h3>{_render_figure(figure, alt)}"


def _render_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], is_difference: bool = False
) -> str:
    def render_cell(cell: object) -> str:
        if not isinstance(cell, Estimate):
            return f"<td>{escape(str(cell))}"
        spec = "+.1%" if is_difference else ".1%"
        value = format(cell.value, spec)
        if is_difference and not cell.low <= 0 <= cell.high:
            value = f"<b>{value}</b>"
        return f"<td>{value}<small>{cell.low:{spec}} to {cell.high:{spec}}</small>"

    head = "".join(f"<th>{column}" for column in columns)
    body = "\n".join(f"<tr>{''.join(map(render_cell, row))}" for row in rows)
    return f'<div class="scroll"><table><tr>{head}\n{body}</table></div>'


def _render_figure(figure: Figure, alt: str) -> str:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return f'<img alt="{alt}" src="data:image/png;base64,{b64encode(buffer.getvalue()).decode()}">'
