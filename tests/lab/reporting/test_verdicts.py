import math

import numpy as np
import pytest

from topk.core.metrics import Estimate
from topk.lab.reporting import findings, verdicts
from topk.lab.reporting.records import read_records
from topk.lab.reporting.verdicts import Case, Claim, Target

BELOW, ACROSS, ABOVE = (Estimate(value, value - 0.2, value + 0.2, 9) for value in (0.5, 0.9, 1.5))
CLAIM = {"quantity": "the ratio", "control": "A baseline.", "evidence": "table", "at_most": 1}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("", BELOW), "holds"),
        (Case("", ABOVE), "does not hold"),
        (Case("", ACROSS), "inconclusive"),
        (Case("", Estimate(0.5, math.nan, math.nan, 1)), "inconclusive"),
        (Case("", Estimate(math.nan, math.nan, math.nan, 0)), "not tested"),
        (Case("", None, confounded=True), "not tested"),
        (Case("", BELOW, control=ABOVE), "holds"),
        (Case("", BELOW, control=ACROSS), "inconclusive"),
        (Case("", ABOVE, confounded=True), "inconclusive"),
    ],
)
def test_case_verdict_needs_a_decisive_interval_and_control(read_notebook, case, expected):
    verdicts.display_claim("topk", "A claim.", cases=[case], **CLAIM)
    (claim,) = read_records(read_notebook(), Claim)
    assert claim.verdict == expected


def test_two_sided_range_excludes_both_sides():
    decided = [verdicts.decide_verdict(estimate, 0.71, 1.2) for estimate in (BELOW, ACROSS, ABOVE)]
    assert decided == ["does not hold", "inconclusive", "does not hold"]
    assert verdicts.decide_verdict(ACROSS, 0.6, 1.2) == "holds"


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        (["holds", "not tested", "not tested"], "holds"),
        (["holds", "inconclusive"], "holds"),
        (["holds", "inconclusive", "inconclusive"], "inconclusive"),
        (["holds", "holds", "does not hold"], "inconclusive"),
        (["does not hold", "inconclusive"], "does not hold"),
        ([], "not tested"),
    ],
)
def test_claim_verdict_combines_its_cases(cases, expected):
    assert verdicts.combine_verdicts(cases) == expected


def test_claim_without_a_control_is_inconclusive(read_notebook):
    verdicts.display_claim("topk", "A claim.", cases=[Case("", BELOW)], **CLAIM | {"control": ""})
    assert read_records(read_notebook(), Claim)[0].verdict == "inconclusive"


def test_claim_without_a_bound_is_refused():
    with pytest.raises(ValueError, match="at_most=inf"):
        verdicts.display_claim("topk", "A claim.", cases=[], **CLAIM | {"at_most": math.inf})


def test_claim_is_escaped_and_links_to_its_evidence_and_the_claims_page(read_notebook):
    cases = [Case("<u>", BELOW, published=0.0), Case("other", None)]
    verdicts.display_claim("topk", "It <works>.", cases=cases, **CLAIM)
    html = read_notebook().cells[0].outputs[0].data["text/html"]
    assert "<works>" not in html and "<u>" not in html
    assert 'href="#table"' in html and 'claims.html#claim-it-works"' in html
    assert "<td>0.00</td>" in html and "(2 cases: holds in 1, not tested in 1)" in html


def test_targets_findings_and_comparisons_are_read_back(read_notebook):
    verdicts.display_targets([Target("", "", met) for met in (np.True_, np.False_, None)], "speed")
    findings.display_finding("key", "A sentence.", "table")
    pairs = [(0.4, BELOW), (None, BELOW), (0.4, Estimate(0.5, math.nan, math.nan, 1))]
    findings.export_comparisons(
        [findings.Comparison.from_estimate("topk", "", "", "rate", *pair) for pair in pairs],
        "table",
    )
    notebook = read_notebook()
    assert [target.status for target in read_records(notebook, Target)] == [
        "met",
        "missed",
        "not run",
    ]
    assert read_records(notebook, findings.Finding) == [
        findings.Finding("key", "A sentence.", "table")
    ]
    (comparison,) = read_records(notebook, findings.Comparison)
    assert (comparison.published, comparison.ours, comparison.evidence) == (0.4, 0.5, "table")
