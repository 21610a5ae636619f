"""How findings are grouped into problems."""

import math

import pytest

from onmt_gradlog.datatypes.rows import Finding, Share
from onmt_gradlog.diagnose.rules import RULES
from onmt_gradlog.diagnose.verdict import problems, verdict


def bad_line(step, line):
    shares = [Share("corpus", line, math.nan)]
    return Finding("bad_lines", step, "corpus", "", shares, f"Line {line} is bad.")


def spike(step, line):
    return Finding("spike", step, "loss", "", [Share("corpus", line, 0.9), Share("corpus", 7, 0.1)])


def test_a_bad_line_that_makes_a_spike_in_a_later_epoch_is_one_problem():
    first, second, later = bad_line(20, 7), bad_line(30, 9), spike(300, 9)

    assert problems([first, second, later]) == [(first, [second, later])]
    assert verdict([first, second, later], "") == "Line 7 is bad."


def test_a_spike_of_another_line_is_another_problem():
    findings = [bad_line(20, 7), spike(300, 8)]

    assert verdict(findings, "") == "Line 7 is bad. There is also 1 other problem."


def test_lines_without_numbers_are_not_taken_for_the_same_line():
    assert len(problems([bad_line(20, None), spike(300, None)])) == 2


def test_a_nan_explains_only_what_does_not_come_before_it():
    nan = Finding("nonfinite", 100, "loss", "", [], "A NaN.")
    before, after = (Finding("scale_collapse", step, "loss", "", [], "") for step in (50, 150))
    same_step, later_spike = spike(100, 1), spike(200, 1)

    assert problems([nan, same_step, after]) == [(nan, [same_step, after])]
    assert len(problems([nan, later_spike])) == 2
    assert (nan, [before]) not in problems([nan, before])


def test_a_collapsed_loss_scale_comes_before_a_smaller_problem():
    collapse = Finding("scale_collapse", 20, "loss", "", [], "The scale collapsed.")
    clipped = Finding("always_clipped", 10, "all", "", [], "Every step is clipped.")

    assert verdict([clipped, collapse], "").startswith("The scale collapsed.")


def test_a_collapsed_loss_scale_is_an_effect_of_an_earlier_divergence():
    diverging = Finding("diverging", 100, "loss", "", [], "The loss rose.")
    collapse = Finding("scale_collapse", 200, "loss", "", [], "The scale collapsed.")

    assert problems([diverging, collapse]) == [(diverging, [collapse])]


def test_every_rule_explains_only_other_rules():
    names = {rule.name for rule in RULES}
    for rule in RULES:
        assert set(rule.explains) <= names - {rule.name}, rule.name


@pytest.mark.parametrize(
    "rules",
    [
        ("not_learning", "source_ignored"),
        ("saturated_gates", "source_ignored"),
        ("nonfinite", "diverging"),
    ],
)
def test_two_findings_that_explain_each_other_come_before_one_bad_line(rules):
    cause, effect = (Finding(rule, 200, "loss", "", [], "") for rule in rules)
    line = bad_line(30, 7)

    assert problems([line, effect, cause]) == [(cause, [effect]), (line, [])]
