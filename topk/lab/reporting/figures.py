"""Figures in one style, with a color per method from Okabe and Ito's and Tol's palettes."""

import math
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from html import escape
from io import BytesIO
from typing import Any

import seaborn as sns
from IPython.display import HTML, display
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from topk.core.metrics import Estimate
from topk.lab.reporting.tables import render_id
from topk.lab.reporting.text import METHOD_NAMES, render_markup

# Methods share a style if they play the same role: ours are blue, the papers' red, random grey.
_STYLES = [
    ("#0072B2", "o", ["min_norm", "universal", "sparse"]),
    ("#D55E00", "s", ["kfool", "kuap", "unc+delta"]),
    ("#009E73", "^", ["deepfool", "uap", "sal+delta"]),
    ("#E69F00", "v", ["fgsm", "superdeepfool", "adv+delta"]),
    ("#CC79A7", "D", ["sga", "topk_cw"]),
    ("#56B4E9", "P", ["topk_pgd", "delta"]),
    ("#882255", "<", ["alma"]),
    ("#999933", ">", ["pdpgd"]),
    ("#44AA99", "h", ["minimal_apgd"]),
    ("#000000", "X", ["ddn"]),
    ("#808080", "*", ["fmn", "random", "rand+delta"]),
]
COLORS = {method: color for color, _, methods in _STYLES for method in methods}
MARKERS = {method: marker for _, marker, methods in _STYLES for method in methods}

_PAGE_WIDTH, _PHONE_WIDTH = 8.0, 3.8  # In inches.
_MAX_LISTED_CLASSES, _MAX_CLASS_NAME_LENGTH = 7, 22


def create_panels(columns: int = 1, rows: int = 1, height: float = 3.3) -> tuple[Figure, Any]:
    """Create a figure of the page's width with rows of `height` inches; return its axes flat."""
    sns.set_theme(
        "paper", "ticks", font_scale=1.05, rc={"axes.spines.top": False, "axes.spines.right": False}
    )
    figure = Figure(figsize=(min(_PAGE_WIDTH, 5.5 * columns), height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).ravel()


def get_shades(count: int) -> list[Any]:
    """Return `count` colors from light to dark, for an ordered series."""
    return list(sns.color_palette("crest", count))


def plot_estimates(
    axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], method: str, **style: Any
) -> None:
    """Plot `estimates` with their intervals in the style of `method`, which `style` overrides."""
    errors = [
        [max(0, estimate.value - estimate.low) for estimate in estimates],
        [max(0, estimate.high - estimate.value) for estimate in estimates],
    ]
    defaults: dict[str, Any] = {
        "label": METHOD_NAMES.get(method, method),
        "color": COLORS.get(method),
        "marker": MARKERS.get(method, "o"),
    }
    values = [estimate.value for estimate in estimates]
    axes.errorbar(x, values, errors, capsize=2, **(defaults | style))


def _get_legend_handles(figure: Figure) -> dict[str, Any]:
    return {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }


def add_legend(figure: Figure, columns: int = 4) -> None:
    """Add one legend below `figure`, with each label of its panels once."""
    handles = _get_legend_handles(figure)
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=columns)


def annotate_top_classes(
    axes: Axes, logits: Tensor, label: Tensor, count: int, get_name: Callable[[int], str]
) -> None:
    """List the top `count` classes under an image, with `label` in bold."""
    top_classes = logits.topk(min(count, _MAX_LISTED_CLASSES)).indices.tolist()
    for rank, index in enumerate(top_classes, 1):
        style: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
        if index == label:
            style |= {"weight": "bold", "color": COLORS["kfool"]}
        line = f"{rank}. {get_name(index)}"[:_MAX_CLASS_NAME_LENGTH]
        axes.annotate(line, (0, 0), (0, -10 * rank), parse_math=False, fontsize=8, **style)


def highlight_pixels(image: Tensor, pixels: Tensor) -> Tensor:
    """Return `image` in light grey as RGB, with `pixels` (H x W booleans) in color."""
    color = image.new_tensor(to_rgb(COLORS["kfool"])).view(3, 1, 1)
    return color.where(pixels, 0.45 + 0.55 * image.mean(0))


