"""Formatting of estimates and sentences, and the inline markup of tables and captions."""

import math
import re
from html import escape
from html.entities import name2codepoint

from IPython.display import HTML, display
from numpy.typing import ArrayLike

from topk.core.metrics import Estimate, estimate_mean, estimate_rate
from topk.lab.reporting.statistics import estimate_fraction

METHOD_NAMES = {
    "kfool": "kFool",
    "min_norm": "min_norm",
    "reference_kfool": "reference kFool",
    "deepfool": "DeepFool",
    "fgsm": "FGSM",
    "topk_pgd": "Top-k PGD",
    "topk_cw": "Top-k CW",
    "ddn": "DDN",
    "fmn": "FMN",
    "superdeepfool": "SuperDeepFool",
    "alma": "ALMA",
    "pdpgd": "PDPGD",
    "minimal_apgd": "minimal APGD",
    "random": "random signs",
    "uap": "UAP",
    "kuap": "kUAP",
    "universal": "universal",
    "sga": "SGA",
    "none": "no attack",
    "delta": "delta",
    "recolor": "ReColor",
    "sparse": "sparse",
    **{
        f"{mask}+{threat_model}": f"{mask_name} + {threat_model_name}"
        for mask, mask_name in {
            "unc": "Unc.",
            "adv": "Loss only",
            "sal": "Saliency",
            "rand": "Rand.",
        }.items()
        for threat_model, threat_model_name in {"delta": "delta", "recolor": "ReColor"}.items()
    },
}

# HTML and TeX share the names of Greek letters and of `times`; these commands differ.
_TEX_SYMBOLS = {name: chr(code) for name, code in name2codepoint.items()} | {
    "infty": "∞",
    "leq": "≤",
    "geq": "≥",
    "approx": "≈",
    "ell": "\N{SCRIPT SMALL L}",
}
_TEX_TOKEN = re.compile(r"([_^]|\\mathrm)(\{[^{}]*\}|\\[A-Za-z]+|.)|\\([A-Za-z]+)|(.)")


def _render_tex_token(token: re.Match[str]) -> str:
    operator, argument, command, character = token.groups()
    if operator:
        content = argument.strip("{}")
        if operator == r"\mathrm":
            return escape(content)
        tag = "sub" if operator == "_" else "sup"
        return f"<{tag}>{_TEX_TOKEN.sub(_render_tex_token, content)}</{tag}>"
    if command and command not in _TEX_SYMBOLS:
        raise ValueError(f"unsupported TeX command \\{command} in {token.string!r}")
    symbol = _TEX_SYMBOLS[command] if command else character
    return f"<i>{symbol}</i>" if symbol.isalpha() else escape(symbol)


def render_markup(text: str) -> str:
    r"""Convert `text` to HTML: backticks mark code, dollar signs symbols, and the rest is escaped.

    Symbols are a subset of TeX that needs no MathJax: Greek letters, `_`, `^` and `\mathrm`.
    """
    parts = re.split(r"(`[^`]+`|\$[^$\s](?:[^$]*[^$\s])?\$)", text)
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = [
        f"<code>{escape(span[1:-1])}</code>"
        if span.startswith("`")
        else _TEX_TOKEN.sub(_render_tex_token, span[1:-1])
        for span in parts[1::2]
    ]
    return "".join(parts)


def format_estimate(estimate: Estimate, spec: str = ".2f") -> str:
    """Format a value and its interval, omitting what is undefined."""
    if math.isnan(estimate.value):
        return "undefined" if estimate.n else "no images"
    value, low, high = (
        format(number, spec).removesuffix(".")
        for number in (estimate.value, estimate.low, estimate.high)
    )
    return value if math.isnan(estimate.low) else f"{value} [{low.strip('%')}, {high.strip('%')}]"


def format_rate(outcomes: ArrayLike) -> str:
    """Format the rate of true `outcomes` in percent, with enough digits to resolve one image."""
    estimate = estimate_rate(outcomes)
    return format_estimate(estimate, ".2%" if estimate.n > 1000 else ".1%")


def format_fraction(values: ArrayLike) -> str:
    """Format the mean of per-image fractions in percent."""
    return format_estimate(estimate_fraction(values), ".1%")


def format_mean(values: ArrayLike) -> str:
    """Format the mean of non-negative `values` to three significant digits."""
    return format_estimate(estimate_mean(values, nonnegative=True), "#.3g")


def format_with_published(cell: str, published: float | None, spec: str = "g") -> str:
    """Append the `published` value, if there is one, to a table cell."""
    return cell if published is None else f"{cell}\npublished: {published:{spec}}"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format `count` with its noun. `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def display_markdown(sentence: str) -> None:
    """Display a paragraph of computed text, in the markup of `render_markup`."""
    display(HTML(f"<p>{render_markup(sentence)}</p>"))


def describe_scale(scale: str, imagenet: bool = True) -> str:
    """Describe the limits of results at `scale`. `imagenet` says whether they use ImageNet."""
    notes = {
        "quick": "Its samples are too small for a verdict: a few packaged images serve for both "
        "tuning and testing, budgets are cut, and our convnets stand in for the CIFAR-10 ResNets.",
        "book": "Its ImageNet images are an easy sample, so expect larger norms and "
        "lower universal fooling rates than published." * imagenet,
        "paper": "It uses the whole test sets, or 8,000 images for localized attacks.",
    }
    return f"This page was computed at the {scale} scale. {notes[scale]}".strip()


def display_scale_note(scale: str, imagenet: bool = True) -> None:
    """Display `describe_scale`, and the meaning of bracketed numbers."""
    display_markdown(f"{describe_scale(scale, imagenet)} Brackets hold 95% confidence intervals.")
