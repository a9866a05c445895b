import math

from topk.core.metrics import Estimate
from topk.lab.reporting.targets import assess_target, create_point_estimate


def test_one_case_outside_the_range_is_a_miss_and_is_named():
    cases = {"a": Estimate(0.9, 0.8, 1.1, 32), "b": Estimate(1.03, 1.01, 1.05, 16)}
    target = assess_target("", cases, at_most=1.02, spec=".2f")
    assert target.met is False
    assert target.measured == "met in 1 of 2 cases\nworst: 1.03 [1.01, 1.05], b; n=16 images"
    assert assess_target("", cases, at_least=0.9, at_most=1.03).met
    assert ", a;" in assess_target("", cases, at_least=0.5).measured


def test_an_undefined_value_is_a_miss_and_no_case_is_not_run():
    assert assess_target("", {"a": create_point_estimate(math.nan, 0)}, at_most=1).met is False
    assert assess_target("", {}, at_most=1).status == "not run"


def test_some_of_the_cases_can_show_a_miss_but_not_a_success():
    cases = {"a": create_point_estimate(1.5, 8)}
    assert assess_target("", cases, at_most=1, is_partial=True).status == "missed"
    assert assess_target("", cases, at_most=2, is_partial=True).status == "not run"
