"""The rule that gives every claim its verdict, and the record of our own targets."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape

from topk.core.metrics import Estimate
from topk.lab.reporting.records import display_records
from topk.lab.reporting.tables import render_table
from topk.lab.reporting.text import format_count, format_estimate, render_markup

PAPERS = {
    "topk": "The top-k paper",
    "uncertainty": "The uncertainty paper",
    "assumed": "What the papers assume, but do not test",
    "ours": "Our methods",
}
VERDICTS = ("holds", "does not hold", "inconclusive", "not tested")
HOLDS, DOES_NOT_HOLD, INCONCLUSIVE, NOT_TESTED = VERDICTS
_CLAIMS_PAGE = "../book/claims.html"
_MAX_EXPANDED_CASES = 6  # A claim with more cases starts with its table collapsed.


def decide_verdict(
    estimate: Estimate | None, at_least: float = -math.inf, at_most: float = math.inf
) -> str:
    """Decide whether the interval of `estimate` lies inside or outside [`at_least`, `at_most`]."""
    if estimate is None or not estimate.n:
        return NOT_TESTED
    if at_least <= estimate.low and estimate.high <= at_most:
        return HOLDS
    if estimate.high < at_least or estimate.low > at_most:
        return DOES_NOT_HOLD
    return INCONCLUSIVE


def combine_verdicts(verdicts: Iterable[str]) -> str:
    """Return the verdict of at least half of the tested cases, if no case has the opposite one."""
    tested = [verdict for verdict in verdicts if verdict != NOT_TESTED]
    if not tested:
        return NOT_TESTED
    decisive = [verdict for verdict in tested if verdict != INCONCLUSIVE]
    if len(set(decisive)) == 1 and 2 * len(decisive) >= len(tested):
        return decisive[0]
    return INCONCLUSIVE


@dataclass(frozen=True)
class Case:
    """One setting in which a claim is tested.

    Attributes:
        estimate: The claim's quantity, or None if it was not measured.
        published: The paper's value of the quantity.
        control: The same quantity, measured without the claimed cause.
        confounded: Whether something other than the claimed cause can explain `estimate`.
        note: Why the case is confounded or not tested.
    """

    name: str
    estimate: Estimate | None
    published: float | str | None = None
    control: Estimate | None = None
    confounded: bool = False
    note: str = ""

    def decide_verdict(self, at_least: float, at_most: float) -> str:
        """Apply `decide_verdict`. A result that the control shows too is inconclusive."""
        verdict = decide_verdict(self.estimate, at_least, at_most)
        control_in_range = self.control is not None and at_least <= self.control.value <= at_most
        if verdict != NOT_TESTED and (self.confounded or (verdict == HOLDS and control_in_range)):
            return INCONCLUSIVE
        return verdict

    def format_row(self, spec: str) -> dict[str, str]:
        """Return the case's table cells, with numbers in the format `spec`."""
        published = "" if self.published is None else self.published
        return {
            "case": f"{self.name}\n{self.note}".strip(),
            "published": published if isinstance(published, str) else format(published, spec),
            "ours": format_estimate(self.estimate, spec) if self.estimate else "not run",
            "control": format_estimate(self.control, spec) if self.control else "",
            "n": f"{self.estimate.n:,}" if self.estimate else "",
        }


@dataclass(frozen=True)
class Claim:
    """A tested claim as stored in a notebook. `rows` holds each case's cells and verdict."""

    paper: str
    statement: str
    rule: str
    control: str
    evidence: str
    rows: list[dict[str, str]]

    @property
    def verdict(self) -> str:
        return combine_verdicts(row["verdict"] for row in self.rows)

    @property
    def tally(self) -> str:
        counts = Counter(row["verdict"] for row in self.rows)
        parts = ", ".join(
            f"{verdict} in {counts[verdict]}" for verdict in VERDICTS if counts[verdict]
        )
        cases = format_count(len(self.rows), "case")
        return f"{cases}: {parts}" if len(counts) > 1 else cases

    @property
    def anchor(self) -> str:
        return "-".join(["claim", *re.findall(r"[a-z0-9]+", self.statement.lower())])

    def render_html(self, links_html: str) -> str:
        """Render the statement, verdict, rule and cases, followed by `links_html`."""
        columns = ("case", "verdict", "ours", "published", "control", "n")
        used = [column for column in columns if any(row[column] for row in self.rows)]
        table = render_table([{column: row[column] for column in used} for row in self.rows])
        rule = render_markup(f"Rule: {self.rule} Control: {self.control or 'none.'}")
        return (
            f'<div class="claim {self.verdict.replace(" ", "-")}" id="{self.anchor}">'
            f"<p>{render_markup(self.statement)} <b>{self.verdict.capitalize()}</b> "
            f"({self.tally}).</p><p><small>{rule}</small></p>"
            f"<details{' open' * (len(self.rows) <= _MAX_EXPANDED_CASES)}>"
            f"<summary>Cases</summary>{table}</details>"
            f'<p class="claim-links">{links_html}</p></div>'
        )


def display_claim(
    paper: str,
    statement: str,
    *,
    quantity: str,
    control: str,
    evidence: str,
    cases: Iterable[Case],
    at_least: float = -math.inf,
    at_most: float = math.inf,
    spec: str = ".2f",
) -> None:
    """Test the claim that `quantity` lies in [`at_least`, `at_most`]; display and export it.

    Args:
        paper: A key of `PAPERS`.
        statement: The claim in plain words.
        quantity: What the cases estimate, as a noun phrase.
        control: What excludes a trivial explanation. Without one, no case is decisive.
        evidence: The anchor of a table or figure in the same notebook.
        spec: The format of the quantity.
    """
    limits = {"at least": at_least, "at most": at_most}
    bounds = [f"{name} {limit:{spec}}" for name, limit in limits.items() if math.isfinite(limit)]
    if paper not in PAPERS:
        raise ValueError(f"paper must be one of {list(PAPERS)}, got {paper!r}")
    if not bounds or at_least > at_most:
        raise ValueError(f"at_least={at_least} and at_most={at_most} must bound a nonempty range")
    if not control:
        cases = [replace(case, confounded=True) for case in cases]
    rows = [
        case.format_row(spec) | {"verdict": case.decide_verdict(at_least, at_most)}
        for case in cases
    ]
    rule = f"{quantity} is {' and '.join(bounds)}."
    claim = Claim(paper, statement, rule, control, evidence, rows)
    links = (
        f'<a href="#{escape(evidence)}">Evidence</a> · '
        f'<a href="{_CLAIMS_PAGE}#{claim.anchor}">Back to all claims</a>'
    )
    display_records(claim.render_html(links), [claim])


@dataclass(frozen=True)
class Target:
    """A goal for one of our methods, and its measurement. `met` is None if it was not run."""

    statement: str
    measured: str
    met: bool | None
    evidence: str = ""

    @property
    def status(self) -> str:
        return "not run" if self.met is None else "met" if self.met else "missed"


def display_targets(targets: Sequence[Target], evidence: str) -> None:
    """Display `targets` as met or missed, and export them. `evidence` is an anchor."""
    records = [  # `bool` converts NumPy's booleans, which JSON cannot store.
        replace(target, met=None if target.met is None else bool(target.met), evidence=evidence)
        for target in targets
    ]
    rows = [
        {"target": target.statement, "measured": target.measured, "status": target.status}
        for target in records
    ]
    link = f'<p class="claim-links"><a href="{_CLAIMS_PAGE}#targets">Back to all targets</a></p>'
    display_records(render_table(rows, "Our targets") + link, records)
