"""Headline findings and published-against-reproduced pairs, exported for the front page."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from topk.core.metrics import Estimate
from topk.lab.reporting.records import display_records
from topk.lab.reporting.text import render_markup


@dataclass(frozen=True)
class Finding:
    """One sentence with its numbers. `key` is unique in the book; `evidence` is an anchor."""

    key: str
    sentence: str
    evidence: str


@dataclass(frozen=True)
class Comparison:
    """A published value and ours. `metric` is "rate" (a fraction), "norm" or "ratio"."""

    paper: str
    item: str
    name: str
    metric: str
    published: float | None
    ours: float
    low: float
    high: float
    evidence: str = ""

    @classmethod
    def from_estimate(
        cls,
        paper: str,
        item: str,
        name: str,
        metric: str,
        published: float | None,
        estimate: Estimate,
    ) -> "Comparison":
        """Create a comparison with the value and interval of `estimate`."""
        return cls(
            paper, item, name, metric, published, estimate.value, estimate.low, estimate.high
        )


def display_finding(key: str, sentence: str, evidence: str) -> None:
    """Display `sentence` and export it as a `Finding`."""
    html = f'<p class="finding">{render_markup(sentence)}</p>'
    display_records(html, [Finding(key, sentence, evidence)])


def export_comparisons(comparisons: Iterable[Comparison], evidence: str) -> None:
    """Export the `comparisons` that have a published value and an interval. Nothing is visible."""
    complete = [
        replace(comparison, evidence=evidence)
        for comparison in comparisons
        if comparison.published is not None and math.isfinite(comparison.high - comparison.low)
    ]
    display_records("<span hidden></span>", complete)