def reflow_panels(figure: Figure, columns: int) -> Figure:
    """Return a copy of `figure` at a phone's width, with its panels in `columns` columns.

    A figure whose axes are not the cells of one grid, such as one with a color bar, is returned
    unchanged.
    """
    grids = {axes.get_gridspec() for axes in figure.axes}
    grid = grids.pop()
    if grids or grid is None or len(figure.axes) > grid.nrows * grid.ncols:
        return figure
    row_count = math.ceil(len(figure.axes) / columns)
    row_height = figure.get_figheight() / grid.nrows
    if any(axes.images for axes in figure.axes):  # An image's height follows its width.
        row_height += _PHONE_WIDTH / columns - figure.get_figwidth() / grid.ncols
    narrow = deepcopy(figure)
    narrow.set_size_inches(_PHONE_WIDTH, row_height * row_count)
    cells = narrow.add_gridspec(row_count, columns)
    for index, axes in enumerate(narrow.axes):
        axes.set_subplotspec(cells[index])
    legends, narrow.legends = narrow.legends, []
    for legend in legends:
        labels = [label.get_text() for label in legend.get_texts()]
        # A legend's own handles lack the markers of error bars, so the panels' take precedence.
        handles = map(_get_legend_handles(narrow).get, labels, legend.legend_handles)
        narrow.legend(list(handles), labels, loc="outside lower center", ncols=2)
    return narrow


def _encode_figure(figure: Figure, photo: bool, dpi: int) -> str:
    """Return a data URL: AVIF for a `photo`, otherwise a PNG with a palette."""
    rendered, encoded = BytesIO(), BytesIO()
    # Constrained layout can clip the labels of fixed-aspect axes. A manual layout keeps its size.
    bounds = "tight" if figure.get_constrained_layout() else None
    figure.savefig(rendered, dpi=dpi, format="png", bbox_inches=bounds)
    image = Image.open(rendered).convert("RGB")
    if photo:
        image.save(encoded, "avif", quality=65, subsampling="4:4:4", speed=8)
    else:
        image.quantize(method=Image.Quantize.MAXCOVERAGE).save(encoded, "png")
    return (
        f"data:image/{'avif' if photo else 'png'};base64,{b64encode(encoded.getvalue()).decode()}"
    )


def render_image(figure: Figure, alt: str, photo: bool = False) -> str:
    """Return `figure` as an HTML `img` element. The book drops the alt text of a plain output."""
    return f'<img src="{_encode_figure(figure, photo, dpi=110)}" alt="{escape(alt)}">'


def render_figure(
    figure: Figure,
    alt: str,
    caption: str,
    anchor: str | None = None,
    photo: bool = False,
    phone_columns: int | None = None,
) -> str:
    """Render `figure` as HTML, with a second layout of `phone_columns` for narrow screens.

    `phone_columns` defaults to 1 for a chart. A `photo` by default has no second layout.
    """
    source = ""
    if phone_columns or not photo:
        narrow = reflow_panels(figure, phone_columns or 1)
        if narrow is not figure:
            url = _encode_figure(narrow, photo, dpi=160)
            source = f'<source media="(max-width: 600px)" srcset="{url}">'
    return (
        f'<figure class="result-figure {"photo" if photo else "chart"}"{render_id(anchor)}>'
        f"<picture>{source}{render_image(figure, alt, photo)}</picture>"
        f"<figcaption>{render_markup(caption)}</figcaption></figure>"
    )


def display_figure(*arguments: Any, **options: Any) -> None:
    """Display the HTML of `render_figure`, which takes the same arguments."""
    display(HTML(render_figure(*arguments, **options)))


def display_slider(
    name: str, frames: Mapping[int, str], start: int, caption: str, anchor: str | None = None
) -> None:
    """Display one of `frames` (from `render_image`) at a time, selected by a range input."""
    values = list(frames)
    script = (
        f"this.nextElementSibling.value = {values}[this.value]; this.closest('figure')"
        ".querySelectorAll('div').forEach((frame, i) => frame.hidden = i != this.value)"
    )
    control = (
        f'<label>{render_markup(name)} <input type="range" max="{len(values) - 1}" '
        f'autocomplete="off" value="{values.index(start)}" oninput="{escape(script)}"> '
        f"<output>{start}</output></label>"
    )
    images = "".join(
        f"<div{' hidden' * (value != start)}>{image}</div>" for value, image in frames.items()
    )
    html = (
        f'<figure class="slider"{render_id(anchor)}>{control}{images}'
        f"<figcaption>{render_markup(caption)}</figcaption></figure>"
    )
    display(HTML(html))
